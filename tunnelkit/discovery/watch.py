"""The loop that follows an answer of Consul's as it changes.

A blocking query reports a change at once, but occupies a connection while it waits. An agent takes only 200 connections
from one address, and everybody behind a gateway shares that address. So only a client's first few watches use blocking
queries. The others poll, and ask at once when somebody needs a current answer.
"""

import asyncio
import math
import time
from collections.abc import AsyncGenerator
from typing import NamedTuple

import anyio
import httpx2

from tunnelkit.discovery.consul_api import INDEX_HEADER, ConsulAPI
from tunnelkit.errors import TunnelError
from tunnelkit.http.rest import Params

_MAX_WAIT = 30
"""Seconds for which the agent may hold a blocking query. It bounds how long a silent agent goes unnoticed."""

_PACE = 0.1
"""The least average time between a watch's blocking queries, in seconds, so that a busy key cannot flood the agent."""

_BURST = 5
"""How many queries a quiet watch may save up, so that a few changes in a row are reported without delay."""

_POLL = 1.0
"""The least pause between the queries of a watch that polls, in seconds."""

_POLLS_PER_SECOND = 50
"""The most polls that all of a client's watches make in a second. With more watches, each polls less often."""

_MAX_BACKOFF = 5.0
"""The longest pause after a failed query, in seconds."""


class Outcome(NamedTuple):
    """The result of one query of a watch: Consul's reply, or the error that took its place."""

    result: httpx2.Response | TunnelError
    as_of: float
    """The monotonic time up to which no change was missed. It is infinite if a blocking query will report the next."""


class Watches:
    """The watches of one Consul client, of which at most `max_blocking` hold a connection while nothing changes."""

    def __init__(self, api: ConsulAPI, max_blocking: int) -> None:
        self._api = api
        self._max_blocking = max_blocking
        self._blocking: set[asyncio.Event] = set()
        """The watches that use blocking queries, each identified by its `wanted` event."""
        self._count = 0

    async def follow(self, path: str, params: Params, wanted: asyncio.Event) -> AsyncGenerator[Outcome, None]:
        """Ask for `path` again and again, and yield each outcome, even a failure or a reply that has not changed.

        Setting `wanted` cuts the pause before the next query short. Each watch needs an event of its own.
        The caller closes the generator, which lets another watch use blocking queries.
        """
        # Watches that start together, as after an outage, are spread out so that a wanted query finds a connection.
        pause = self._count / _POLLS_PER_SECOND
        index = 0
        backoff = due = 0.0
        started = time.monotonic()
        self._count += 1
        try:
            while True:
                with anyio.move_on_after(pause):
                    await wanted.wait()
                wanted.clear()
                asked_at = time.monotonic()
                # The agent counts a query whose link was lost until its wait is over. A young watch therefore waits
                # briefly, or a link that keeps failing would use up the agent's connections.
                result = await self._ask(path, params, index, wait=min(1 + int(asked_at - started), _MAX_WAIT))
                pause = self._count / _POLLS_PER_SECOND
                if isinstance(result, TunnelError):
                    # A restarted agent counts from the start, and would sit on an index that is ahead of its own.
                    index = 0
                    backoff = min(max(2 * backoff, _PACE), _MAX_BACKOFF)
                    pause = max(pause, backoff)
                elif wanted in self._blocking or len(self._blocking) < self._max_blocking:
                    self._blocking.add(wanted)
                    index = _next_index(index, int(result.headers[INDEX_HEADER]))
                    backoff = 0.0
                    due = max(due + _PACE, time.monotonic() - _BURST * _PACE)
                    pause = due - time.monotonic()
                else:
                    backoff = 0.0
                    pause = max(pause, _POLL)
                yield Outcome(result, math.inf if index else asked_at)
        finally:
            self._count -= 1
            self._blocking.discard(wanted)

    async def _ask(self, path: str, params: Params, index: int, wait: int) -> httpx2.Response | TunnelError:
        """Send one query. With an index other than 0, the agent holds it for up to `wait` s until something changes."""
        try:
            if index:  # The agent adds up to a sixteenth to the wait, at random.
                return await self._api.query(path, {**params, "index": index, "wait": f"{wait}s"}, wait * 17 / 16)
            return await self._api.query(path, params)
        except TunnelError as error:
            return error


def _next_index(sent: int, received: int) -> int:
    """Return the index for the next blocking query, by Consul's rules.

    If the agent's index has gone back, the watch starts again from 0. Otherwise the index is at least 1, because a
    query with 0 is answered at once and the watch would spin.
    """
    return 0 if received < sent else max(received, 1)
