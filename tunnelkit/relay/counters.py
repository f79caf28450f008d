"""The counts of connections, bytes and failures, for one forward or for a whole tunnel."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import TypedDict

from tunnelkit.model.status import Cause

Report = Callable[[str | None, Cause, str], None]
"""A function that is told of a failed connection: the forward's name, the cause, and a message for a person."""


class Totals(TypedDict):
    """The counter fields of a Status or a ForwardStatus."""

    connections: int
    connections_total: int
    bytes_sent: int
    bytes_received: int
    errors: dict[str, int]


@dataclass(slots=True, eq=False)
class Counters:
    """The counts of one forward or, with no name, of a tunnel's streams."""

    name: str | None = None
    report: Report | None = None
    connections: int = 0
    connections_total: int = 0
    bytes_sent: int = 0
    bytes_received: int = 0
    errors: Counter[str] = field(default_factory=Counter)

    def opened(self) -> None:
        self.connections += 1
        self.connections_total += 1

    def failed(self, cause: Cause, message: str | None = None) -> None:
        """Count a connection that failed, and report any `message`. Callers give none if the cause is logged anyway."""
        self.errors[cause] += 1
        if message is not None and self.report is not None:
            self.report(self.name, cause, message)

    def lost_upload(self) -> None:
        """Report that a lost link took some of an upload with it. Its client may have closed, and so cannot be told."""
        if self.report is not None:
            self.report(self.name, "link_lost", f"An upload through {self.label} was cut off when its link ended.")

    @property
    def label(self) -> str:
        """What to call these connections in a message."""
        return self.name or "a stream"

    def add(self, other: "Counters") -> None:
        self.connections += other.connections
        self.connections_total += other.connections_total
        self.bytes_sent += other.bytes_sent
        self.bytes_received += other.bytes_received
        self.errors += other.errors


def totals(parts: Iterable[Counters]) -> Totals:
    """Return the sum of several sets of counters."""
    total = Counters()
    for part in parts:
        total.add(part)
    return Totals(
        connections=total.connections,
        connections_total=total.connections_total,
        bytes_sent=total.bytes_sent,
        bytes_received=total.bytes_received,
        errors=dict(total.errors),
    )
