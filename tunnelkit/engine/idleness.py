"""Noticing that nobody is using a tunnel."""

import contextlib
import time
from collections.abc import Callable, Iterator

import anyio

from tunnelkit.relay.counters import Totals
from tunnelkit.relay.upstream import Upstream

_LOOKS_PER_LIMIT = 4
_MAX_INTERVAL = 1.0


class Idleness:
    """The count of a tunnel's borrowers, and the time of its last use. It polls, so that relays pay nothing for it."""

    def __init__(self, totals: Callable[[], Totals], upstreams: set[Upstream]) -> None:
        self._totals = totals
        self._upstreams = upstreams
        self._borrowers = 0
        self._used_at = 0.0

    @contextlib.contextmanager
    def borrowed(self) -> Iterator[None]:
        """Count the tunnel as in use for the length of the block."""
        self._borrowers += 1
        try:
            yield
        finally:
            self._borrowers -= 1
            self._used_at = time.monotonic()

    async def wait(self, limit: float) -> None:
        """Return once there has been no connection, no upload under way and no borrower for `limit` seconds."""
        self._used_at = time.monotonic()
        seen = self._totals()["connections_total"]
        while time.monotonic() - self._used_at < limit:
            await anyio.sleep(min(limit / _LOOKS_PER_LIMIT, _MAX_INTERVAL))
            now = self._totals()
            is_delivering = any(upstream.is_orphan for upstream in self._upstreams)
            if now["connections"] or now["connections_total"] != seen or self._borrowers or is_delivering:
                seen = now["connections_total"]
                self._used_at = time.monotonic()
