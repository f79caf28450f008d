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
    """A snapshot of one forward, with its counters since it was added."""

    name: str
    target: str | None
    """Where the forward leads, or None for a proxy, whose clients choose."""
    host: str | None
    port: int | None
    """`host` and `port` are None if the listener is a unix socket."""
    address: str
    kind: ForwardKind
    connections: int
    """How many clients are connected now, including those that are waiting for a link."""
    connections_total: int
    bytes_sent: int
    """How many bytes have gone towards the gateway."""
    bytes_received: int
    """How many bytes have come from the gateway."""
    errors: Mapping[str, int]
    """How many connections have failed, by `Cause`."""
    instances: list[str] | None = None
    """For a `consul://` target, the `host:port` of each healthy instance."""
    listen: str = ""
    """Where the forward listens. Unlike `address`, which can be dialled, it shows a wildcard such as `0.0.0.0:8080`."""


@dataclass(frozen=True)
class LinkStatus:
    """A snapshot of one SSH connection that a tunnel has to its gateway."""

    gateway: str
    state: LinkState
    round_trip_ms: float
    """The shortest round trip that has been measured on the link."""
    connections: int


def listener_of(status: ForwardStatus) -> Endpoint:
    """Return the address at which a forward can be dialled."""
    return Endpoint(path=status.address) if status.host is None else Endpoint(status.host, status.port or 0)


def url_of(kind: ForwardKind, listener: Endpoint) -> str:
    """Return the URL of a forward of this `kind`: `socks5h` for a proxy, and `http` for any other."""
    return f"{'socks5h' if kind == 'socks' else 'http'}://{listener}"


@dataclass(frozen=True)
class Status:
    """A snapshot of a tunnel. It does not change, so ask the tunnel for a new one."""

    name: str | None
    """None for a tunnel without a name."""
    gateway: str
    """The gateway as it was typed. Several are joined by commas."""
    pid: int
    state: State
    forwards: list[ForwardStatus]
    ready: bool
    """Whether a client that came now would be served.

    That is so while an on-demand tunnel is idle, and when a link is up, every forward is in place and, with `check`,
    every target has answered.
    """
    reason: str | None
    """Why the tunnel is not ready, or None if it is."""
    reconnects: int
    """How many links have replaced another."""
    connections: int
    """This and the other counters cover every forward, stream and remote command since the tunnel opened."""
    connections_total: int
    bytes_sent: int
    bytes_received: int
    """How many bytes have come from the gateway."""
    errors: Mapping[str, int]
    links: list[LinkStatus] = field(default_factory=list)
    failovers: int = 0
    """How often the tunnel has moved to another gateway."""
    resumed: int = 0
    """How often an open connection has outlived a link."""
    down_since: float | None = None
    """While the tunnel is reconnecting, when the outage began, in seconds since the epoch."""
    file: str | None = None
    """The real path of the tunnelkit.toml whose project the tunnel belongs to."""

    def to_json(self) -> dict[str, Any]:
        """Return the status as plain dicts and lists, as `tunnelkit status --json` prints it."""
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
    """The command's status: 128 + N if signal N killed it, and 255 if the server did not say."""
    stdout: bytes
    stderr: bytes
