"""The time within which a link should confirm a byte, which is how long a queue of ours may get.

A horizon is about three round trips. A delay beyond it may not be of our making, though: other people's traffic can
fill a queue on the path, and sending less would then only cost speed. So if a delay lasts although the rate has fallen,
the horizon is stretched to cover it. The stretch wears off again, which is how its cause is found to have gone.

This module does no I/O. It is also sent to the gateway for `resume`, so it must run on Python 3.8 with only the
standard library.
"""

from typing import NamedTuple

STILL_LATE = 0.87
"""A delay of more than this part of the horizon has not fallen as it should have after the sender backed off."""

_SLACK = 0.05
"""The seconds that a horizon has beyond its round trips."""
_ALIKE = 1.25
"""Two delays count as the same if they differ by less than this factor."""
_MUCH_SLOWER = 0.72
"""Samples are lumpy, so only a fall to this part of an earlier rate shows that the link has been left idle."""
_LONGEST_STRETCH = 60.0
"""A delay can be this long when an upload has filled sshd's window behind a ProxyCommand on a slow path."""
_HOLD_GROWTH = 12
"""Each time that a stretch is needed again, it is held this many times as long before it starts to wear off."""
_LONGEST_HOLD = 20.0
_RELAXATION = 0.7
"""How much of a stretch that is wearing off is left after one horizon."""
_NO_STRETCH = 1e-4
"""A stretch that has worn off this far without being needed is forgotten."""


class Sample(NamedTuple):
    """A round trip that took so many `seconds` and `ended_at` some time, during which bytes arrived at this `rate`."""

    rate: float
    seconds: float
    ended_at: float

    @property
    def began_at(self) -> float:
        return self.ended_at - self.seconds

    def took_as_long_as(self, other: "Sample") -> bool:
        return 1 / _ALIKE < self.seconds / other.seconds < _ALIKE


class Horizon:
    """The time within which a byte should be confirmed. Its owner keeps `round_trip` up to date.

    Gauges whose traffic may meet in one queue share a horizon, or each would take the other for a stranger.
    """

    def __init__(self, trips: float = 2) -> None:
        """The horizon is so many round trips and a little more."""
        self._trips = trips
        self.round_trip = 0.0
        """The shortest round trip seen, in seconds."""
        self.grace = 0.0
        """Seconds that the owner adds, while it knows that confirmations are held up on their way back."""
        self.confirmed = 0
        """How many bytes all its gauges have had confirmed."""
        self.confirmed_through = 0.0
        """When the newest mark that any of them has had confirmed was sent."""
        self.had_room_at = 0.0
        """When one of its gauges last took a sample with more than the least allowance."""
        self._stretch = 0.0
        self._earlier: Sample | None = None
        """While all samples are late, the one that the others are compared with."""
        self._late_since = 0.0
        self._hold = 0.0
        self._relaxes_from = 0.0

    @property
    def seconds(self) -> float:
        """The length of the horizon."""
        return self._trips * self.round_trip + _SLACK + self.grace + self._stretch

    def judge(self, sample: Sample) -> None:
        """Let any stretch wear off, and stretch the horizon again if late samples show that the delay is not ours."""
        self._relax(sample.ended_at)
        if sample.seconds <= STILL_LATE * self.seconds:
            self._earlier = None
        elif self._earlier is None:
            self._earlier = sample
            self._late_since = sample.ended_at
        elif self._is_delayed_by_others(self._earlier, sample):
            self._stretch_to(2 * sample.seconds, sample.ended_at)
            self._earlier = None
        elif self._earlier.began_at < self._late_since and not sample.took_as_long_as(self._earlier):
            self._earlier = sample

    def _stretch_to(self, seconds: float, now: float) -> None:
        """Stretch the horizon. A first stretch may be a mistake, so only one that is needed again is held for long."""
        self._hold = min(max(self._hold * _HOLD_GROWTH, seconds), _LONGEST_HOLD)
        self._relaxes_from = now + self._hold
        self._stretch = min(self._stretch + seconds - self.seconds, _LONGEST_STRETCH)

    def _relax(self, now: float) -> None:
        if self._stretch and now > self._relaxes_from:
            self._stretch *= _RELAXATION ** ((now - self._relaxes_from) / self.seconds)
            self._relaxes_from = now
            if self._stretch < _NO_STRETCH:
                self._stretch = self._hold = 0.0

    def _is_delayed_by_others(self, earlier: Sample, sample: Sample) -> bool:
        """Compare two late samples. A queue of our own keeps the link busy, so backing off would not lower its rate.

        The rate also falls when the link has just slowed down. But then the delay grows, and the earlier sample is from
        before the trouble began. Gauges that cannot back off any further get the benefit of the doubt.
        """
        if sample.began_at < earlier.ended_at:
            return False
        is_comparable = sample.took_as_long_as(earlier) or earlier.began_at >= self._late_since
        return (is_comparable and sample.rate < _MUCH_SLOWER * earlier.rate) or self.had_room_at < sample.began_at
