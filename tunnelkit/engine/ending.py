"""The one way in which connections are ended on purpose: a close, a removed or reloaded forward, or a signal.

Each upload is first delivered, which means that the gateway no longer needs the link for it. Whatever is short of that
when time runs out is reported, as an UndeliveredError. Only then does the caller reset the clients that are left.

An idle hang-up and a failover need no step here, because they close a link only once it carries no upstream.
"""

import contextlib
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Sequence

import anyio

from tunnelkit.errors import UndeliveredError
from tunnelkit.forward.base import BaseForward
from tunnelkit.links.pool import LinkPool
from tunnelkit.relay.opener import Opener
from tunnelkit.relay.relay import Relay
from tunnelkit.relay.stream import StreamSet
from tunnelkit.relay.upstream import Upstream
from tunnelkit.runtime import sockets
from tunnelkit.runtime.peers import finished_peers

GRACE = 1.5
"""The least time that delivery gets. Anything but an upload is waited for only this long without progress."""

_TICK = 0.02
_PING_INTERVAL = 0.1
_LAST_LOOK = 0.5
"""An ending that is cancelled waits at most this long for the gateway to show what it has, before reporting a loss."""
_NOISE = 4096
"""Changes in a link's queue that are smaller than this are our own pings, and no progress."""

UploadHolder = Relay | Upstream
"""Something that may hold a part of an upload."""


class Ending:
    """The end of the connections of some forwards, which have stopped listening, and of any `streams`.

    Connections that had failed before this object was made are none of its concern.
    """

    def __init__(
        self, forwards: Sequence[BaseForward], opener: Opener, pool: LinkPool, streams: StreamSet | None = None
    ) -> None:
        self._forwards = forwards
        self._opener = opener
        self._pool = pool
        self._streams = streams
        self._counters = {forward.counters for forward in forwards}
        self._seen: set[UploadHolder] = set()
        for relay in self._relays():
            relay.poll()  # A client that has reset is otherwise noticed only at the next poll, and would count.
        self._look()

    @property
    def loss(self) -> UndeliveredError | None:
        """The error for the uploads that are not delivered. Read it before resetting the clients."""
        return _loss(self._seen, self._pool, "Check what the target has, and send the rest again.")

    async def run(self, seconds: float, wait_for_clients: bool = False) -> None:
        """Deliver the uploads, pass on the replies that have arrived, and close the upstreams, within `seconds`.

        With `wait_for_clients`, that time goes to letting connections end by themselves, and GRACE to the rest.
        """
        try:
            if wait_for_clients:
                await _poll(self._look, seconds)
            await self._wind_down(GRACE if wait_for_clients else max(seconds, GRACE))
        except anyio.get_cancelled_exc_class():
            with anyio.CancelScope(shield=True):  # Data may have arrived that no answer from the gateway has shown yet.
                async with _pinging(self._pool):
                    await _poll(lambda: self.loss, _LAST_LOOK)
            raise

    async def _wind_down(self, seconds: float) -> None:
        if self._streams is not None:
            self._streams.close()
        progress: object = None
        moved_at = 0.0

        def wind_down() -> bool:
            nonlocal progress, moved_at
            for relay in self._relays():
                relay.wind_down()
            busy = self._look()
            before, progress = progress, self._progress(busy)
            if progress != before:
                moved_at = time.monotonic()
            if not all(holder.is_delivered for holder in busy):
                return True
            # With no link, a client that is being held and has sent nothing has nothing to wait for.
            is_served = any(self._pool.links or isinstance(each, Upstream) or each.is_joined for each in busy)
            return is_served and time.monotonic() - moved_at < GRACE

        async with _pinging(self._pool):
            await _poll(wind_down, seconds)

    def _relays(self) -> list[Relay]:
        return [relay for forward in self._forwards for relay in forward.relays if not relay.is_ending]

    def _look(self) -> list[UploadHolder]:
        """Return the relays and upstreams that are still open, and remember them for `loss`."""
        is_everything = self._streams is not None
        upstreams = [each for each in self._opener.channels if is_everything or each.counters in self._counters]
        busy: list[UploadHolder] = [*(relay for forward in self._forwards for relay in forward.relays), *upstreams]
        self._seen.update(each for each in busy if isinstance(each, Upstream) or not each.is_ending)
        return busy

    def _progress(self, busy: Sequence[UploadHolder]) -> object:
        """Return a value that changes for as long as data moves towards a client or along a link."""
        return [holder.buffered for holder in busy], [link.wire.unsent // _NOISE for link in self._pool.all_links]


async def settle(forwards: Sequence[BaseForward], opener: Opener, pool: LinkPool, since: float, seconds: float) -> None:
    """Wait for the uploads of the clients that came after `since` and have closed. Raises UndeliveredError."""
    await anyio.sleep(_TICK)  # A client that has only just closed may still be in a listener's backlog.
    relays = [each for forward in forwards for each in forward.relays if each.opened_at >= since and not each.is_ending]
    finished = finished_peers()
    uploads: list[UploadHolder] = [each for each in opener.channels if each.is_orphan and each.opened_at >= since]
    uploads += [each for each in relays if each.client_eof or sockets.has_hung_up(each.sock) or finished(each.sock)]
    async with _pinging(pool):
        await _poll(lambda: not all(upload.is_delivered for upload in uploads), max(seconds, GRACE))
    if loss := _loss(uploads, pool, "The running tunnel may yet deliver it, so check the target before sending again."):
        raise loss


def _loss(holders: Iterable[UploadHolder], pool: LinkPool, advice: str) -> UndeliveredError | None:
    names = sorted({holder.counters.label for holder in holders if not holder.is_delivered})
    if not names:
        return None
    is_down = all(link.is_silent for link in pool.all_links)
    cause = "the link is down" if is_down else "its connection ended, or the target or the link was too slow"
    return UndeliveredError(
        f"An upload through {', '.join(names)} was not delivered in full: {cause}. {advice} "
        "A longer `drain` gives uploads more time."
    )


async def _poll(is_unfinished: Callable[[], object], seconds: float) -> None:
    with anyio.move_on_after(seconds):
        while is_unfinished():
            await anyio.sleep(_TICK)


@contextlib.asynccontextmanager
async def _pinging(pool: LinkPool) -> AsyncIterator[None]:
    """Keep pinging the links. An answer shows what sshd has, and whether it is holding a close back."""

    async def keep_pinging(ping: Callable[[], Awaitable[None]]) -> None:
        while True:
            await anyio.sleep(_PING_INTERVAL)
            await ping()

    async with anyio.create_task_group() as group:
        for link in pool.all_links:
            group.start_soon(keep_pinging, link.ping)
        yield
        group.cancel_scope.cancel()
