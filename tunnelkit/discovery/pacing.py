"""When a watch may send its next query."""

import asyncio
import time

_PACE = 0.1
"""Seconds between a watch's queries in the long run, so that a key that never rests does not flood the agent."""

_BURST = 5
"""How many queries a quiet watch may save up, so that a few changes in a row are reported without delay."""

_MAX_BACKOFF = 5.0
"""The longest pause after a failed query, in seconds, and so how late a watch can be in noticing a recovery."""


class Pacer:
    """Owns the time of a watch's next query: a steady pace that allows a burst, and a backoff after failures."""

    def __init__(self) -> None:
        self._due = 0.0
        self._backoff = 0.0

    @property
    def backing_off(self) -> bool:
        return self._backoff > 0

    async def wait(self) -> None:
        """Wait until the next query may be sent."""
        now = time.monotonic()
        self._due = max(self._due + _PACE, now - _BURST * _PACE)
        await asyncio.sleep(max(self._backoff, self._due - now))

    def failed(self) -> None:
        doubled = max(2 * self._backoff, _PACE)
        self._backoff = min(doubled, _MAX_BACKOFF)

    def succeeded(self) -> None:
        self._backoff = 0.0


def next_index(sent: int, received: int) -> int:
    """The index for a watch's next query, by Consul's rules for blocking queries."""
    if received < sent:
        # The agent's index has gone back, so the watch starts again.
        return 0
    # A query with the index 0 is answered at once, so keeping that index would make the watch spin.
    return max(received, 1)
