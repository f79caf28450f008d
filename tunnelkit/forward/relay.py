"""One client connection joined to one SSH channel. This is the hot path: callbacks only, no task per chunk.

Each direction ends by itself, with EOF. The client's socket is closed gracefully only when the target's EOF has
come and all before it was handed over; every other ending is a reset.
"""

import asyncio
import socket
from typing import TYPE_CHECKING, Any

from tunnelkit.forward import sockets
from tunnelkit.forward.channel import Channel
from tunnelkit.forward.counters import Counters

if TYPE_CHECKING:
    from tunnelkit.forward.hub import Hub

_CHATTER = 4096
"""Less than this between two looks means that we have caught up: a client may go on talking for ever."""


class Relay(asyncio.BufferedProtocol):
    __slots__ = (
        "_channel", "_client_eof", "_eof_passed", "_hub", "_paused", "_recent", "_stalled", "_transport",
        "_unflushed",
        "counters", "opening", "sock",
    )  # fmt: skip

    def __init__(self, hub: "Hub", sock: socket.socket, counters: Counters) -> None:
        """Takes over the socket. It is not read until `join`, so a client that sends early fills only the kernel."""
        self._hub, self.sock, self.counters = hub, sock, counters
        self.opening: asyncio.Task[None] | None = None
        self._channel: Channel
        self._transport: Any = None
        self._client_eof = self._eof_passed = self._paused = self._stalled = False
        self._unflushed = 0
        self._recent = _CHATTER
        sockets.reset_on_close(sock)
        sockets.keep_from_forks(sock)
        hub.relays.add(self)
        counters.opened()

    @property
    def is_joined(self) -> bool:
        return self._transport is not None

    @property
    def undelivered(self) -> int:
        """Bytes from the target that the client has not taken yet."""
        return self._channel.buffered if self.is_joined else 0

    async def join(self, channel: Channel) -> None:
        """Start relaying. From here on the relay owns the channel, also if this raises."""
        self._channel = channel
        try:
            await asyncio.get_running_loop().connect_accepted_socket(lambda: self, self.sock)
        except BaseException:
            channel.discard()
            raise

    def reset(self) -> None:
        if self.opening is not None:
            self.opening.cancel()
        elif self._transport is not None:
            self._transport.abort()

    def opened(self, task: "asyncio.Task[None]") -> None:
        """The task that was to `join` has ended, one way or another."""
        self.opening = None
        if self._transport is None:
            self.sock.close()
            self._hub.forget(self)
        elif task.cancelled():
            self._transport.abort()
            self._hub.forget(self)  # uvloop has closed it already, and does not call connection_lost

    def poll(self) -> None:
        """Notice what no callback tells of while the client is not being read."""
        if self._transport.is_closing():
            return
        if sockets.was_reset(self.sock):
            self._transport.abort()
        elif self._channel.closed and not (self._stalled or self._channel.backlog or sockets.unsent(self.sock)):
            # Only now: closing on a client that is still sending resets it, and destroys the reply on its way.
            self._close() if self._eof_passed else self._transport.abort()

    def wind_down(self) -> None:
        """Called again and again at shutdown: close the channel once all that the client had written is read."""
        if self._transport is None or self._transport.is_closing():
            return
        if self._recent < _CHATTER and not self._paused:
            self._channel.close()
            if self._eof_passed and self._channel.closed:
                self._close()
        self._recent = _CHATTER if self._paused else 0
        self.poll()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = transport
        self._transport.set_write_buffer_limits(0)  # all waiting is done in the channel's backlog
        self._channel.on_change = self._sync
        self._sync()

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._hub.read_buffer  # shared: it is copied from before any other socket is read

    def buffer_updated(self, nbytes: int) -> None:
        channel = self._channel
        self._recent += nbytes
        if channel.accepts_data:  # if not, the target has gone, and reading on lets the client get to its reply
            channel.write(self._hub.read_buffer[:nbytes])
            if not channel.has_room():
                self._paused = True
                self._transport.pause_reading()
                self._hub.watch(self)

    def eof_received(self) -> bool:
        self._client_eof = True
        self._channel.ssh.write_eof()
        self._hub.watch(self)
        self._sync()
        return True

    def pause_writing(self) -> None:
        self._stalled = True

    def resume_writing(self) -> None:
        self._stalled = False
        # Not from here: asyncio is in the midst of its own write, and would close the socket twice.
        asyncio.get_running_loop().call_soon(self._sync)

    def connection_lost(self, exc: Exception | None) -> None:
        self._channel.discard(flush=self._client_eof)
        self._hub.forget(self)

    def _sync(self) -> None:
        """Bring the client's side in line with the channel's state."""
        channel, transport = self._channel, self._transport
        if transport.is_closing():
            return
        if channel.cut and not (channel.eof and self._client_eof):
            self.counters.errors["link_lost"] += 1
            transport.abort()
            return
        while not self._stalled and (self._unflushed or channel.backlog):
            if self._unflushed:
                channel.delivered(self._unflushed)
                self._unflushed = 0
            else:
                self._unflushed = len(data := channel.take_batch())
                transport.write(data)
                if transport.is_closing():
                    return
        if self._paused and channel.has_room():
            self._paused = False
            self._hub.watched.discard(self)
            transport.resume_reading()
        if self._stalled:
            return
        if channel.eof and not self._eof_passed:
            self._eof_passed = True
            try:
                transport.write_eof()
            except OSError:
                transport.abort()
                return
        if self._eof_passed and self._client_eof:
            self._close()
        elif channel.closed:
            self._hub.watch(self)

    def _close(self) -> None:
        sockets.reset_on_close(self.sock, False)
        self._transport.close()
