"""Receive windows: how much the gateway may send on each channel before its reader has taken any.

A download runs at window ÷ round trip, and a stalled reader costs its whole window in memory. So each window
follows what its reader drains in a round trip, and all beyond FLOOR comes out of one budget for the tunnel.
A granted window cannot be taken back; it shrinks only by withholding refills.

Whatever of a window the path cannot hold becomes a queue, and every other channel's replies wait behind it. So
while others are sending, a window gives up its margin and follows the path closely.
"""

import time

from tunnelkit.ssh import internals
from tunnelkit.ssh.link import Link

FLOOR = 256 * 1024
"""Every channel has this much, whatever is left of the budget."""
START = 2 * 1024 * 1024
"""As in ssh, so that a medium reply takes one round trip."""
RESTING = 1280 * 1024
"""A window does not shrink below this by itself."""
MAX = 1024 * 1024 * 1024
_SHORTEST_TRIP = 0.012  # below this, scheduling delays the refills more than the path does
_MIN_STEP, _MAX_STEP = 32 * 1024, 512 * 1024
_SHARED_FOR = 0.25
_SHARED_RATE = 25e6  # a queue may be of others' making, so a window keeps enough for this many bytes a second
_SLACK = 0.0005


class Budget:
    def __init__(self, total: int) -> None:
        self.total = self.free = total

    def take_to_start(self) -> int:
        """Idle channels hold their first window for good, so together they get only half of the budget."""
        return self._take(min(START - FLOOR, (self.free - self.total // 2) // 6))

    def take_to_grow(self, wanted: int, held: int) -> int:
        """No channel gets more than it leaves for the others."""
        return self._take(min(wanted, (self.free - held) // 2))

    def _take(self, size: int) -> int:
        size = max(size, 0)
        self.free -= size
        return size


class Window:
    def __init__(self, budget: Budget, link: Link) -> None:
        self._budget, self._link = budget, link
        self._channel: object = None
        self.size = self._wanted = FLOOR + budget.take_to_start()
        """Granted and not yet refilled: what may be in flight or buffered."""
        self._step = self.size // 4
        self._drained = self._moved = self._mark = 0
        self._since = self._shared_until = 0.0
        self.writes = 0
        """How many of the link's writes were this channel's."""
        self._others = link.writes

    def attach(self, channel: object, granted: int) -> bool:
        """Take over a channel that opened with `granted` bytes. False if asyncssh keeps its own fixed window."""
        if not internals.take_over_window(channel):
            return False
        self._channel = channel
        if self.size > granted:
            internals.grant(channel, self.size - granted)
        return True

    def drained(self, size: int) -> None:
        """The reader has taken `size` bytes."""
        self._drained += size
        if self._drained >= self._step and self._channel is not None:
            self._refill()

    def release(self) -> None:
        self._budget.free += self.size - FLOOR
        self.size, self._channel = FLOOR, None

    def _refill(self) -> None:
        drained, self._drained = self._drained, 0
        self._moved += drained
        now, others = time.monotonic(), self._link.writes - self.writes
        if others != self._others:
            self._others, self._shared_until = others, now + _SHARED_FOR + self._link.round_trip
        shared = now < self._shared_until
        measure = self._wanted_in_company if shared else self._wanted_alone
        if wanted := measure(now - self._since):
            self._wanted, self._since, self._moved, self._mark = wanted, now, 0, self.size - drained

        change = min(self._wanted, MAX) - self.size
        if change > 0:
            change = self._budget.take_to_grow(change, self.size - FLOOR)
        else:
            change = max(change, -drained // 2)
            self._budget.free -= change
        self.size += change
        # Each grant comes back as a burst, which is a queue of its own.
        self._step = min(max(self.size // (32 if shared else 4), _MIN_STEP), _MAX_STEP)
        if self._moved <= self._mark:  # look again as soon as the mark is passed
            self._step = min(self._step, self._mark - self._moved + 1)
        internals.grant(self._channel, drained + change)

    def _wanted_alone(self, elapsed: float) -> int | None:
        trip = max(self._link.round_trip, _SHORTEST_TRIP)
        if elapsed > trip:  # twice what the path holds keeps it full; bursts make one sample a poor guide
            return max(int(2 * self._moved * trip / elapsed), self._wanted * 7 // 8, RESTING)
        if self._moved >= self.size * 5 // 8:  # most of the window within one trip: the window is the limit
            return max(self.size * 4, START)
        return None

    def _wanted_in_company(self, elapsed: float) -> int | None:
        # Past the mark come the first bytes that the sample's first grant let through: they took a trip and the queue.
        if self._moved <= self._mark:
            return None
        trip = self._link.round_trip
        factor = 1.125 if elapsed < trip * 1.04 + _SLACK else (trip * 1.06 + _SLACK) / elapsed
        return max(int(self.size * factor), min(int(trip * _SHARED_RATE), RESTING), FLOOR)
