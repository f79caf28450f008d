"""An upstream as an anyio ByteStream, for programs that need no listener."""

from collections.abc import Callable

import anyio
import anyio.abc
import anyio.lowlevel

from tunnelkit.errors import GatewayError, TargetError
from tunnelkit.relay.counters import Counters
from tunnelkit.relay.upstream import Upstream
from tunnelkit.runtime.tasks import Notifier


class LinkLost(GatewayError, anyio.BrokenResourceError):
    """The link died under a stream. Its `__cause__` is the link's own error."""


class PeerGone(TargetError, anyio.BrokenResourceError):
    """The target has closed or reset the connection, so nothing more can be sent to it."""


class StreamSet:
    """A tunnel's open streams and their counters. The set knows each stream by the function that closes it."""

    def __init__(self, counters: Counters) -> None:
        self.counters = counters
        self.endings = Notifier()
        self._open: set[Callable[[], None]] = set()
        self._is_closed = False

    def add(self, close: Callable[[], None]) -> None:
        """Count a new stream. It is closed at once if the set is."""
        self._open.add(close)
        self.counters.opened()
        if self._is_closed:
            close()

    def remove(self, close: Callable[[], None], was_cut: bool) -> None:
        """Note that a stream has ended. Further calls for it do nothing."""
        if close in self._open:
            self._open.remove(close)
            self.counters.connections -= 1
            if was_cut:
                self.counters.failed("link_lost")
            self.endings.notify()

    def close(self) -> None:
        """Close every stream, and any that opens from now on. Their data is still sent, but with no EOF after it."""
        self._is_closed = True
        for close in list(self._open):
            close()


class Stream(anyio.abc.ByteStream):
    """A connection to a target, as an anyio ByteStream. Whoever opened it closes it.

    `receive` raises anyio.EndOfStream only after the target's own EOF. If the link dies first, it gives what had
    arrived and then raises GatewayError, as does `send`. Sending to a target that has closed raises TargetError.
    With `resume`, a lost link is only a pause, and a target's reset raises TargetError from `receive` too.
    Both errors are also anyio.BrokenResourceError. After `aclose`, or once the tunnel has closed, calls raise
    anyio.ClosedResourceError. If an exception leaves `async with`, the stream is closed without an EOF.
    """

    def __init__(self, upstream: Upstream, streams: StreamSet) -> None:
        self._upstream = upstream
        self._streams = streams
        self._changes = Notifier()
        self._rest = b""
        self._closed = False
        self._sent_eof = False
        self._receiving = anyio.ResourceGuard("reading from")
        self._sending = anyio.ResourceGuard("writing to")
        upstream.on_change = self._on_change
        streams.add(self._close)
        self._on_change()

    @property
    def readable(self) -> bool:
        """Whether `receive` would return or raise without waiting.

        HTTP pools use this to spot a dead connection: an idle one becomes readable only when the server has closed it.
        """
        upstream = self._upstream
        return bool(self._rest or upstream.backlog or upstream.eof or upstream.closed or self._closed)

    async def receive(self, max_bytes: int = 65536) -> bytes:
        """Return between 1 and `max_bytes` bytes from the target, waiting for some if none has arrived."""
        if max_bytes < 1:
            raise ValueError("max_bytes must be at least 1")
        with self._receiving:
            if self.readable:
                await anyio.lowlevel.checkpoint()
            if not self._rest or self._closed:
                self._rest = await self._next_data()
            data = self._rest[:max_bytes]
            self._rest = self._rest[max_bytes:]
            return data

    async def send(self, item: bytes) -> None:
        """Queue bytes for the target. This waits while the target is not reading."""
        with self._sending:
            await anyio.lowlevel.checkpoint()
            self._check_can_send()
            rest = memoryview(item)
            while rest:
                if self._upstream.has_room():
                    size = self._upstream.quantum
                    self._upstream.write(rest[:size])
                    rest = rest[size:]
                else:
                    await self._changes.wait()
                if rest:
                    self._check_can_send()

    async def send_eof(self) -> None:
        """Tell the target that nothing more will be sent. Receiving goes on, and further calls do nothing."""
        with self._sending:
            await anyio.lowlevel.checkpoint()
            if self._closed or not self._sent_eof:
                self._check_open()
            self._sent_eof = True
            self._upstream.write_eof()

    async def aclose(self) -> None:
        """Send an EOF and close, without waiting. The stream is released even if this is cancelled.

        What was sent is still delivered. If the tunnel closes before that is done, it raises UndeliveredError.
        """
        if not self._closed:
            self._upstream.write_eof()
        self._close()
        await anyio.lowlevel.checkpoint()

    async def __aexit__(self, kind: type[BaseException] | None, *details: object) -> None:
        if kind is not None:  # An upload that an exception cut short must not end as if it were whole.
            self._close()
        await self.aclose()

    def abort(self) -> None:
        """Close at once, and give up what is not yet delivered. With `resume` the target is reset."""
        self._close(flush=False)

    def _close(self, flush: bool = True) -> None:
        if not self._closed:
            self._closed = True
            self._upstream.discard(flush)
            self._on_change()

    def _on_change(self) -> None:
        self._changes.notify()
        if self._closed or self._upstream.closed:
            self._streams.remove(self._close, was_cut=self._upstream.cut and not self._upstream.eof)

    async def _next_data(self) -> bytes:
        return await self._next_chunk()

    async def _next_chunk(self) -> bytes:
        upstream = self._upstream
        while self._closed or not upstream.backlog:
            if upstream.eof and not self._closed:
                raise anyio.EndOfStream
            self._check_open()
            await self._changes.wait()
        return upstream.take()

    def _check_open(self) -> None:
        if self._closed:
            raise anyio.ClosedResourceError
        if self._upstream.cut:
            cause = self._upstream.error
            raise LinkLost(f"{cause} The stream was cut short; open it again.") from cause
        if self._upstream.was_reset:
            raise PeerGone("The target has reset the connection.")

    def _check_can_send(self) -> None:
        if self._sent_eof:
            raise anyio.ClosedResourceError
        self._check_open()
        if not self._upstream.accepts_data:
            raise PeerGone("The other side has closed the stream, so nothing more can be sent.")
