"""Deciding when a link's channels may write, so that little waits in front of a connection that has little to send.

Everything that a link has been given leaves in order, and the kernel takes seconds' worth of it on a slow path. So the
channels stop reading from their clients once the bytes that the gateway has not acknowledged reach the allowance of the
link's gauge. They then take turns.

A channel that has little to send may write out of turn. But many of those could keep the link full for ever, so once
they have sent a whole allowance since it last had room, they take turns too.
"""

import asyncio
import math
import time
from collections.abc import Callable

from tunnelkit.runtime.gauge import LEAST_SAMPLE, SendingGauge
from tunnelkit.runtime.horizon import Horizon

_LOOKS = 8
"""No event tells that the kernel has got an acknowledgement, so it is asked this many times in a horizon."""


class Throttle:
    """Owns the gauge of what a link sends, and the line of channels that wait to write.

    `count_unacknowledged` returns how many of the bytes given to `add` the other machine may not have yet.
    """

    def __init__(self, count_unacknowledged: Callable[[], int]) -> None:
        self.gauge = SendingGauge(Horizon())
        self.waiting: dict[Callable[[], None], None] = {}
        """The functions to call, in order and once each, as there is room again."""
        self._count_unacknowledged = count_unacknowledged
        self._loop = asyncio.get_running_loop()
        self._surplus = 0
        """How many bytes have been sent since the link last had room."""
        self._is_paused = False
        self._is_watching = False
        self._is_waking = False

    def has_room(self, is_small: bool = False) -> bool:
        """Tell whether a channel may write. One whose writes are small goes ahead of the others."""
        gauge = self.gauge
        may_overtake = is_small and self._surplus < gauge.allowance
        return not self._is_paused and (may_overtake or gauge.in_flight < gauge.allowance)

    def add(self, size: int) -> None:
        """Record that so many bytes have been passed to the socket."""
        gauge = self.gauge
        self._surplus = self._surplus + size if gauge.in_flight >= gauge.allowance else 0
        gauge.sent += size
        if gauge.in_flight >= LEAST_SAMPLE:
            gauge.mark(time.monotonic())
            self._watch()
        if gauge.in_flight >= gauge.allowance:
            self._look()

    def pause(self) -> None:
        """Stop all channels, because the socket takes no more."""
        self._is_paused = True

    def resume(self) -> None:
        """Undo `pause`."""
        self._is_paused = False
        self._look()

    def _look(self) -> None:
        """Find out how much has been acknowledged, and wake the channels that there may now be room for."""
        self.gauge.confirm(self.gauge.sent - self._count_unacknowledged(), time.monotonic())
        self._wake_soon()

    def _watch(self) -> None:
        """Go on looking until every mark has been acknowledged."""
        if not self._is_watching and self.gauge.waiting_since < math.inf:
            self._is_watching = True
            self._loop.call_later(self.gauge.horizon.seconds / _LOOKS, self._look_again)

    def _look_again(self) -> None:
        self._is_watching = False
        self._look()
        self._watch()

    def _wake_soon(self) -> None:
        if self.waiting and not self._is_waking:
            self._is_waking = True
            self._loop.call_soon(self._wake)

    def _wake(self) -> None:
        """Wake one channel in each turn of the loop, as a channel writes only after it has next read its client."""
        self._is_waking = False
        if self.waiting and self.has_room():
            resume = next(iter(self.waiting))
            del self.waiting[resume]
            resume()
            self._wake_soon()
