"""A snapshot of a tunnel. The fields are the keys of `tunnelkit status --json`."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from typing import Any, Self

from tunnelkit.config.addresses import ForwardKind
from tunnelkit.events import State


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

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Self:
        """The reverse of `to_json`. Keys that a later version added are left out."""
        forwards = [ForwardStatus(**_known(ForwardStatus, item)) for item in data["forwards"]]
        return cls(**_known(cls, {**data, "forwards": forwards}))


def _known(cls: type[ForwardStatus | Status], data: Mapping[str, Any]) -> dict[str, Any]:
    return {f.name: data[f.name] for f in fields(cls)}
