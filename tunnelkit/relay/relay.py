"""One client connection joined to its upstream. This is the hot path: callbacks only, no task per chunk.

Each direction ends by itself, with EOF. The client's socket is closed gracefully only when the target's EOF has
come and all before it was handed over; every other ending is a reset.
"""

import asyncio
import socket
from collections.abc import Callable
from typing import cast

from tunnelkit.relay.counters import Counters
from tunnelkit.relay.upstream import READ_SIZE, Upstream
from tunnelkit.runtime import sockets
from tunnelkit.runtime.fork import keep_from_forks

_CHATTER = 4096
"""Less than this between two looks at shutdown means that we have caught up: a client may go on talking for ever."""
_POLL_INTERVAL = 0.5
_HEAP_BLOCK = 4 << 20


class RelayCommons:
    """Owns what all of a tunnel's relays share: one read buffer, and one timer for the clients that are not read."""

    def __init__(self) -> None:
        # Freeing one large block makes glibc keep its heap, which it would otherwise shrink and regrow for every batch.
        bytes(_HEAP_BLOCK)
        self.read_buffer = memoryview(bytearray(READ_SIZE))
        self.watched: set[Relay] = set()
        self._timer: asyncio.TimerHandle | None = None

    def watch(self, relay: "Relay") -> None:
        """Poll a relay until it is taken out of `watched`. There is no timer while there is none."""
        self.watched.add(relay)
        self._keep_polling()

    def close(self) -> None:
        if self._timer is not None:
            self._timer.cancel()

    def _keep_polling(self) -> None:
        if self.watched and self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(_POLL_INTERVAL, self._poll)

    def _poll(self) -> None:
        self._timer = None
        for relay in list(self.watched):
            relay.poll()
        self._keep_polling()


class Relay(asyncio.BufferedProtocol):
    """Owns a client's socket and, from `join` on, its upstream. `on_end` is called once, when it holds neither.

    The socket is not read until `join`, so a client that sends early fills only the kernel.
    """

    __slots__ = (
        "_client_eof",
        "_commons",
        "_counters",
        "_eof_passed",
        "_on_end",
        "_paused",
        "_recent",
        "_stalled",
        "_transport",
        "_unflushed",
        "_upstream",
        "is_joined",
        "sock",
    )
    _upstream: Upstream
    _transport: asyncio.Transport

    def __init__(
        self, sock: socket.socket, commons: RelayCommons, counters: Counters, on_end: Callable[["Relay"], None]
    ) -> None:
        self.sock = sock
        self.is_joined = False
        self._commons = commons
        self._counters = counters
        self._on_end: Callable[[Relay], None] | None = on_end
        self._client_eof = False
        self._eof_passed = False
        self._paused = False
        """The client is not being read, because the upstream has no room."""
        self._stalled = False
        """The client is not taking what we write."""
        self._unflushed = 0
        """The size of a write that stalled, until `_sync` has seen it through. That is a turn after the stall ends."""
        self._recent = _CHATTER
        sockets.reset_on_close(sock)
        keep_from_forks(sock)

    @property
    def undelivered(self) -> int:
        """Bytes from the target that the client has not taken yet."""
        return self._upstream.buffered if self.is_joined else 0

    @property
    def is_ending(self) -> bool:
        return self._on_end is None or (self.is_joined and self._transport.is_closing())

    async def join(self, upstream: Upstream) -> None:
        """Start relaying. From here on the relay owns the upstream. If this raises, call `abandon`."""
        self._upstream = upstream
        try:
            await asyncio.get_running_loop().connect_accepted_socket(lambda: self, self.sock)
        except BaseException:
            upstream.discard()
            raise

    def abandon(self) -> None:
        """Reset the client. Only the task that was to `join` may call this before the relay `is_joined`."""
        if self.is_joined:
            self._transport.abort()
            self._upstream.discard()
        else:
            self.sock.close()
        self._end()  # uvloop does not call connection_lost for a join that was cancelled.

    def poll(self) -> None:
        """Notice what no callback tells of while the client is not being read."""
        upstream = self._upstream
        if self._transport.is_closing():
            return
        if sockets.was_reset(self.sock):
            self._transport.abort()
        elif upstream.closed and not (self._unflushed or upstream.backlog or sockets.unsent(self.sock)):
            # It waits until now because closing on a client that is still sending destroys the reply on its way.
            if upstream.was_reset:
                self._transport.abort()
            elif self._eof_passed:
                self._close()
            else:
                self._counters.failed("closed")
                self._transport.abort()

    def wind_down(self) -> None:
        """Called again and again at shutdown: close the upstream once all that the client had written is read."""
        if not self.is_joined or self._transport.is_closing():
            return
        if self._recent < _CHATTER and not self._paused:
            self._upstream.close()
            if self._eof_passed and self._upstream.closed:
                self._close()
        self._recent = _CHATTER if self._paused else 0
        self.poll()

    # The loop calls these.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self.is_joined = True
        self._transport.set_write_buffer_limits(0)  # All waiting is done in the upstream's backlog.
        self._upstream.on_change = self._sync
        self._sync()

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._commons.read_buffer  # It can be shared because it is copied before any other socket is read.

    def buffer_updated(self, nbytes: int) -> None:
        upstream = self._upstream
        self._recent += nbytes
        if upstream.accepts_data:  # If not, the target has gone, and reading on lets the client get to its reply.
            upstream.write(self._commons.read_buffer[:nbytes])
            if not upstream.has_room():
                self._paused = True
                self._transport.pause_reading()
                self._commons.watch(self)

    def eof_received(self) -> bool:
        self._client_eof = True
        self._upstream.write_eof()
        self._commons.watch(self)
        self._sync()
        return True

    def pause_writing(self) -> None:
        self._stalled = True

    def resume_writing(self) -> None:
        self._stalled = False
        # It is put off because asyncio is in the midst of its own write, and would close the socket twice.
        asyncio.get_running_loop().call_soon(self._sync)

    def connection_lost(self, exc: Exception | None) -> None:
        self._upstream.discard(flush=self._client_eof)
        self._end()

    def _sync(self) -> None:
        """Bring the client's side in line with the upstream's state."""
        upstream = self._upstream
        transport = self._transport
        if transport.is_closing():
            return
        if upstream.cut and not (upstream.eof and self._client_eof):
            self._counters.failed("link_lost")
            transport.abort()
            return
        while not self._stalled and (self._unflushed or upstream.backlog):
            if self._unflushed:
                upstream.delivered(self._unflushed)
                self._unflushed = 0
            else:
                data = upstream.take_batch()
                self._unflushed = len(data)
                transport.write(data)
                if transport.is_closing():
                    return
        if self._paused and upstream.has_room():
            self._paused = False
            self._commons.watched.discard(self)
            transport.resume_reading()
        if not self._stalled and (upstream.eof or upstream.closed):
            self._pass_on_the_end()

    def _pass_on_the_end(self) -> None:
        if self._upstream.eof and not self._eof_passed:
            self._eof_passed = True
            try:
                self._transport.write_eof()
            except OSError:
                self._transport.abort()
                return
        if self._eof_passed and self._client_eof:
            self._close()
        elif self._upstream.closed:
            self._commons.watch(self)
            if self._upstream.was_reset:
                self.poll()

    def _close(self) -> None:
        sockets.reset_on_close(self.sock, False)
        self._transport.close()

    def _end(self) -> None:
        on_end = self._on_end
        if on_end is not None:
            self._on_end = None
            self._commons.watched.discard(self)
            on_end(self)
