"""One SSH channel, as the upstream of a relay, a stream or a remote command.

asyncssh's reading is never paused, because it would then hide an EOF, drop what it holds when the link dies, and go on
refilling the window. Instead, data that the owner has not taken waits in `backlog`, which the window bounds. No
exception may escape from a callback here, as asyncssh would close the whole link for it.
"""

import asyncio
import math
import time

import asyncssh

from tunnelkit.errors import GatewayError
from tunnelkit.relay.budget import Budget
from tunnelkit.relay.counters import Counters
from tunnelkit.relay.share import Share
from tunnelkit.relay.upstream import UNREPORTED, Stderr, Upstream
from tunnelkit.relay.window import Window
from tunnelkit.runtime.gauge import LEAST_QUANTUM
from tunnelkit.ssh import asyncssh_compat
from tunnelkit.ssh.link import Link

_SMALL = 4096
"""Chunks below this size are joined in the backlog, because a trickle of tiny ones would cost many times its size."""


class Channel(Upstream, asyncssh.SSHClientSession[bytes]):
    """The owner of one of asyncssh's channels, with its receive window and backlog.

    The channel is in `registry` while it is open. `was_reset` is never true, because SSH cannot carry a reset.
    """

    ssh: asyncssh.SSHClientChannel[bytes]
    """asyncssh's channel, which exists once `has_opened` is true."""
    closes_when_drained = True
    """Whether sshd answers our close as soon as it has passed our data on. For a command it waits for the exit."""

    def __init__(self, link: Link, budget: Budget, counters: Counters, registry: set[Upstream]) -> None:
        super().__init__(counters)
        self.link = link
        self.window = Window(budget, link, Share(link.wire.incoming))
        self.first_window = self.window.size
        """The window that the gateway is told of when the channel opens."""
        self.has_opened = False
        self._registry = registry
        self._closing = False
        self._closed_at = math.inf
        """When we closed the channel."""
        self._written_at = 0.0
        """When data that is still owed to the target was last written, or 0 if there is none."""
        self._replied_at = 0.0
        self._empty_window = 0
        """The gateway's window while it holds none of our data."""
        self._full = False
        self._is_small = True
        """Whether the latest write was too short to be part of a transfer."""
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
        return self.ssh.get_write_buffer_size()

    @property
    def round_trip(self) -> float:
        return self.link.round_trip

    @property
    def quantum(self) -> int:
        return self.link.wire.throttle.gauge.quantum

    @property
    def is_delivered(self) -> bool:
        """SSH has no receipts, so this goes by sshd's close, its window and its answers.

        sshd closes a channel once it has written everything to the target's socket. Short of that, data counts as
        delivered if the window shows none of it waiting, and the target or a ping has been answered since.
        """
        if not self._written_at or (self.closed and not self.cut):
            return True
        if self.closes_when_drained and self.link.answered_at > self._closed_at:
            return False  # sshd has seen our close and not answered it, so it still holds data.
        is_answered = max(self._replied_at - self.round_trip, self.link.answered_at) >= self._written_at
        return is_answered and self._empty_window - asyncssh_compat.send_window(self.ssh) <= UNREPORTED

    def take_exactly(self, size: int) -> bytes:
        """Remove `size` bytes from the backlog, which must hold that many, and report them `delivered`."""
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
        throttle = self.link.wire.throttle
        if not throttle.has_room(self._is_small) and not self.closed:
            throttle.waiting[self._tell_owner] = None
            return False
        return not self._full

    def write(self, data: bytes | memoryview) -> None:
        self.counters.bytes_sent += len(data)
        self.link.writes += 1
        self.window.writes += 1
        self._empty_window = self._empty_window or asyncssh_compat.send_window(self.ssh)
        self._written_at = time.monotonic()
        self._is_small = len(data) < LEAST_QUANTUM
        self.ssh.write(data)

    def write_eof(self) -> None:
        self.ssh.write_eof()

    def close(self) -> None:
        if self.has_opened and not self._closing:
            self._closed_at = time.monotonic()
            self.ssh.close()
        self._closing = True

    def _let_go(self, flush: bool) -> None:
        """Release the backlog and close. A channel that is still opening is closed as soon as it opens."""
        self.backlog = []
        self.window.release()
        if self.has_opened and flush:  # The link counts the channel until it has closed, and so is not closed under it.
            return self.close()
        self._closing = True
        if not self.closed:
            self._written_at = 0.0
        self._leave_link()
        if self.has_opened:
            self.ssh.abort()

    def _grant(self, size: int) -> None:
        asyncssh_compat.grant(self.ssh, size)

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
        """Let `window` decide about refills, in place of asyncssh."""
        asyncssh_compat.take_over_window(chan)
        self.window.grant = self._grant
        self.window.open_with(self.first_window)

    def data_received(self, data: bytes, datatype: object) -> None:
        self.counters.bytes_received += len(data)
        self.window.received(len(data))
        self._replied_at = time.monotonic()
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
        if not self.is_delivered:
            self.counters.lost_upload()
        self._registry.discard(self)
        self._leave_link()
        self.link.wire.throttle.waiting.pop(self._tell_owner, None)
        if not self.window.buffered:
            self.window.release()
        self._tell_owner()

    def _leave_link(self) -> None:
        if self._is_counted:
            self._is_counted = False
            self.link.channels -= 1
