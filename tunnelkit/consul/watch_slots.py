"""Whether the query of a KV watch may hold one of the client's connections."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from tunnelkit.discovery.consul_api import MAX_CONNECTIONS

MAX_HELD = MAX_CONNECTIONS * 2 // 3
"""Watches of one client that wait in a blocking query at once. The other connections stay free for other calls."""

_MAX_POLLING = 10
"""Queries of the other watches that are under way at once, so that a call never queues behind all of them."""

_POLL = 1.0
"""Seconds between the queries of a watch that has no connection to hold."""


class WatchSlots:
    """Owns the share of a client's connections that its watches may use."""

    def __init__(self) -> None:
        self._held = asyncio.Semaphore(MAX_HELD)
        self._polling = asyncio.Semaphore(_MAX_POLLING)

    @contextlib.asynccontextmanager
    async def take(self, index: int) -> AsyncIterator[bool]:
        """A slot for one query, which tells whether it may block. With the index 0 there is nothing to wait for."""
        if index and not self._held.locked():
            async with self._held:
                yield True
            return
        if index:
            await asyncio.sleep(_POLL)
        async with self._polling:
            yield False
