"""Noticing within about a second that a link may be dead, without taking a slow or congested one for that.

Silence is counted in ticks and not timed, so that a suspended laptop or a blocked loop does not look like it.
"""

import time
from collections.abc import Callable
from functools import partial
from time import time as wall_clock

import anyio

from tunnelkit.runtime.gauge import LEAST_SAMPLE
from tunnelkit.runtime.tasks import alongside
from tunnelkit.ssh.link import Link

TICK = 0.25
"""Seconds between looks at a link's traffic."""
LEAST_SILENCE = 1.0
"""A link is never called silent before its probe has gone unanswered for this many seconds."""
_ROUND_TRIPS = 4
"""On a long path, a probe gets this many round trips if that is longer than LEAST_SILENCE."""
_SUSPENDED = 2.0
"""A tick that is this many seconds late by the wall clock shows that the machine, or the process, has slept."""
_ACKNOWLEDGED_EVERY = 256 * 1024
"""sshd replies at least once for every so many bytes of an upload, so no more than that can delay a sign of life."""
_WORTH_CONFIRMING = 32 * 1024
"""A probe is sent once this many bytes have been written since the last one.

A probe gets more time for all the unconfirmed bytes ahead of it, so letting them add up would delay the detection.
"""
_SLOWEST_RATE = 64_000
"""The bytes a second that are assumed of a link that has not shown its speed."""
_SLOWDOWN = 2
"""A link's measured speed is divided by this, so that one which slows down is not taken for a silent one."""


class SilenceWatch:
    """Pings one link when it may have stalled, and keeps its `is_silent`. `on_change` is called when that changes."""

    def __init__(self, link: Link, on_change: Callable[[], None]) -> None:
        self._link = link
        self._on_change = on_change
        self._rate: float = _SLOWEST_RATE
        # How much had been sent before the last probe that was answered, and when that probe was sent.
        self._confirmed = link.wire.sent
        self._confirmed_at = time.monotonic()

    async def run(self) -> None:
        """Probe the link whenever there is cause for doubt, until it is dead."""
        while not self._link.is_dead:
            await self._until_in_doubt()
            await self._probe()

    async def _until_in_doubt(self) -> None:
        """Return once something has gone unanswered, the machine has slept, or much has been sent or received.

        A download needs no proof that the link is alive, but only a ping can show the link's gauge that it has a queue.
        """
        wire = self._link.wire
        unanswered = 0.0
        while True:
            heard = wire.received
            before = wall_clock()
            await anyio.sleep(TICK)
            if wire.sent - self._confirmed >= _WORTH_CONFIRMING or wall_clock() - before > TICK + _SUSPENDED:
                return
            if wire.received - heard >= LEAST_SAMPLE:
                return
            unanswered = unanswered + TICK if wire.spoke_last and wire.received == heard else 0
            if unanswered > self._link.round_trip:
                return

    async def _probe(self) -> None:
        """Ping the link, and learn from the answer how fast it carries data."""
        position = self._link.wire.sent
        ahead = position - self._confirmed
        asked_at = time.monotonic()
        async with alongside(partial(self._count_silence, position, ahead)):
            await self._link.ping()
        if self._link.is_dead:
            return
        self._set(is_silent=False)
        now = time.monotonic()
        rate = max(ahead / (now - self._confirmed_at) / _SLOWDOWN, _SLOWEST_RATE)
        was_prompt = now - asked_at < TICK + 2 * self._link.round_trip  # Then the link could have carried more.
        self._rate = max(self._rate, rate) if was_prompt else rate
        self._confirmed = position
        self._confirmed_at = asked_at

    async def _count_silence(self, position: int, ahead: int) -> None:
        """Mark the link as silent for as long as nothing has moved, until cancelled.

        The probe was sent at `position` in the stream, behind `ahead` unconfirmed bytes. While the kernel is still
        getting those acknowledged, the link is alive.
        """
        link = self._link
        patience = max(LEAST_SILENCE, _ROUND_TRIPS * link.round_trip) + min(ahead, _ACKNOWLEDGED_EVERY) / self._rate
        silence = 0.0
        progress = None
        while True:
            before = progress
            progress = (link.wire.received, min(link.wire.sent - link.wire.unsent, position))
            silence = silence + TICK if progress == before else 0
            self._set(is_silent=round(silence, 1) >= round(patience, 1))
            await anyio.sleep(TICK)

    def _set(self, is_silent: bool) -> None:
        if self._link.is_silent != is_silent:
            self._link.is_silent = is_silent
            self._on_change()
