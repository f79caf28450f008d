"""A request: everything that says which tunnel is wanted, gathered from all sources and checked."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, Self

from tunnelkit.config.addresses import Endpoint, ForwardSpec, named, parse_forward, parse_gateway
from tunnelkit.config.environment import environment_layer
from tunnelkit.config.file import Entry, check_tunnel_name, extra_forwards, read_file, real_path
from tunnelkit.config.settings import SETTINGS, Layer, Settings, merge, parse_layer
from tunnelkit.errors import SettingsError


@dataclass(frozen=True)
class Request:
    gateway: str
    forwards: tuple[ForwardSpec, ...]
    settings: Settings
    name: str | None = None
    file: str | None = None
    """The real path of the tunnelkit.toml that it is an entry of."""

    def to_json(self) -> dict[str, Any]:
        """For another tunnelkit process. It holds the secrets."""
        return asdict(self)

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Self:
        forwards = tuple(
            ForwardSpec(f["kind"], Endpoint(**f["listen"]), f["target"] and Endpoint(**f["target"]), f["name"])
            for f in data["forwards"]
        )
        given: dict[str, Any] = {
            name: tuple(value) if isinstance(value, list) else value
            for name, value in data["settings"].items()
            if name in SETTINGS or name == "origins"
        }
        return cls(data["gateway"], forwards, Settings(**given), data["name"], data.get("file"))

    def differences(self, other: "Request") -> list[str]:
        """What would make `other` a different tunnel. Secrets only open a login, which has already happened."""
        names = [name for name in ("gateway", "forwards") if getattr(self, name) != getattr(other, name)]
        return names + [
            name
            for name in SETTINGS
            if name not in ("password", "key_passphrase", "reverse", "socks")
            and getattr(self.settings, name) != getattr(other.settings, name)
        ]

    def without_forwards(self) -> Self:
        """The same link with no listener at all, not even those of ssh_config."""
        options = ("ClearAllForwardings=yes", *self.settings.ssh_option)
        return replace(self, forwards=(), settings=replace(self.settings, ssh_option=options))


def make_request(
    gateway: str,
    targets: Sequence[str] = (),
    arguments: Mapping[str, object] | None = None,
    *,
    file: str | None = None,
    origin: Callable[[str], str] = "the argument {}".format,
) -> Request:
    """Build a request. `gateway` may be `@NAME`, an entry of `file`; `targets` are then added to its own."""
    name = source = None
    if isinstance(gateway, str) and gateway.startswith("@"):
        name = gateway[1:]
        entry = read_file(file, [check_tunnel_name(name)])[name]
        source = real_path(file)
    elif file is not None:
        raise SettingsError("A file was given, but none of its tunnels. Write @NAME in place of the gateway.")
    else:
        entry = Entry(gateway, (), {}, {}, "")

    address = parse_gateway(entry.gateway)
    in_address: Layer = {
        key: (value, "the gateway's address")
        for key, value in (("user", address.user), ("port", address.port))
        if value
    }
    given, environment = parse_layer(arguments or {}, origin), environment_layer()
    sources = [
        (given, ""),
        (in_address | entry.settings, entry.folder),
        (environment, ""),
        (entry.defaults, entry.folder),
    ]

    specs = [*entry.targets, *(parse_forward(target) for target in targets)]
    for kind in ("reverse", "socks"):
        layer, base = next((each for each in sources if kind in each[0]), ({}, ""))
        specs += [spec for spec in extra_forwards(layer, base) if spec.kind == kind]
    return Request(entry.gateway.strip(), tuple(named(specs)), merge(*(layer for layer, _ in sources)), name, source)
