"""What has gone through one forward, or through a whole tunnel."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any


@dataclass(slots=True, eq=False)
class Counters:
    name: str | None = None
    connections: int = 0
    connections_total: int = 0
    bytes_sent: int = 0
    bytes_received: int = 0
    errors: Counter[str] = field(default_factory=Counter)

    def opened(self) -> None:
        self.connections += 1
        self.connections_total += 1

    def add(self, other: "Counters") -> None:
        self.connections += other.connections
        self.connections_total += other.connections_total
        self.bytes_sent += other.bytes_sent
        self.bytes_received += other.bytes_received
        self.errors += other.errors


def summed(parts: Iterable[Counters]) -> dict[str, Any]:
    """The counter fields of a Status or a ForwardStatus."""
    total = Counters()
    for part in parts:
        total.add(part)
    names = ("connections", "connections_total", "bytes_sent", "bytes_received")
    return {name: getattr(total, name) for name in names} | {"errors": dict(total.errors)}
