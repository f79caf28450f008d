"""What a tunnel reports. The fields of Status are the keys of `tunnelkit status --json`."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, Literal

from tunnelkit.config.addresses import ForwardKind

State = Literal["connecting", "up", "reconnecting", "failed", "closed"]

MAX_OUTPUT = 64 * 1024 * 1024
"""The default limit on what `remote` collects."""


@dataclass(frozen=True)
class ForwardStatus:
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


@dataclass(frozen=True)
class Status:
    name: str | None
    gateway: str
    pid: int
    state: State
    forwards: list[ForwardStatus]
    ready: bool
    """The link is up, every forward is in place and, with `check`, every target has answered on this link."""
    reason: str | None
    """Why it is not ready."""
    reconnects: int
    connections: int
    """This and the other counters cover every forward, stream and remote command since the tunnel opened."""
    connections_total: int
    bytes_sent: int
    bytes_received: int
    errors: Mapping[str, int]

    def to_json(self) -> dict[str, Any]:
        """The same as plain dicts and lists."""
        return asdict(self)


@dataclass(frozen=True)
class RemoteResult:
    """How a command on the gateway ended."""

    exit_status: int
    """128 + N if signal N killed it, and 255 if the server did not say."""
    stdout: bytes
    stderr: bytes
