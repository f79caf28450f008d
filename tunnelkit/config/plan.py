"""The plan of a tunnel: everything that says which tunnel is wanted, gathered from all sources and checked."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any, NotRequired, Self, TypedDict

from tunnelkit.config.layers import Origin, Source
from tunnelkit.config.setting import revealed
from tunnelkit.config.settings import SETTINGS, TunnelSettings
from tunnelkit.model.addresses import (
    SERVICE_SCHEME,
    Endpoint,
    ForwardKind,
    ForwardSpec,
    PrivateProxy,
    Service,
    Target,
    parse_gateway,
    parse_target,
)
from tunnelkit.model.secrets import masked_address

NO_FORWARDS = "ClearAllForwardings=yes"
ONE_ATTEMPT = "ConnectionAttempts=1"

_IN_THE_FILE = (Source.ENTRY, Source.DEFAULTS)
_BELOW_AN_ADDRESS = (Source.ENVIRONMENT, Source.DEFAULTS)
# Secrets only open a login, which has already happened; `reverse` and `socks` are compared as forwards.
_NOT_COMPARED = ("password", "key_passphrase", "reverse", "socks")


class EndpointJson(TypedDict):
    """An Endpoint within a PlanJson. A Service is its URL in `host`, which no older release takes for a host."""

    host: str
    port: int
    path: str


class ForwardJson(TypedDict):
    """A ForwardSpec within a PlanJson."""

    kind: ForwardKind
    listen: EndpointJson
    target: EndpointJson | None
    name: str
    listen_given: bool
    private: NotRequired[dict[str, Any]]


class PlanJson(TypedDict):
    """A plan as other releases read it, and as derived names are made from it. Only optional keys may be added."""

    gateway: str
    forwards: list[ForwardJson]
    settings: dict[str, object]
    name: str | None
    gateways: NotRequired[list[str]]
    file: NotRequired[str | None]
    entry: NotRequired[str | None]
    typed: NotRequired[list[str]]
    has_env: NotRequired[bool]
    origins: NotRequired[dict[str, tuple[str, str]]]
    as_ssh: NotRequired[dict[str, str | None]]


@dataclass(frozen=True)
class AsSsh:
    """Marks the plan of an ssh command line, whose forwards mean what they do to ssh."""

    command: str | None = None
    """It is run on the gateway, and the tunnel ends with it."""


@dataclass(frozen=True)
class Plan:
    """Gateways in order of preference, their forwards and their settings."""

    gateways: tuple[str, ...] = field(repr=False)
    forwards: tuple[ForwardSpec, ...]
    settings: TunnelSettings = field(repr=False)
    origins: Mapping[str, Origin] = field(default_factory=dict, compare=False, repr=False)
    """Where each setting that was given came from."""
    name: str | None = None
    file: str | None = None
    """The real path of the tunnelkit.toml that it is an entry of."""
    as_ssh: AsSsh | None = None
    entry: str | None = None
    """Its name in that file. The tunnel may have been given another."""
    typed: tuple[str, ...] = ()
    """The names of the forwards that were typed after `@NAME`, and so are not the entry's."""
    has_env: bool = False
    """Whether the entry has an `env` table. Its values are read by whoever uses them."""

    @property
    def gateway(self) -> str:
        return ",".join(self.gateways)

    @property
    def shown_gateway(self) -> str:
        """The gateways, as messages, status and files have them."""
        return ",".join(map(masked_address, self.gateways))

    @property
    def overridden(self) -> list[str]:
        """The settings that came from how the tunnel was started, and not from its file."""
        return [name for name, origin in self.origins.items() if origin.source not in _IN_THE_FILE]

    def through(self, gateway: str) -> Self:
        """The plan with only this gateway. A user or port in its address beats the environment and `[defaults]`."""
        address = parse_gateway(gateway)
        typed = {
            name: value
            for name, value in (("user", address.user), ("port", address.port))
            if value is not None and (name not in self.origins or self.origins[name].source in _BELOW_AN_ADDRESS)
        }
        origins = {name: origin for name, origin in self.origins.items() if name not in typed}
        return replace(self.with_settings(**typed), gateways=(gateway,), origins=origins)

    def with_settings(self, **changes: object) -> Self:
        """The values are not checked, so they must be as a parser would give them."""
        return replace(self, settings=self.settings.model_copy(update=changes))

    def without_forwards(self) -> Self:
        """The same link, dialled at once, with no listener at all: not even those of ssh_config."""
        options = (NO_FORWARDS, *self.settings.ssh_option)
        return replace(self.with_settings(ssh_option=options, on_demand=False), forwards=())

    def differences(self, other: "Plan") -> list[str]:
        """What would make `other` a different tunnel."""
        parts = [name for name in ("gateway", "forwards", "as_ssh") if getattr(self, name) != getattr(other, name)]
        settings = [name for name, value in self.settings if value != getattr(other.settings, name)]
        return parts + [name for name in settings if name not in _NOT_COMPARED]

    def to_json(self) -> PlanJson:
        """For another tunnelkit process. It holds the secrets."""
        data: PlanJson = {
            "gateway": self.gateway,
            "forwards": [forward_to_json(spec) for spec in self.forwards],
            "settings": {name: revealed(value) for name, value in self.settings},
            "name": self.name,
            "file": self.file,
            "entry": self.entry,
            "typed": list(self.typed),
            "has_env": self.has_env,
            "origins": {name: (origin.source, origin.text) for name, origin in self.origins.items()},
        }
        if len(self.gateways) > 1:
            data["gateways"] = list(self.gateways)
        if self.as_ssh is not None:
            data["as_ssh"] = asdict(self.as_ssh)
        return data

    @classmethod
    def from_json(cls, data: PlanJson) -> Self:
        """Settings that only a later release knows are left out."""
        known = {name: value for name, value in data["settings"].items() if name in SETTINGS}
        return cls(
            gateways=tuple(data.get("gateways") or [data["gateway"]]),
            forwards=tuple(map(forward_from_json, data["forwards"])),
            settings=TunnelSettings.model_validate(known),
            origins={name: Origin(Source(source), text) for name, (source, text) in data.get("origins", {}).items()},
            name=data["name"],
            file=data.get("file"),
            entry=data.get("entry"),
            typed=tuple(data.get("typed", ())),
            has_env=data.get("has_env", False),
            as_ssh=AsSsh(data["as_ssh"]["command"]) if "as_ssh" in data else None,
        )


def forward_to_json(spec: ForwardSpec) -> ForwardJson:
    data: ForwardJson = {
        "kind": spec.kind,
        "listen": _endpoint_json(spec.listen),
        "target": None if spec.target is None else _endpoint_json(spec.target),
        "name": spec.name,
        "listen_given": spec.listen_given,
    }
    if spec.private is not None:
        data["private"] = asdict(spec.private)
    return data


def _endpoint_json(endpoint: Target) -> EndpointJson:
    if isinstance(endpoint, Service):
        endpoint = Endpoint(str(endpoint))
    return {"host": endpoint.host, "port": endpoint.port, "path": endpoint.path}


def forward_from_json(data: ForwardJson) -> ForwardSpec:
    target = None if data["target"] is None else _target_from(data["target"])
    private = PrivateProxy(**data["private"]) if "private" in data else None
    return ForwardSpec(data["kind"], Endpoint(**data["listen"]), target, data["name"], data["listen_given"], private)


def _target_from(data: EndpointJson) -> Target:
    return parse_target(data["host"]) if data["host"].startswith(SERVICE_SCHEME) else Endpoint(**data)
