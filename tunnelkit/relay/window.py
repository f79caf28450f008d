"""Receive windows: how much the gateway may send on each channel before its reader has taken any.

A download runs at window ÷ round trip, and a stalled reader costs its whole window in memory. So each window
follows what its reader drains in a round trip, within what the tunnel's budget allows. A granted window cannot be
taken back; it shrinks only by withholding refills.

Whatever of a window the path cannot hold becomes a queue, and every other channel's replies wait behind it. So
while others are sending, a window gives up its margin and follows the path closely.

Above all that, a channel's window is limited to its `Share` of the link. On a slow link that is far less than any size
here.
"""

import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Protocol

from tunnelkit.relay.budget import FLOOR, START, Budget
from tunnelkit.runtime.gauge import SHORTEST_TRIP

if TYPE_CHECKING:
    from tunnelkit.relay.share import Share

RESTING = 1280 * 1024
"""A window does not shrink below this by itself, so that a reply of 1 MiB still takes one round trip."""
MAX = 1024 * 1024 * 1024
CHANNEL_GROWTH = 2
"""A channel's window is this many times what is drained in a round trip. It must not be more: sshd reads ahead as far
as it may, into a buffer that it copies whole as it grows, and with 10 MiB there a download runs at half its speed."""
STREAM_GROWTH = 4
"""The same for a stream of `resume`, whose window also has to cover a frame that is late on one of several links. sshd
holds no more than the lanes allow, whatever a stream's window is."""

_QUIET = 0.25
"""A channel that holds no data is idle once none has come for this many seconds and two round trips."""
_MIN_STEP = 32 * 1024
_MAX_STEP = 512 * 1024
_STEPS_ALONE = 4
_STEPS_IN_COMPANY = 32
"""How many refills a window is divided into while other channels are sending. Each refill comes back as a burst, which
is a queue of its own, so refills are then small.
"""
_SHARED_FOR = 0.25
"""How long after another channel's last write the link still counts as shared."""
_SHARED_RATE = 25e6
"""A queue may be of others' making, so a window keeps enough for this many bytes a second."""
_NO_QUEUE = 1.04
_WANTED_QUEUE = 1.06
"""On a shared link, a window grows while a sample takes under _NO_QUEUE round trips, and otherwise aims at this."""
_CAUTIOUS_GROWTH = 1.125
_SLACK = 0.0005
"""How many seconds a sample may be late by for the event loop's own sake."""


class Path(Protocol):
    """A link, as a window sees it."""

    writes: int

    @property
    def round_trip(self) -> float: ...


class Window:
    """One channel's receive window. It holds a share of the budget, and decides when to let the gateway send more.

    A stream of `resume` has no `share`, because there the sender gauges the links.
    """

    def __init__(self, budget: Budget, path: Path, share: "Share | None" = None) -> None:
        self._budget = budget
        self._path = path
        self._share = share
        self._wanted = budget.opening_size()
        self.size = min(self._wanted, share.opening_size(len(budget.busy))) if share else self._wanted
        """How many bytes may be in flight or buffered at once."""
        self.buffered = 0
        self.writes = 0
        """How many of the link's writes were this channel's."""
        self.grant: Callable[[int], None] | None = None
        """A function that lets the gateway send so many more bytes. While it is None, nothing is refilled."""
        self._step = self.size // _STEPS_ALONE
        self._growth = CHANNEL_GROWTH if share else STREAM_GROWTH
        self._drained = 0
        self._active_at = time.monotonic()
        self._other_writes = path.writes
        self._shared_until = 0.0
        # The sample that is being taken: when it began, what has been drained since, and what was in flight before it.
        self._since = 0.0
        self._moved = 0
        self._mark = 0
        budget.charge(self)

    def open_with(self, credit: int) -> None:
        """Note that the sender starts with this much credit, and grant it the rest of the window."""
        if credit > self.size:
            self._budget.resize(self, credit)
        elif credit < self.size and self.grant is not None:
            self.grant(self.size - credit)

    def is_idle(self, now: float) -> bool:
        return not self.buffered and now - self._active_at > _QUIET + 2 * self._path.round_trip

    def received(self, size: int) -> None:
        """Note that `size` bytes have arrived."""
        self.buffered += size
        if size and not self._since:
            self._since = time.monotonic()
        if self not in self._budget.busy and self.grant is not None:
            self._budget.charge(self)

    def drained(self, size: int) -> None:
        """Note that the reader has taken `size` bytes, and refill the window if that is due."""
        self.buffered -= size
        self._drained += size
        self._active_at = time.monotonic()
        if self._drained >= self._step and self.grant is not None:
            self.grant(self._refill())

    def release(self) -> None:
        """Give the window's share back to the budget, and stop refilling."""
        self._budget.release(self)
        self.grant = None

    def _refill(self) -> int:
        """Resize the window, and return how much to grant."""
        now = self._active_at
        drained = self._drained
        self._drained = 0
        self._moved += drained
        is_shared = self._is_shared(now)
        elapsed = now - self._since
        wanted = self._wanted_in_company(elapsed) if is_shared else self._wanted_alone(elapsed)
        if wanted is not None:
            self._wanted = min(wanted, MAX)
            self._since = now
            self._moved = 0
            self._mark = self.size - drained

        most = self._share.next_size(drained, len(self._budget.busy) or 1, now) if self._share else MAX
        change = min(self._wanted, most) - self.size
        change = self._budget.growth(self, change) if change > 0 else max(change, -drained // 2)
        self._budget.resize(self, self.size + change)
        step = self.size // (_STEPS_IN_COMPANY if is_shared else _STEPS_ALONE)
        self._step = min(max(step, _MIN_STEP), _MAX_STEP, self.size // _STEPS_ALONE)
        if self._moved <= self._mark:  # Look again as soon as the mark is passed.
            self._step = min(self._step, self._mark - self._moved + 1)
        return drained + change

    def _is_shared(self, now: float) -> bool:
        other_writes = self._path.writes - self.writes
        if other_writes != self._other_writes:
            self._other_writes = other_writes
            self._shared_until = now + _SHARED_FOR + self._path.round_trip
        return now < self._shared_until

    def _wanted_alone(self, elapsed: float) -> int | None:
        """Return the size that the sample calls for on a link with no other traffic, or None if it is too soon."""
        trip = max(self._path.round_trip, SHORTEST_TRIP)
        if elapsed > trip:  # Bursts make one sample a poor guide downwards.
            return max(int(self._growth * self._moved * trip / elapsed), self._wanted * 7 // 8, RESTING)
        if self._moved >= self.size * 3 // 4:  # Most of the window went within one trip, so the window is the limit.
            return max(self.size * self._growth, START)
        return None

    def _wanted_in_company(self, elapsed: float) -> int | None:
        """Return the size that keeps the queue short on a shared link, or None if it is too soon to tell."""
        # Past the mark come the first bytes that the sample's first grant let through: they took a trip and the queue.
        if self._moved <= self._mark:
            return None
        trip = self._path.round_trip
        has_queue = elapsed >= trip * _NO_QUEUE + _SLACK
        factor = (trip * _WANTED_QUEUE + _SLACK) / elapsed if has_queue else _CAUTIOUS_GROWTH
        return max(int(self.size * factor), min(int(trip * _SHARED_RATE), RESTING), FLOOR)
