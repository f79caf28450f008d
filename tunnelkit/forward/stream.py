"""A channel as an anyio ByteStream, for programs that need no listener."""

import asyncio
from collections.abc import Callable

import anyio
import anyio.abc
import anyio.lowlevel

from tunnelkit.errors import GatewayError, TargetError
from tunnelkit.forward.channel import Channel
from tunnelkit.forward.hub import READ_SIZE


class LinkLost(GatewayError, anyio.BrokenResourceError):
    pass


class PeerGone(TargetError, anyio.BrokenResourceError):
    pass


class Stream(anyio.abc.ByteStream):
    """A connection to a target.

    `receive` raises anyio.EndOfStream only after the target's own EOF. If the link dies first, it gives what had
    arrived and then raises GatewayError, as does `send`. Sending to a target that has closed raises TargetError.
    Both are also anyio.BrokenResourceError. After `aclose`, or once the tunnel has closed, calls raise
    anyio.ClosedResourceError.
    """

    def __init__(self, channel: Channel, on_close: Callable[["Stream"], None]) -> None:
        self._channel, self._on_close = channel, on_close
        self._changed = asyncio.Event()
        self._rest = b""
        self._closed = self._sent_eof = False
        self._receiving, self._sending = anyio.ResourceGuard("reading from"), anyio.ResourceGuard("writing to")
        channel.on_change = self._on_change
        channel.counters.opened()

    @property
    def readable(self) -> bool:
        """Whether `receive` would return or raise without waiting. An idle pooled connection that is, is spent."""
        channel = self._channel
        return bool(self._rest or channel.backlog or channel.eof or channel.closed or self._closed)

    async def receive(self, max_bytes: int = 65536) -> bytes:
        if max_bytes < 1:
            raise ValueError("max_bytes must be at least 1")
        with self._receiving:
            if self.readable:
                await anyio.lowlevel.checkpoint()
            if not self._rest or self._closed:
                self._rest = await self._next_data()
            data, self._rest = self._rest[:max_bytes], self._rest[max_bytes:]
            return data

    async def send(self, item: bytes) -> None:
        """Returns once the bytes are queued on the link, which waits while the target is not reading."""
        with self._sending:
            await anyio.lowlevel.checkpoint()
            view = memoryview(item)
            for start in range(0, len(view) or 1, READ_SIZE):
                while self._check_open(for_sending=True) and not self._channel.has_room():
                    await self._wait()
                self._channel.write(view[start : start + READ_SIZE])

    async def send_eof(self) -> None:
        """Say that nothing more will be sent. Receiving goes on. It may be called again."""
        with self._sending:
            await anyio.lowlevel.checkpoint()
            if self._closed or (self._channel.cut and not self._sent_eof):
                self._check_open(for_sending=True)
            self._sent_eof = True
            self._channel.ssh.write_eof()

    async def aclose(self) -> None:
        """What was sent is still delivered, if the target reads it. The channel is released even if cancelled."""
        self._close()
        await anyio.lowlevel.checkpoint()

    def _close(self) -> None:
        if not self._closed:
            self._closed = True
            self._channel.discard(flush=True)
            self._changed.set()
            self._end()

    def _end(self) -> None:
        on_close, self._on_close = self._on_close, lambda _: None
        on_close(self)

    def _on_change(self) -> None:
        self._changed.set()
        if self._channel.closed:
            self._end()

    async def _wait(self) -> None:
        self._changed.clear()
        await self._changed.wait()

    async def _next_data(self) -> bytes:
        return await self._next_chunk()

    async def _next_chunk(self) -> bytes:
        channel = self._channel
        while self._closed or not channel.backlog:
            if channel.eof and not self._closed:
                raise anyio.EndOfStream
            self._check_open()
            await self._wait()
        return channel.take()

    def _check_open(self, for_sending: bool = False) -> bool:
        if self._closed or (for_sending and self._sent_eof):
            raise anyio.ClosedResourceError
        if self._channel.cut:
            raise LinkLost(f"{self._channel.link.error} The stream was cut short; open it again.")
        if for_sending and not self._channel.accepts_data:
            raise PeerGone("The other side has closed the stream, so nothing more can be sent.")
        return True
