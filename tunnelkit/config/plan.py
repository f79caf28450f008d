"""The plan of a tunnel: everything that says which tunnel is wanted, gathered from all sources and checked."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, NamedTuple, Self, get_args

from tunnelkit.config.layers import Origin, Source
from tunnelkit.config.project import working_folder
from tunnelkit.config.setting import revealed
from tunnelkit.config.settings import TunnelSettings
from tunnelkit.model.addresses import (
    SERVICE_SCHEME,
    Endpoint,
    ForwardKind,
    ForwardSpec,
    PrivateProxy,
    Service,
    Target,
    named,
    parse_gateway,
    parse_target,
)
from tunnelkit.model.secrets import masked_address

NO_FORWARDS = "ClearAllForwardings=yes"
ONE_ATTEMPT = "ConnectionAttempts=1"
CONSUL_PREFIX = "CONSUL_"

_CONSUL_SCOPE = ("CONSUL_DATACENTER", "CONSUL_NAMESPACE", "CONSUL_PARTITION")
_BELOW_AN_ADDRESS = (Source.ENVIRONMENT, Source.DEFAULTS)

PlanJson = dict[str, Any]
"""A plan on its way to another tunnelkit process of the same release. It holds the secrets."""


@dataclass(frozen=True)
class AsSsh:
    """Marks the plan of an ssh command line, whose forwards mean what they do to ssh."""

    command: str | None = None
    """A command that is run on the gateway. The tunnel ends with it."""
    options: Sequence[str] = field(default=(), compare=False)
    """ssh_config lines that come before `ssh_option`'s. Unlike those, they do not count in a derived name."""
    control_path: str | None = None
    """The absolute ControlPath, by which `tunnelkit ssh -O` finds the tunnel."""
    keeps_trying: bool = field(default=False, compare=False)
    """Whether the first dial is tried again for as long as it takes, as by autossh."""
    pid_file: str | None = field(default=None, compare=False)
    """A file that holds the id of the tunnel's process while that runs."""
    line: str = field(default="", compare=False)
    """The command line, which a background process shows as its own so that `pkill -f` finds it."""


class Resolved(NamedTuple):
    """Digests of what ssh_config has made of a plan: of the hops to its gateways, and of its forwards."""

    hops: str
    forwards: str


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
    """The real path of the tunnelkit.toml that the plan is an entry of."""
    as_ssh: AsSsh | None = None
    entry: str | None = None
    """The name of that entry. The tunnel may have been given another."""
    typed: tuple[str, ...] = ()
    """The names of the forwards that were typed after the gateway or `@NAME`, and so are not the entry's."""
    variables: Mapping[str, str] = field(default_factory=dict, repr=False)
    """The variables that the entry used, and Consul's, as they were when the plan was made. They may hold secrets."""
    resolved: Resolved | None = None
    """None until ssh_config has been read for the plan."""
    folder: str | None = field(default_factory=working_folder, compare=False)
    """The working folder of the tunnel's start, on which a command such as `ProxyCommand=./proxy` depends."""
    added: tuple[ForwardSpec, ...] = ()
    """The forwards that `tunnelkit add` has given the running tunnel. They count in no comparison or derived name."""
    removed: tuple[str, ...] = ()
    """The names of the forwards that have been removed from it. One of the `added` may have taken such a name since."""

    @property
    def gateway(self) -> str:
        """The gateways as they were typed, joined by commas."""
        return ",".join(self.gateways)

    @property
    def shown_gateway(self) -> str:
        """The gateways, as messages, status and files have them."""
        return ",".join(map(masked_address, self.gateways))

    @property
    def project(self) -> str | None:
        """The path of the project that the tunnel belongs to. An entry that runs under another name has none."""
        return self.file if self.name == self.entry else None

    @property
    def follows_consul(self) -> bool:
        """Whether any forward has a `consul://` target."""
        return any(isinstance(spec.target, Service) for spec in self.forwards)

    @property
    def consul_place(self) -> dict[str, str]:
        """Those of Consul's variables that are set, and that decide which instances a `consul://` target leads to."""
        names = _CONSUL_SCOPE if self.settings.consul_addr else ("CONSUL_HTTP_ADDR", *_CONSUL_SCOPE)
        return {name: value for name in names if (value := self.variables.get(name, "").strip())}

    def other_consul_place(self, other: "Plan") -> list[str]:
        """Return the names of the variables in which the two plans' `consul_place` differs."""
        return sorted({name for name, _ in self.consul_place.items() ^ other.consul_place.items()})

    def through(self, gateway: str) -> Self:
        """Return the plan with only this gateway, whose own user or port beats the environment and `[defaults]`."""
        address = parse_gateway(gateway)
        typed = {
            name: value
            for name, value in (("user", address.user), ("port", address.port))
            if value is not None and (name not in self.origins or self.origins[name].source in _BELOW_AN_ADDRESS)
        }
        origins = {name: origin for name, origin in self.origins.items() if name not in typed}
        return replace(self.with_settings(**typed), gateways=(gateway,), origins=origins)

    def with_settings(self, **changes: object) -> Self:
        """Return the plan with these settings. They are not checked, so they must be as a parser would give them."""
        return replace(self, settings=self.settings.model_copy(update=changes))

    def without_forwards(self) -> Self:
        """Return the plan of the same link, dialled at once, with no listener at all: not even those of ssh_config."""
        options = (NO_FORWARDS, *self.settings.ssh_option)
        return replace(self.with_settings(ssh_option=options, on_demand=False), forwards=(), added=())

    def after_removing(self, names: Collection[str]) -> Self:
        """Return the plan of a running tunnel from which these forwards have been removed."""
        added = tuple(spec for spec in self.added if spec.name not in names)
        return replace(self, added=added, removed=tuple(sorted({*self.removed, *names})))

    def with_changes(self, specs: Sequence[ForwardSpec]) -> list[ForwardSpec]:
        """Return the forwards to start with: `specs`, which are the plan's and ssh_config's, as they were changed."""
        return named([*(spec for spec in specs if spec.name not in self.removed), *self.added])

    def taking(self, names: Collection[str], other: "Plan") -> Self:
        """Return the plan with the settings of these `names`, and their origins, as the `other` plan has them."""
        origins = {name: origin for name, origin in self.origins.items() if name not in names}
        origins |= {name: origin for name, origin in other.origins.items() if name in names}
        # The settings `reverse` and `socks` are named after the kind of forward that they give.
        forwards = [spec for spec in self.forwards if spec.kind not in names]
        forwards += [spec for spec in other.forwards if spec.kind in names]
        forwards.sort(key=lambda spec: get_args(ForwardKind).index(spec.kind))
        plan = self.with_settings(**{name: getattr(other.settings, name) for name in names})
        return replace(plan, origins=origins, forwards=tuple(named(forwards)))

    def to_json(self) -> PlanJson:
        """Return the plan for another tunnelkit process."""
        return vars(self) | {
            "forwards": [forward_to_json(spec) | {"name_given": spec.name_given} for spec in self.forwards],
            "added": [forward_to_json(spec) | {"name_given": spec.name_given} for spec in self.added],
            "settings": {name: revealed(value) for name, value in self.settings},
            "as_ssh": self.as_ssh and asdict(self.as_ssh),
        }

    @classmethod
    def from_json(cls, data: PlanJson) -> Self:
        """The inverse of `to_json`."""
        parsed: PlanJson = {
            "gateways": tuple(data["gateways"]),
            "forwards": tuple(map(forward_from_json, data["forwards"])),
            "added": tuple(map(forward_from_json, data["added"])),
            "removed": tuple(data["removed"]),
            "settings": TunnelSettings.model_validate(data["settings"]),
            "origins": {name: Origin(Source(source), text) for name, (source, text) in data["origins"].items()},
            "as_ssh": data["as_ssh"] and AsSsh(**data["as_ssh"]),
            "typed": tuple(data["typed"]),
            "resolved": data["resolved"] and Resolved(*data["resolved"]),
        }
        return cls(**data | parsed)


def forward_to_json(spec: ForwardSpec) -> dict[str, Any]:
    """Return a forward as JSON. Derived names are made from this, so the keys of a typed forward never change."""
    return {
        "kind": spec.kind,
        "listen": _endpoint_json(spec.listen),
        "target": None if spec.target is None else _endpoint_json(spec.target),
        "name": spec.name,
        "listen_given": spec.listen_given,
        **({} if spec.private is None else {"private": asdict(spec.private)}),
    }


def forward_from_json(data: dict[str, Any]) -> ForwardSpec:
    """The inverse of `forward_to_json`."""
    target = None if data["target"] is None else _target_from(data["target"])
    proxy = data.get("private")
    private = PrivateProxy(proxy["password"], tuple(proxy["route"]), proxy["dns"]) if proxy else None
    listen, name_given = Endpoint(**data["listen"]), data.get("name_given", True)
    return ForwardSpec(data["kind"], listen, target, data["name"], data["listen_given"], private, name_given)


def _endpoint_json(target: Target) -> dict[str, Any]:
    """A service travels as an endpoint whose host is its URL."""
    endpoint = Endpoint(str(target)) if isinstance(target, Service) else target
    return {"host": endpoint.host, "port": endpoint.port, "path": endpoint.path}


def _target_from(data: dict[str, Any]) -> Target:
    return parse_target(data["host"]) if data["host"].startswith(SERVICE_SCHEME) else Endpoint(**data)
