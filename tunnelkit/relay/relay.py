"""One local socket joined to its upstream. This is the hot path, so it uses callbacks and no task.

The socket's peer is called the client, although for a reverse forward it is the local target. Each direction ends
by itself, with an EOF. The client's socket is closed gracefully only when the target's EOF has come and all data
before it has been handed over. Every other ending is a reset.
"""

import asyncio
import errno
import socket
import time
from collections.abc import Callable
from typing import cast

from tunnelkit.relay.counters import Counters
from tunnelkit.relay.upstream import READ_SIZE, Upstream
from tunnelkit.runtime import sockets
from tunnelkit.runtime.fork import keep_from_forks
from tunnelkit.runtime.limits import keep_heap

_BULK = 1024
"""A read of this many bytes may be part of an upload. Smaller ones are chatter, which a client may keep up for ever."""
_NEVER = float("-inf")
_BLIND_WAIT = 1.0
"""Where the kernel does not say what it holds for a client, that gets so many seconds before a reset can destroy it."""
_QUIET = 0.1
"""An upload is taken to be over once no more of it has come for this many seconds."""
_POLL_INTERVAL = 0.5


class RelayCommons:
    """What all of a tunnel's relays share: one read buffer, and one timer for the clients that are not being read."""

    def __init__(self) -> None:
        keep_heap()
        self.read_buffer = memoryview(bytearray(READ_SIZE))
        self.watched: set[Relay] = set()
        self._timer: asyncio.TimerHandle | None = None

    def watch(self, relay: "Relay") -> None:
        """Poll a relay until it is taken out of `watched`. The timer runs only while some relay is watched."""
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
    """The owner of a client's socket and, from `join` on, of its upstream.

    `on_end` is called once, when the relay holds neither. The socket is not read until `join`, so a client that sends
    early fills only the kernel's buffers. With `is_reverse`, uploads come from the upstream, and so a close waits for
    that direction too.
    """

    __slots__ = (
        "_busy_at",
        "_commons",
        "_has_lost_data",
        "_is_client_gone",
        "_is_reverse",
        "_is_wound_down",
        "_on_end",
        "_paused",
        "_stalled",
        "_transport",
        "_unflushed",
        "_upstream",
        "_wrote_at",
        "client_eof",
        "counters",
        "eof_passed",
        "is_joined",
        "opened_at",
        "sock",
    )
    _upstream: Upstream
    _transport: asyncio.Transport

    def __init__(
        self,
        sock: socket.socket,
        commons: RelayCommons,
        counters: Counters,
        on_end: Callable[["Relay"], None],
        is_reverse: bool = False,
    ) -> None:
        self.sock = sock
        self.opened_at = time.monotonic()
        self._wrote_at = _NEVER
        self.is_joined = False
        self.client_eof = False
        self.eof_passed = False
        """Whether the client has been given the target's EOF."""
        self._commons = commons
        self.counters = counters
        self._on_end: Callable[[Relay], None] | None = on_end
        self._is_reverse = is_reverse
        self._paused = False
        """Whether reading from the client is paused, because the upstream has no room."""
        self._stalled = False
        """Whether the client is not taking what we write."""
        self._unflushed = 0
        """The size of a write that stalled. `_sync` reports it as delivered one turn after the stall ends."""
        self._busy_at = 0.0
        """When an upload last moved, or 0 if the client has only chattered since."""
        self._is_client_gone = False
        """Whether the client has closed its socket while the end of its upload is still in ours."""
        self._is_wound_down = False
        self._has_lost_data = False
        sockets.reset_on_close(sock)
        keep_from_forks(sock)

    @property
    def buffered(self) -> int:
        """How many bytes from the target the client has not taken yet."""
        return self._upstream.buffered if self.is_joined else 0

    @property
    def is_ending(self) -> bool:
        return self._on_end is None or (self.is_joined and self._transport.is_closing())

    @property
    def is_delivered(self) -> bool:
        """Whether nothing that the client sent is lost or still on its way. This stays valid after the relay ends."""
        if self._has_lost_data:
            return False
        if not self.is_joined:
            return self.is_ending or not sockets.peek(self.sock)
        return self._upstream.is_delivered and (self.is_ending or not self._is_behind())

    async def join(self, upstream: Upstream) -> None:
        """Start relaying. From here on the relay owns the upstream. If this raises, the caller must `abandon`."""
        self._upstream = upstream
        try:
            await asyncio.get_running_loop().connect_accepted_socket(lambda: self, self.sock)
        except BaseException:
            upstream.discard()
            raise

    def abandon(self) -> None:
        """Reset the client. Before the relay `is_joined`, only the task that was to `join` it may call this."""
        self._has_lost_data = not self.is_delivered
        if self.is_joined:
            self._transport.abort()
            self._upstream.discard(flush=self._is_wound_down)
        else:
            self.sock.close()
        self._end()  # uvloop does not call connection_lost for a join that was cancelled.

    def poll(self) -> None:
        """Notice the endings that no callback reports while the client is not being read."""
        if not self.is_joined or self._transport.is_closing() or not self._check_client():
            return
        upstream = self._upstream
        # This waits for the reply to be through, because closing on a client that is still sending would destroy it.
        if upstream.closed and not (self._unflushed or upstream.backlog or self._is_in_kernel()):
            if upstream.was_reset:
                self._transport.abort()
            elif self.eof_passed:
                self._close()
            else:
                self.counters.failed("closed")
                self._transport.abort()

    def wind_down(self) -> None:
        """Close the upstream if it has sent all that the client wrote. A closing tunnel calls this again and again.

        The client is reset as soon as it has its reply, because anything that it wrote later would be lost unnoticed.
        """
        if not self.is_joined or self._transport.is_closing():
            return
        if not self._is_behind() and not self._upstream.unsent:
            self._is_wound_down = True
            self._upstream.close()
            if not (self._unflushed or self._upstream.backlog or self._is_in_kernel()):
                if not self.eof_passed and not self.client_eof:
                    self.counters.failed("closed")
                self._transport.abort()
            elif self.eof_passed and self._upstream.closed:
                self._close()  # The kernel holds the rest of a whole reply, which a reset would destroy.
        self.poll()

    # The event loop calls these.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self.is_joined = True
        self._transport.set_write_buffer_limits(0)  # Data that has to wait does so in the upstream's backlog.
        self._upstream.on_change = self._sync
        self._sync()

    def get_buffer(self, sizehint: int) -> memoryview:
        # Relays can share the buffer, because it is copied before another socket is read.
        return self._commons.read_buffer[: self._upstream.quantum]

    def buffer_updated(self, nbytes: int) -> None:
        upstream = self._upstream
        if not upstream.accepts_data:  # The target has gone. Reading on lets the client get to its reply.
            self._has_lost_data |= nbytes >= _BULK and not self._is_reverse
            return
        self._busy_at = time.monotonic() if nbytes >= _BULK else 0.0
        upstream.write(self._commons.read_buffer[:nbytes])
        if not upstream.has_room():
            self._paused = True
            self._transport.pause_reading()
            self._commons.watch(self)

    def eof_received(self) -> bool:
        self.client_eof = True
        self._upstream.write_eof()
        self._commons.watch(self)
        self._sync()
        return True

    def pause_writing(self) -> None:
        self._stalled = True

    def resume_writing(self) -> None:
        self._stalled = False
        # `_sync` is put off because asyncio is in the midst of its own write, and would close the socket twice.
        asyncio.get_running_loop().call_soon(self._sync)

    def connection_lost(self, exc: Exception | None) -> None:
        self._has_lost_data |= (self._upstream.cut and bool(self.buffered)) if self._is_reverse else self._paused
        if self._is_wound_down and sockets.has_hung_up(self.sock):  # The client finished just before its reset.
            self._has_lost_data |= bool(sockets.peek(self.sock))
        self._upstream.discard(flush=self.client_eof or self._is_wound_down)
        self._end()

    def _sync(self) -> None:
        """Bring the client's side in line with the upstream's state."""
        upstream = self._upstream
        transport = self._transport
        if transport.is_closing():
            return
        if upstream.cut and not (upstream.eof and self.client_eof):
            self.counters.failed("link_lost")
            transport.abort()
            return
        while not self._stalled and (self._unflushed or upstream.backlog):
            if self._unflushed:
                if self._is_reverse and self._unflushed >= _BULK:
                    self._busy_at = time.monotonic() + 2 * upstream.round_trip  # More comes only after our refill.
                if not sockets.TELLS_UNSENT:
                    self._wrote_at = time.monotonic()
                upstream.delivered(self._unflushed)
                self._unflushed = 0
            else:
                data = upstream.take_batch()
                self._unflushed = len(data)
                if self._may_write():
                    transport.write(data)
                if transport.is_closing():
                    return
        if self._paused and upstream.has_room():
            self._paused = False
            self._busy_at = time.monotonic()
            self._commons.watched.discard(self)
            transport.resume_reading()
        if not self._stalled and (upstream.eof or upstream.closed):
            self._pass_on_the_end()

    def _may_write(self) -> bool:
        """Tell whether the client is there. A write to one that has gone closes the socket, with its upload unread."""
        may_have_unread = (self._paused or self._busy_at) and not self.client_eof
        return (not may_have_unread or self._check_client()) and not self._is_client_gone

    def _check_client(self) -> bool:
        """Abort, and return False, if the client has reset its connection and has left nothing to pass on."""
        error = sockets.take_error(self.sock)
        self._is_client_gone |= error == errno.EPIPE  # Its EOF came first, so our socket holds its whole upload.
        if self.client_eof if self._is_client_gone else error:
            self._transport.abort()
        return not self._transport.is_closing()

    def _is_in_kernel(self) -> bool:
        """Tell whether the kernel holds data for the client, or may do so on a system that does not say."""
        return time.monotonic() - self._wrote_at < _BLIND_WAIT or bool(sockets.unsent(self.sock))

    def _is_behind(self) -> bool:
        """Tell whether an upload is still coming in, or has not all been read."""
        if self._is_wound_down:
            return False
        is_busy = time.monotonic() - self._busy_at < _QUIET
        if self._is_reverse and not self.eof_passed and (is_busy or self.buffered or self._is_in_kernel()):
            return True
        return not self.client_eof and (is_busy or self._paused or sockets.peek(self.sock) is not None)

    def _pass_on_the_end(self) -> None:
        if self._upstream.eof and not self.eof_passed:
            self.eof_passed = True
            try:
                if self._may_write():
                    self._transport.write_eof()
            except OSError:
                self._transport.abort()
        if self._transport.is_closing():
            return
        if self.eof_passed and self.client_eof:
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
