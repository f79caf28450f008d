"""What a tunnel reports. The fields of Status are the keys of `tunnelkit status --json`."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, Literal, TypedDict

from tunnelkit.model.addresses import Endpoint, ForwardKind

State = Literal["connecting", "up", "reconnecting", "idle", "failed", "closed"]
LinkState = Literal["up", "silent", "draining"]
"""A silent link may be dead. One that is draining has been replaced, and keeps only the connections that it had."""

Cause = Literal[
    "target_refused",
    "target_timeout",
    "target_unreachable",
    "target_prohibited",
    "target_reset",
    "no_instance",
    "link_lost",
    "no_link",
    "not_allowed",
    "bad_request",
    "limit",
    "descriptors",
    "closed",
    "internal",
]
"""Why a connection failed. These are the keys of `errors`."""

MAX_OUTPUT = 64 * 1024 * 1024
"""The default limit on what `remote` collects."""


@dataclass(frozen=True)
class ForwardStatus:
    """One forward, at one moment."""

    name: str
    target: str | None
    """None for SOCKS, whose clients choose."""
    host: str | None
    port: int | None
    """Like `host`, None if the listener is a unix socket."""
    address: str
    kind: ForwardKind
    connections: int
    """Open now, held ones included."""
    connections_total: int
    bytes_sent: int
    """Towards the gateway."""
    bytes_received: int
    errors: Mapping[str, int]
    """Connections that failed, by cause."""
    instances: list[str] | None = None
    """For a `consul://` target, the `host:port` of each healthy one."""
    listen: str = ""
    """Where the forward listens. Unlike `address`, which can be dialled, it shows a wildcard such as `0.0.0.0:8080`."""


@dataclass(frozen=True)
class LinkStatus:
    """One live link, at one moment."""

    gateway: str
    state: LinkState
    round_trip_ms: float
    """The shortest seen."""
    connections: int


def listener_of(status: ForwardStatus) -> Endpoint:
    return Endpoint(path=status.address) if status.host is None else Endpoint(status.host, status.port or 0)


def url_of(kind: ForwardKind, listener: Endpoint) -> str:
    return f"{'socks5h' if kind == 'socks' else 'http'}://{listener}"


@dataclass(frozen=True)
class Status:
    """A tunnel, at one moment."""

    name: str | None
    gateway: str
    """As it was typed. Several are joined by commas."""
    pid: int
    state: State
    forwards: list[ForwardStatus]
    ready: bool
    """It is idle; or a link is up, every forward is in place and, with `check`, every target has answered."""
    reason: str | None
    """Why it is not ready."""
    reconnects: int
    connections: int
    """This and the other counters cover every forward, stream and remote command since the tunnel opened."""
    connections_total: int
    bytes_sent: int
    bytes_received: int
    errors: Mapping[str, int]
    links: list[LinkStatus] = field(default_factory=list)
    failovers: int = 0
    """How often the tunnel has moved to another gateway."""
    resumed: int = 0
    """How often an open connection has outlived a link."""
    down_since: float | None = None
    """While it is reconnecting, when the outage began, in seconds since the epoch."""
    file: str | None = None
    """The real path of the tunnelkit.toml whose project the tunnel belongs to."""

    def to_json(self) -> dict[str, Any]:
        """The same as plain dicts and lists."""
        return asdict(self)


class Reloaded(TypedDict):
    """What a reload did. `settings` and `needs_restart` name settings, and the other lists name forwards."""

    added: list[str]
    changed: list[str]
    removed: list[str]
    kept: list[str]
    new_link: bool
    settings: list[str]
    needs_restart: list[str]


@dataclass(frozen=True)
class RemoteResult:
    """How a command on the gateway ended."""

    exit_status: int
    """128 + N if signal N killed it, and 255 if the server did not say."""
    stdout: bytes
    stderr: bytes
