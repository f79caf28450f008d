"""One channel's share of what its link can bring in without a queue.

Most channels of a pool are silent most of the time, and credit that is not used makes no queue. So while the link is
not congested, each of a few busy channels may have the link's whole allowance, and a reply takes one round trip. Once
it is congested, or there is a crowd, each has the part of the allowance that it has lately been using.
"""

from tunnelkit.runtime.gauge import LEAST_ALLOWANCE, Gauge

_FEW = 8
"""On a link that is not congested, the busy channels together may have this many allowances beyond what they use."""
_HEAD_START = 1 / 16
"""On a congested link, a channel may have at most this part of the allowance beyond what it uses.

That is enough for a new channel to catch up, and for the shares to even out.
"""


class Share:
    """Tracks one channel's part of its link's traffic, over periods in which the link brings in one allowance."""

    __slots__ = ("_gauge", "_link_mark", "_own", "_part")

    def __init__(self, gauge: Gauge) -> None:
        self._gauge = gauge
        self._part = 0.0
        """The channel's part of the last period's traffic."""
        self._own = 0
        """How many bytes the channel has brought in during this period."""
        self._link_mark = gauge.confirmed

    def opening_size(self, busy: int) -> int:
        """Return the most for a new window, given how many channels are `busy` besides."""
        return self._within_bounds(self._gauge.allowance * _FEW / (busy + 1))

    def next_size(self, drained: int, busy: int, now: float) -> int:
        """Record that the channel's reader has taken so many more bytes, and return the most for its window."""
        gauge = self._gauge
        self._own += drained
        if gauge.confirmed - self._link_mark >= gauge.allowance:
            self._part = self._own / (gauge.confirmed - self._link_mark)
            self._own = 0
            self._link_mark = gauge.confirmed
        spare = min(_HEAD_START, 1 / busy) if gauge.is_congested(now) else _FEW / busy
        return self._within_bounds(max(gauge.allowance * self._part, self._own) + gauge.allowance * spare)

    def _within_bounds(self, size: float) -> int:
        return max(min(int(size), self._gauge.allowance), LEAST_ALLOWANCE)
