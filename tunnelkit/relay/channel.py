"""One SSH channel, as the upstream of a relay, a stream or a remote command.

asyncssh is never paused: it would then hide an EOF, drop what it holds when the link dies, and go on
refilling the window. What the reader has not taken yet waits in `backlog`, which the window bounds.
An exception that escaped from a callback here would close the whole link.
"""

import asyncio
import time
from functools import partial

import asyncssh

from tunnelkit.errors import GatewayError
from tunnelkit.relay.budget import Budget
from tunnelkit.relay.counters import Counters
from tunnelkit.relay.upstream import Stderr, Upstream
from tunnelkit.relay.window import Window
from tunnelkit.ssh import asyncssh_compat
from tunnelkit.ssh.link import Link

_SMALL = 4096
"""Smaller chunks are joined, because each has an overhead and a trickle would cost many times its size."""


class Channel(Upstream, asyncssh.SSHClientSession[bytes]):
    """Owns asyncssh's channel, its window and its backlog. It is in `registry` while it is open.

    It is never `was_reset`, as SSH cannot carry a reset.
    """

    ssh: asyncssh.SSHClientChannel[bytes]
    """Set once it `has_opened`."""

    def __init__(self, link: Link, budget: Budget, counters: Counters, registry: set[Upstream]) -> None:
        super().__init__(counters)
        self.link = link
        self.window = Window(budget, link)
        self.first_window = self.window.size
        """What the gateway is told as the channel opens."""
        self.has_opened = False
        self._registry = registry
        self._closing = False
        self._full = False
        self._is_counted = True
        link.channels += 1
        link.last_opened_at = time.monotonic()

    @property
    def buffered(self) -> int:
        return self.window.buffered

    @property
    def accepts_data(self) -> bool:
        return not self.ssh.is_closing()

    @property
    def error(self) -> GatewayError:
        return self.link.error

    @property
    def unsent(self) -> int:
        """How many written bytes wait for the gateway's window."""
        return self.ssh.get_write_buffer_size()

    def take_exactly(self, size: int) -> bytes:
        """The backlog must hold so many bytes. They count as delivered."""
        data = b""
        while len(data) < size:
            data += self.backlog.pop(0)
        if data[size:]:
            self.backlog.insert(0, data[size:])
        self.delivered(size)
        return data[:size]

    def delivered(self, size: int) -> None:
        self.window.drained(size)
        if self.closed and not self.window.buffered:
            self.window.release()

    def has_room(self) -> bool:
        if self.link.wire.congested and not self.closed:
            self.link.wire.waiting[self._tell_owner] = None
            return False
        return not self._full

    def write(self, data: bytes | memoryview) -> None:
        self.counters.bytes_sent += len(data)
        self.link.writes += 1
        self.window.writes += 1
        self.ssh.write(data)

    def write_eof(self) -> None:
        self.ssh.write_eof()

    def close(self) -> None:
        self._closing = True
        if self.has_opened:
            self.ssh.close()

    def _let_go(self, flush: bool) -> None:
        """A channel that is still opening is closed as soon as it opens."""
        self._closing = True
        self.backlog = []
        self.window.release()
        if self.has_opened and flush:  # It counts until it has closed, so that its link is not closed under it.
            return self.ssh.close()
        self._leave_link()
        if self.has_opened:
            self.ssh.abort()

    # asyncssh calls the rest.

    def connection_made(self, chan: asyncssh.SSHClientChannel[bytes]) -> None:
        self.ssh = chan
        self.has_opened = True
        if self._closing:
            chan.abort()
        elif not self.link.is_dead:
            self._registry.add(self)
            self.take_over_window(chan)

    def take_over_window(self, chan: asyncssh.SSHClientChannel[bytes]) -> None:
        asyncssh_compat.take_over_window(chan)
        self.window.grant = partial(asyncssh_compat.grant, chan)
        if self.window.size > self.first_window:
            self.window.grant(self.window.size - self.first_window)

    def data_received(self, data: bytes, datatype: object) -> None:
        self.counters.bytes_received += len(data)
        self.window.received(len(data))
        backlog = self.backlog
        kind = bytes if datatype is None else Stderr
        if backlog and len(backlog[-1]) < _SMALL and type(backlog[-1]) is kind:
            data = backlog.pop() + data
        backlog.append(data if datatype is None else Stderr(data))
        self.link.wire.after_read(self._tell_owner)  # All the packets of one read make one write to the client.

    def eof_received(self) -> bool:
        self.eof = not self._closing  # Once we close, asyncssh drops data but still tells of the EOF behind it.
        self._tell_owner()
        return True

    def pause_writing(self) -> None:
        self._full = True

    def resume_writing(self) -> None:
        self._full = False
        self._tell_owner()

    def connection_lost(self, exc: Exception | None) -> None:
        if self.eof or self._closing or self.link.is_dead:
            self._ended()
        else:  # A server that is going down may close its channels first, and disconnect in the same breath.
            asyncio.get_running_loop().call_soon(self._ended)

    def _ended(self) -> None:
        self.closed = True
        self.cut = self.link.is_dead
        self.eof = self.eof or not (self.cut or self._closing)
        self._full = False
        self._registry.discard(self)
        self._leave_link()
        self.link.wire.waiting.pop(self._tell_owner, None)
        if not self.window.buffered:
            self.window.release()
        self._tell_owner()

    def _leave_link(self) -> None:
        if self._is_counted:
            self._is_counted = False
            self.link.channels -= 1
