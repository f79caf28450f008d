"""Telling when nobody is using a tunnel."""

import contextlib
import time
from collections.abc import Callable, Iterator

import anyio

from tunnelkit.relay.counters import Totals

_LOOKS_PER_LIMIT = 4
_MAX_INTERVAL = 1.0


class Idleness:
    """Owns the count of borrowers, and the time of the last use. It polls, so that relays pay nothing for it."""

    def __init__(self, totals: Callable[[], Totals]) -> None:
        self._totals = totals
        self._borrowers = 0
        self._used_at = 0.0

    @contextlib.contextmanager
    def borrowed(self) -> Iterator[None]:
        self._borrowers += 1
        try:
            yield
        finally:
            self._borrowers -= 1
            self._used_at = time.monotonic()

    async def wait(self, limit: float) -> None:
        """Return once there has been no connection and no borrower for `limit` seconds."""
        self._used_at = time.monotonic()
        seen = self._totals()["connections_total"]
        while time.monotonic() - self._used_at < limit:
            await anyio.sleep(min(limit / _LOOKS_PER_LIMIT, _MAX_INTERVAL))
            now = self._totals()
            if now["connections"] or now["connections_total"] != seen or self._borrowers:
                seen = now["connections_total"]
                self._used_at = time.monotonic()
