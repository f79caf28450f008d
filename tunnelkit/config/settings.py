"""The one definition of the settings. Keywords, flags, variables and file keys all follow from it."""

from collections.abc import Mapping
from typing import Annotated, Literal, get_args

from pydantic import BaseModel, ConfigDict, SecretStr, model_validator
from pydantic_settings import NoDecode

from tunnelkit.config import values
from tunnelkit.config.setting import Decides, Reload, Setting, Topic
from tunnelkit.errors import SettingsError
from tunnelkit.model.names import suggestion
from tunnelkit.model.secrets import shown

HostKeyPolicy = Literal["ask", "strict", "accept-new", "insecure"]

_LINES = r"[,\n]"
_BEFORE_A_PIN = r"\s+(?=(?:[^\s=]+=)?SHA256:)"


class TunnelSettings(BaseModel):
    """A tunnel's settings, checked and frozen. docs/settings.md describes each.

    It reads no environment, so an application can nest it in its own settings. Given to `tunnelkit.open`, only the
    fields that were set count. None leaves the choice to ssh_config, and then to the default. A bad value raises
    SettingsError, which never shows a secret.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", hide_input_in_errors=True)

    # Lists are NoDecode because a variable gives them with commas, where pydantic-settings would expect JSON.
    user: Annotated[
        str | None,
        Setting(
            values.word,
            "Login name on the gateway.",
            "NAME",
            "-l",
            decides=Decides.DESTINATION,
            reload=Reload.WITH_NEW_LINK,
            topic=Topic.GATEWAY,
        ),
    ] = None
    port: Annotated[
        int | None,
        Setting(
            values.integer(1, 65535),
            "The gateway's SSH port.",
            "PORT",
            "-p",
            decides=Decides.DESTINATION,
            reload=Reload.WITH_NEW_LINK,
            topic=Topic.GATEWAY,
        ),
    ] = None
    jump: Annotated[
        str | None,
        Setting(
            values.jump,
            "Jump hosts on the way, with commas.",
            "HOSTS",
            "-J",
            decides=Decides.DESTINATION,
            reload=Reload.WITH_NEW_LINK,
            topic=Topic.GATEWAY,
        ),
    ] = None
    ssh_config: Annotated[
        str | None,
        Setting(
            values.config_file,
            "The ssh_config file to read, or 'none'.",
            "FILE",
            "-F",
            is_path=lambda value: value != "none",
            decides=Decides.DESTINATION,
            reload=Reload.WITH_NEW_LINK,
            topic=Topic.GATEWAY,
        ),
    ] = None
    ssh_option: Annotated[
        tuple[str, ...],
        NoDecode,
        Setting(
            values.several(values.word, r"\n"),
            "An ssh_config line.",
            "KEY=VALUE",
            "-o",
            many=True,
            decides=Decides.DESTINATION,
            reload=Reload.WITH_NEW_LINK,
            topic=Topic.GATEWAY,
        ),
    ] = ()
    key: Annotated[
        tuple[SecretStr, ...] | None,
        NoDecode,
        Setting(
            values.several(values.key, _LINES, values.is_inline_key),
            "A private key. If given, the agent's keys and the default files are not offered.",
            "FILE",
            "-i",
            many=True,
            secret=True,
            is_path=lambda value: not values.is_inline_key(value),
            decides=Decides.LOGIN,
            reload=Reload.WITH_NEW_LINK,
            topic=Topic.LOGIN,
        ),
    ] = None
    # A passphrase or a password only opens a login, and a running tunnel has had its own. So neither is compared.
    key_passphrase: Annotated[
        SecretStr | None,
        Setting(
            values.text,
            "Decrypts the keys.",
            secret=True,
            decides=Decides.TUNING,
            reload=Reload.WITH_NEW_LINK,
            topic=Topic.LOGIN,
        ),
    ] = None
    password: Annotated[
        SecretStr | None,
        Setting(
            values.text,
            "The password on the gateway.",
            secret=True,
            decides=Decides.TUNING,
            reload=Reload.WITH_NEW_LINK,
            topic=Topic.LOGIN,
        ),
    ] = None
    known_hosts: Annotated[
        tuple[str, ...] | None,
        NoDecode,
        Setting(
            values.several(values.text, _LINES, values.is_known_hosts_text),
            "Trust this known_hosts file, not ssh's.",
            "FILE",
            many=True,
            is_path=lambda value: not values.is_known_hosts_text(value),
            decides=Decides.LOGIN,
            reload=Reload.WITH_NEW_LINK,
            topic=Topic.HOST_KEYS,
        ),
    ] = None
    host_key_policy: Annotated[
        HostKeyPolicy | None,
        Setting(
            values.choice(*get_args(HostKeyPolicy)),
            "For unknown hosts: ask (default), strict, accept-new or insecure.",
            "POLICY",
            decides=Decides.LOGIN,
            reload=Reload.WITH_NEW_LINK,
            topic=Topic.HOST_KEYS,
        ),
    ] = None
    host_key: Annotated[
        tuple[str, ...],
        NoDecode,
        Setting(
            values.several(values.pin, f"{_LINES}|{_BEFORE_A_PIN}"),
            "Accept only this key: SHA256:… or a public key; HOST=… for a jump host.",
            "PIN",
            many=True,
            decides=Decides.LOGIN,
            reload=Reload.WITH_NEW_LINK,
            topic=Topic.HOST_KEYS,
        ),
    ] = ()
    forward_agent: Annotated[
        bool | None,
        Setting(
            values.boolean,
            "Let remote commands sign with your ssh-agent.",
            short="-A",
            decides=Decides.LOGIN,
            reload=Reload.WITH_NEW_LINK,
            topic=Topic.LOGIN,
        ),
    ] = None
    forward_agent_keys: Annotated[
        tuple[str, ...] | None,
        NoDecode,
        Setting(
            values.several(values.agent_key, _LINES),
            "Forward only this key: SHA256:… or a .pub file.",
            "KEY",
            many=True,
            is_path=lambda value: not value.startswith("SHA256:"),
            decides=Decides.LOGIN,
            reload=Reload.WITH_NEW_LINK,
            topic=Topic.LOGIN,
        ),
    ] = None
    connect_timeout: Annotated[
        float | None,
        Setting(
            values.timeout,
            "For each hop to answer (10s).",
            "TIME",
            decides=Decides.TUNING,
            reload=Reload.WITH_NEW_LINK,
            topic=Topic.LINK,
        ),
    ] = None
    login_timeout: Annotated[
        float,
        Setting(
            values.timeout,
            "For a login to be approved, or a ProxyCommand to start (2m).",
            "TIME",
            decides=Decides.TUNING,
            reload=Reload.WITH_NEW_LINK,
            topic=Topic.LINK,
        ),
    ] = 120.0
    connect_retries: Annotated[
        int | Literal["forever"],
        Setting(
            values.retries,
            "More tries at the first connection, or 'forever' (0).",
            "N",
            decides=Decides.TUNING,
            reload=Reload.AT_ONCE,
            topic=Topic.LINK,
        ),
    ] = 0
    on_demand: Annotated[
        bool,
        Setting(
            values.boolean,
            "Listen at once, dial for the first client, and hang up when idle.",
            decides=Decides.TUNING,
            reload=Reload.NEVER,
            topic=Topic.LISTENERS,
        ),
    ] = False
    resume: Annotated[
        bool,
        Setting(
            values.boolean,
            "Keep open connections through a lost link. It runs python3 on the gateway.",
            decides=Decides.LOGIN,
            reload=Reload.NEVER,
            topic=Topic.LINK,
        ),
    ] = False
    resume_timeout: Annotated[
        float,
        Setting(
            values.timeout,
            "How long they wait for a link (10m).",
            "TIME",
            decides=Decides.TUNING,
            reload=Reload.NEVER,
            topic=Topic.LINK,
        ),
    ] = 600.0
    links: Annotated[
        int,
        Setting(
            values.integer(1, 16),
            "Links to the gateway at once (1).",
            "N",
            decides=Decides.LOGIN,
            reload=Reload.NEVER,
            topic=Topic.LINK,
        ),
    ] = 1
    consul_addr: Annotated[
        str | None,
        Setting(
            values.url,
            "The agent for consul:// targets, as the gateway sees it.",
            "ADDRESS",
            decides=Decides.DESTINATION,
            reload=Reload.NEVER,
            topic=Topic.LISTENERS,
        ),
    ] = None
    target_timeout: Annotated[
        float,
        Setting(
            values.timeout,
            "For the gateway to reach a target (10s).",
            "TIME",
            decides=Decides.TUNING,
            reload=Reload.NEVER,
            topic=Topic.LINK,
        ),
    ] = 10.0
    keepalive: Annotated[
        float | None,
        Setting(
            values.duration,
            "Probe interval; three unanswered end the link (10s).",
            "TIME",
            decides=Decides.TUNING,
            reload=Reload.WITH_NEW_LINK,
            topic=Topic.LINK,
        ),
    ] = None
    hold: Annotated[
        float,
        Setting(
            values.duration,
            "How long a new client waits for a link (30s).",
            "TIME",
            decides=Decides.TUNING,
            reload=Reload.NEVER,
            topic=Topic.LINK,
        ),
    ] = 30.0
    drain: Annotated[
        float,
        Setting(
            values.duration,
            "How long open connections get on SIGTERM (5s).",
            "TIME",
            decides=Decides.TUNING,
            reload=Reload.AT_ONCE,
            topic=Topic.LISTENERS,
        ),
    ] = 5.0
    idle_timeout: Annotated[
        float,
        Setting(
            values.duration,
            "Close after this long with no connection (never); on demand, hang up (5m).",
            "TIME",
            decides=Decides.TUNING,
            reload=Reload.NEVER,
            topic=Topic.LISTENERS,
        ),
    ] = 0.0
    bind: Annotated[
        str,
        Setting(
            values.bind_address,
            "The default listen address (127.0.0.1).",
            "ADDRESS",
            decides=Decides.ACCESS,
            reload=Reload.NEVER,
            topic=Topic.LISTENERS,
        ),
    ] = "127.0.0.1"
    allow: Annotated[
        tuple[str, ...] | None,
        NoDecode,
        Setting(
            values.several(values.network),
            "Let in only clients from this network.",
            "NETWORK",
            many=True,
            decides=Decides.ACCESS,
            reload=Reload.NEVER,
            topic=Topic.LISTENERS,
        ),
    ] = None
    reverse: Annotated[
        tuple[str, ...],
        NoDecode,
        Setting(
            values.several(values.address),
            "Listen on the gateway, and lead to a target on this side.",
            "[ADDR:]PORT:HOST:PORT",
            "-R",
            many=True,
            decides=Decides.DESTINATION,
            reload=Reload.AT_ONCE,
            topic=Topic.LISTENERS,
        ),
    ] = ()
    socks: Annotated[
        tuple[str, ...],
        NoDecode,
        Setting(
            values.several(values.address),
            "Run a SOCKS and HTTP proxy.",
            "[ADDR:]PORT",
            "-D",
            many=True,
            decides=Decides.DESTINATION,
            reload=Reload.AT_ONCE,
            topic=Topic.LISTENERS,
        ),
    ] = ()
    proxy_password: Annotated[
        SecretStr | None,
        Setting(
            values.proxy_password,
            "The password that -D ports ask for.",
            secret=True,
            decides=Decides.ACCESS,
            reload=Reload.NEVER,
            topic=Topic.LISTENERS,
        ),
    ] = None
    route: Annotated[
        tuple[str, ...],
        NoDecode,
        Setting(
            values.several(values.route),
            "For `run` and /proxy.pac: a name, '*.suffix' or network that is behind the gateway.",
            "PATTERN",
            many=True,
            decides=Decides.DESTINATION,
            reload=Reload.AT_ONCE,
            topic=Topic.LISTENERS,
        ),
    ] = ()
    dns: Annotated[
        str | None,
        Setting(
            values.dns_server,
            "The DNS server for routed names, as the gateway sees it.",
            "HOST[:PORT]",
            decides=Decides.DESTINATION,
            reload=Reload.AT_ONCE,
            topic=Topic.LISTENERS,
        ),
    ] = None
    max_connections: Annotated[
        int,
        Setting(
            values.integer(1, 10**7),
            "Open at once; more wait (10000).",
            "N",
            decides=Decides.TUNING,
            reload=Reload.NEVER,
            topic=Topic.LISTENERS,
        ),
    ] = 10_000
    window_budget: Annotated[
        int,
        Setting(
            values.size,
            "Memory shared by downloads in flight (64MiB).",
            "SIZE",
            decides=Decides.TUNING,
            reload=Reload.NEVER,
            topic=Topic.LINK,
        ),
    ] = 64 << 20
    check: Annotated[
        bool,
        Setting(
            values.boolean,
            "Connect to each target once before reporting ready.",
            decides=Decides.TUNING,
            reload=Reload.NEVER,
            topic=Topic.LISTENERS,
        ),
    ] = False

    @model_validator(mode="before")
    @classmethod
    def _leave_out_what_is_unset(cls, given: object) -> dict[str, object]:
        if not isinstance(given, Mapping):
            raise SettingsError(f"Settings are names with values, not a {type(given).__name__}.")
        for name in given:
            if name not in cls.model_fields:
                raise SettingsError(f"Unknown setting {shown(name)}.{suggestion(str(name), cls.model_fields)}")
        return {name: value for name, value in given.items() if not _is_unset(name, value)}


def _is_unset(name: str, value: object) -> bool:
    """An empty password is what a missing CI secret gives. Any other empty value is refused, or trusts nobody."""
    return value is None or (name in ("password", "key_passphrase") and value in ("", b"", SecretStr("")))


SETTINGS: dict[str, Setting] = {
    name: next(note for note in field.metadata if isinstance(note, Setting))
    for name, field in TunnelSettings.model_fields.items()
}
"""The declaration of each field, by its name."""

ROUTING_SETTINGS = ("route", "dns")
"""A command that routes applies these by itself, so it can use a running tunnel that has other values."""
