"""The estimate of how much one direction of a link can have in flight, from which every queue for it is sized.

Whatever is in flight beyond what the path itself holds is a queue, and a keystroke has to wait behind all of it. So a
gauge allows as many bytes as the link delivers within its `Horizon`, which is about three round trips. It learns that
from samples, each of which says how much was delivered while one byte made its round trip. As in TCP's BBR, a sample on
time can only raise the allowance, because the sender may have had little to send. A late one lowers it.

This module does no I/O. It is also sent to the gateway for `resume`, so it must run on Python 3.8 with only the
standard library.
"""

import math
from collections import deque
from typing import NamedTuple

from tunnelkit.runtime.horizon import STILL_LATE, Horizon, Sample

FIRST_ALLOWANCE = 128 * 1024
"""A new link's allowance. It grows faster than TCP's own slow start, so it does not hold a fast link back."""
LEAST_ALLOWANCE = 8 * 1024
LEAST_SAMPLE = LEAST_ALLOWANCE // 2
"""That fewer bytes than this were late says nothing about the link's rate."""
LEAST_QUANTUM = 4 * 1024
MAX_QUANTUM = 256 * 1024
SHORTEST_TRIP = 0.012
"""A round trip counts as at least this long. On a shorter path, scheduling delays things more than the path does."""

_QUANTA = 4
"""How many quanta make an allowance."""
_HEAVY = 64 * 1024
"""This many bytes may have made a queue, even if they are a small part of the allowance."""
_PROBE = 1.15
"""A sample on time raises the allowance a little beyond the horizon, so that spare capacity is always found."""
_BACK_OFF = 0.8
"""A late sample lowers the allowance to this part of the horizon, so that the next one is on time."""
_DEEPEST_CUT = 0.5
"""One sample leaves at least this part of what was in flight, as it may have met a lost packet or a hiccup."""
_DRAINED = 0.55
"""A sample that takes less than this part of the horizon has met no queue to speak of."""
_CONGESTED_FOR = 20
"""A link counts as congested for this many horizons after a late sample."""


class _Mark(NamedTuple):
    """A place in the outgoing bytes whose round trip is being timed, and what had been confirmed when it was sent."""

    position: int
    sent_at: float
    confirmed: int
    confirmed_by_all: int


class Gauge:
    """The allowance of one direction of one link, or of one lane of `resume`. Subclasses take the samples.

    All the times that a gauge is given must be by one clock.
    """

    def __init__(self, horizon: Horizon) -> None:
        self.horizon = horizon
        self.allowance = FIRST_ALLOWANCE
        """How many bytes may be in flight."""
        self.confirmed = 0
        """How many bytes are known to have arrived."""
        self._has_queue = False
        """Whether a sample has been late, and none since has found the queue drained."""
        self._late_at = -math.inf

    def is_congested(self, now: float) -> bool:
        """Tell whether the link has lately been given more than it delivers in time."""
        return now - self._late_at < _CONGESTED_FOR * self.horizon.seconds

    def _adjust(self, size: int, size_of_all: int, seconds: float, now: float) -> None:
        """Take a sample in which `size` bytes were delivered, and `size_of_all` counting the horizon's other gauges."""
        horizon = self.horizon
        is_light = size < max(min(self.allowance // _QUANTA, _HEAVY), LEAST_SAMPLE)
        if is_light and seconds > STILL_LATE * horizon.seconds:  # So little cannot have made a queue.
            return
        seconds = max(seconds, horizon.round_trip, SHORTEST_TRIP)
        if self.allowance > LEAST_ALLOWANCE:
            horizon.had_room_at = now
        horizon.judge(Sample(size_of_all / seconds, seconds, now))
        fitting = size * horizon.seconds / seconds
        if seconds <= horizon.seconds:
            self.allowance = max(int(fitting * _PROBE), self.allowance)
            self._has_queue &= seconds > _DRAINED * horizon.seconds
        else:
            lowered = max(fitting * _BACK_OFF, size * _DEEPEST_CUT, LEAST_ALLOWANCE)
            self.allowance = min(int(lowered), self.allowance)
            self._has_queue = True
            self._late_at = now


class SendingGauge(Gauge):
    """The gauge of what this end sends. Its owner adds to `sent`, and takes samples with `mark` and `confirm`."""

    def __init__(self, horizon: Horizon) -> None:
        super().__init__(horizon)
        self.sent = 0
        self._marks: deque[_Mark] = deque()

    @property
    def in_flight(self) -> int:
        """How many bytes were sent and are not confirmed yet."""
        return self.sent - self.confirmed

    @property
    def quantum(self) -> int:
        """The most bytes that one connection should send in its turn, so that the others do not wait long."""
        return min(max(self.allowance // _QUANTA, LEAST_QUANTUM), MAX_QUANTUM)

    @property
    def waiting_since(self) -> float:
        """When the oldest mark that is not confirmed yet was sent, or infinity if there is none."""
        return self._marks[0].sent_at if self._marks else math.inf

    def mark(self, now: float) -> None:
        """Start timing the latest byte that was sent."""
        self._marks.append(_Mark(self.sent, now, self.confirmed, self.horizon.confirmed))

    def confirm(self, position: int, now: float) -> None:
        """Record that all up to `position` has arrived. The newest mark among that gives a sample."""
        news = max(position - self.confirmed, 0)
        self.confirmed += news
        self.horizon.confirmed += news
        mark = None
        while self._marks and self._marks[0].position <= position:
            mark = self._marks.popleft()
        if mark is not None:
            self.horizon.confirmed_through = max(self.horizon.confirmed_through, mark.sent_at)
            size_of_all = self.horizon.confirmed - mark.confirmed_by_all
            self._adjust(self.confirmed - mark.confirmed, size_of_all, now - mark.sent_at, now)


class ReceivingGauge(Gauge):
    """The gauge of what comes in. Its samples are pings, whose answers wait behind whatever is in flight."""

    def __init__(self, horizon: Horizon) -> None:
        super().__init__(horizon)
        self._trip_began_at = 0.0
        self._before_trip = 0

    def arrive(self, size: int, now: float) -> None:
        """Record that bytes have come in. What comes within one round trip shows that the link can carry that much.

        This finds a fast link's rate long before pings would. It overrates a link that delivers in bursts, though, so
        while there is a queue only the pings count.
        """
        trip = max(self.horizon.round_trip, SHORTEST_TRIP)
        if now - self._trip_began_at > trip:
            self._trip_began_at = now
            self._before_trip = self.confirmed
        self.confirmed += size
        if not self._has_queue:
            rate = (self.confirmed - self._before_trip) / trip
            self.allowance = max(self.allowance, int(rate * self.horizon.seconds))

    def note_ping(self, size: int, seconds: float, now: float) -> None:
        """Record that `size` bytes came in ahead of the answer to a ping, which has taken so many seconds."""
        self._adjust(size, size, seconds, now)
