"""The one table of settings. Arguments, flags, variables and file keys are all derived from it."""

import difflib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from tunnelkit.config import values
from tunnelkit.config.addresses import local_path
from tunnelkit.config.secrets import shown
from tunnelkit.errors import SettingsError


@dataclass(frozen=True)
class Setting:
    """How one setting is read and shown. An empty `metavar` makes its flag a switch."""

    parse: Callable[[object], object]
    metavar: str
    help: str
    short: str = ""
    many: bool = False
    secret: bool = False
    is_path: Callable[[str], bool] | None = None  # which of its values are relative to where they were written


def _setting(default: object, parse: Callable[[object], object], metavar: str, help: str, **more: Any) -> Any:
    setting = Setting(parse, metavar, help, **more)
    return field(default=default, repr=not setting.secret, metadata={"setting": setting})


_LINES = r"[,\n]"


@dataclass(frozen=True)
class Settings:
    """Parsed settings. None leaves the choice to ssh_config, and then to the default."""

    user: str | None = _setting(None, values.word, "NAME", "Login name on the gateway.", short="-l")
    port: int | None = _setting(None, values.integer(1, 65535), "PORT", "The gateway's SSH port.", short="-p")
    jump: str | None = _setting(None, values.jump, "HOSTS", "Jump hosts on the way, with commas.", short="-J")
    ssh_config: str | None = _setting(
        None,
        values.config_file,
        "FILE",
        "The ssh_config file to read, or 'none'.",
        short="-F",
        is_path=lambda v: v != "none",
    )
    ssh_option: tuple[str, ...] = _setting(
        (), values.several(values.word, r"\n"), "KEY=VALUE", "An ssh_config line.", short="-o", many=True
    )
    key: tuple[str, ...] | None = _setting(
        None,
        values.several(values.key, _LINES, values.is_inline_key),
        "FILE",
        "A private key. If given, no other is offered.",
        short="-i",
        many=True,
        secret=True,
        is_path=lambda v: not values.is_inline_key(v),
    )
    key_passphrase: str | None = _setting(None, values.text, "", "Decrypts the keys.", secret=True)
    password: str | None = _setting(None, values.text, "", "The password on the gateway.", secret=True)
    known_hosts: tuple[str, ...] | None = _setting(
        None,
        values.several(values.text, _LINES, values.is_known_hosts_text),
        "FILE",
        "Trust this known_hosts file, not ssh's.",
        many=True,
        is_path=lambda v: not values.is_known_hosts_text(v),
    )
    host_key_policy: str | None = _setting(
        None,
        values.choice("ask", "strict", "accept-new", "insecure"),
        "POLICY",
        "For unknown hosts: ask (default), strict, accept-new or insecure.",
    )
    host_key: tuple[str, ...] = _setting(
        (),
        values.several(values.pin, _LINES + r"|\s+(?=(?:[^\s=]+=)?SHA256:)"),
        "PIN",
        "Accept only this key: SHA256:… or a public key; HOST=… for a jump host.",
        many=True,
    )
    forward_agent: bool | None = _setting(
        None, values.boolean, "", "Let remote commands sign with your ssh-agent.", short="-A"
    )
    forward_agent_keys: tuple[str, ...] | None = _setting(
        None,
        values.several(values.agent_key, _LINES),
        "KEY",
        "Forward only this key: SHA256:… or a .pub file.",
        many=True,
        is_path=lambda v: not v.startswith("SHA256:"),
    )
    connect_timeout: float | None = _setting(None, values.timeout, "TIME", "For each hop, DNS to login (10s).")
    connect_retries: int = _setting(0, values.integer(0, 10**9), "N", "More tries at the first connection (0).")
    target_timeout: float = _setting(10.0, values.timeout, "TIME", "For the gateway to reach a target (10s).")
    keepalive: float | None = _setting(
        None, values.duration, "TIME", "Probe interval; three unanswered end the link (10s)."
    )
    hold: float = _setting(30.0, values.duration, "TIME", "How long a new client waits for a link (30s).")
    drain: float = _setting(5.0, values.duration, "TIME", "How long open connections get on SIGTERM (5s).")
    idle_timeout: float = _setting(0.0, values.duration, "TIME", "Close after this long with no connection (never).")
    bind: str = _setting("127.0.0.1", values.bind_address, "ADDRESS", "The default listen address (127.0.0.1).")
    allow: tuple[str, ...] | None = _setting(
        None, values.several(values.network), "NETWORK", "Let in only clients from this network.", many=True
    )
    reverse: tuple[str, ...] = _setting(
        (),
        values.several(values.address),
        "[ADDR:]PORT:HOST:PORT",
        "Listen on the gateway, and lead to a target on this side.",
        short="-R",
        many=True,
    )
    socks: tuple[str, ...] = _setting(
        (), values.several(values.address), "[ADDR:]PORT", "Run a SOCKS5 proxy.", short="-D", many=True
    )
    max_connections: int = _setting(10_000, values.integer(1, 10**7), "N", "Open at once; more wait (10000).")
    window_budget: int = _setting(64 << 20, values.size, "SIZE", "Memory shared by downloads in flight (64MiB).")
    check: bool = _setting(False, values.boolean, "", "Connect to each target once before reporting ready.")

    origins: Mapping[str, str] = field(default_factory=dict, repr=False, compare=False)
    """Where each setting that was given came from."""


SETTINGS: dict[str, Setting] = {f.name: f.metadata["setting"] for f in fields(Settings) if f.metadata}

Layer = dict[str, tuple[object, str]]
"""The settings from one source: each name's parsed value, and where it was written."""


def parse_layer(given: Mapping[str, object], origin: Callable[[str], str], base: str = "") -> Layer:
    """Parse one source's values. `origin` says where a name was written; paths are relative to `base`."""
    layer: Layer = {}
    for name, raw in given.items():
        if name not in SETTINGS:
            raise SettingsError(f"Unknown setting {shown(name)}.{suggestion(name, SETTINGS)}")
        setting = SETTINGS[name]
        if raw is None or (raw == "" and name in ("password", "key_passphrase")):
            continue
        try:
            value = setting.parse(raw)
        except ValueError as problem:
            failure = str(problem)
        except SettingsError as problem:  # an address within the value
            raise SettingsError(f"In {origin(name)}: {problem}") from None
        else:
            layer[name] = _anchored(setting, value, base), origin(name)
            continue
        # Raised out here, so that no exception holding the value is chained to it.
        given_as = "" if setting.secret else f" {shown(raw)}"
        raise SettingsError(f"Bad value{given_as} for {origin(name)}: {failure}.")
    return layer


def merge(*layers: Layer) -> Settings:
    """Combine sources, the first to give a setting winning."""
    chosen = {name: entry for layer in reversed(layers) for name, entry in layer.items()}
    given: dict[str, Any] = {name: value for name, (value, _) in chosen.items()}
    return Settings(**given, origins={name: origin for name, (_, origin) in chosen.items()})


def suggestion(name: str, known: Iterable[str]) -> str:
    """A sentence naming the nearest of `known`, or nothing."""
    nearest = difflib.get_close_matches(name[:100], list(known), 1, 0.5)
    return f" Did you mean {nearest[0]}?" if nearest else ""


def _anchored(setting: Setting, value: object, base: str) -> object:
    if isinstance(value, tuple):
        return tuple(_anchored(setting, item, base) for item in value)
    if isinstance(value, str) and setting.is_path and setting.is_path(value):
        return local_path(value, base)
    return value
