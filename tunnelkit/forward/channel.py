"""The SSH end of a relay, a stream or a remote command.

asyncssh is never paused: it would then hide an EOF, drop what it holds when the link dies, and go on
refilling the window. What the reader cannot take yet waits in `backlog`, which the window bounds.
An exception that escaped from a callback here would close the whole link.
"""

import asyncio
import logging
from collections import deque
from collections.abc import Callable
from typing import Any

import asyncssh

from tunnelkit.forward.counters import Counters
from tunnelkit.forward.window import FLOOR, Budget, Window
from tunnelkit.ssh.link import Link

log = logging.getLogger(__name__)

MAX_PACKET = 128 * 1024
_SMALL = 4096  # smaller chunks are joined, or a trickle would cost many times its size


class Stderr(bytes):
    """A chunk of a command's stderr, in a backlog that it shares with stdout."""


def _nobody() -> None:
    pass


class Channel(asyncssh.SSHClientSession[bytes]):
    def __init__(self, link: Link, budget: Budget, counters: Counters, registry: set["Channel"]) -> None:
        self.link, self.counters, self._registry = link, counters, registry
        self.window = Window(budget, link)
        self.first_window = self.window.size
        self.ssh: Any = None
        """asyncssh's channel, once it is open."""
        self.sink: Callable[[bytes], None] | None = None
        """Where data goes straight away. It may be set only while the backlog is empty."""
        self.on_change: Callable[[], None] = _nobody
        self.backlog: deque[bytes] | None = None
        self.eof = False
        """The far side has sent all that it will."""
        self.closed = False
        self.cut = False
        """It closed because the link died."""
        self._closing = self._full = self._own_window = False

    def take(self) -> bytes:
        """The oldest chunk of the backlog, which must not be empty."""
        assert self.backlog
        data = self.backlog.popleft()
        self.window.drained(len(data))
        if not self.backlog:
            self.backlog = None
            if self.closed:
                self.window.release()
            elif not self._own_window:
                asyncio.get_running_loop().call_soon(self.ssh.resume_reading)
        return data

    @property
    def accepts_data(self) -> bool:
        return not self.ssh.is_closing()

    def has_room(self) -> bool:
        """Whether to go on writing. If not, `on_change` is called when that may have changed."""
        if self.link.wire.congested and not self.closed:
            self.link.wire.waiting[self._changed] = None
            return False
        return not self._full

    def write(self, data: bytes | memoryview) -> None:
        self.counters.bytes_sent += len(data)
        self.ssh.write(data)

    def close(self) -> None:
        """Send what was written, then close. Nothing more is received; the backlog stays."""
        self._closing = True
        if self.ssh is not None:
            self.ssh.close()

    def discard(self, flush: bool = False) -> None:
        """The owner is done. A channel that is still opening is closed as soon as it opens."""
        self._closing, self.sink, self.backlog, self.on_change = True, None, None, _nobody
        self.window.release()
        if self.ssh is not None:
            self.ssh.close() if flush else self.ssh.abort()

    def connection_made(self, chan: Any) -> None:
        self.ssh = chan
        if self._closing:
            chan.abort()
        elif not self.link.is_dead:
            self._registry.add(self)
            self._own_window = self.window.attach(chan, self.first_window)

    def data_received(self, data: bytes, datatype: object) -> None:
        self.counters.bytes_received += len(data)
        if self.sink is not None:
            try:
                self.sink(data)
            except Exception:  # the transport has just failed, and its connection_lost is on the way
                self.sink = None
            self.window.drained(len(data))
            return
        backlog = self.backlog = self.backlog or deque()
        kind = bytes if datatype is None else Stderr
        if backlog and len(backlog[-1]) < _SMALL and type(backlog[-1]) is kind:
            data = backlog.pop() + data
        backlog.append(kind(data))
        if not self._own_window and len(backlog) * _SMALL > FLOOR:
            self.ssh.pause_reading()
        self._changed()

    def eof_received(self) -> bool:
        self.eof = True
        self._changed()
        return True

    def pause_writing(self) -> None:
        self._full = True

    def resume_writing(self) -> None:
        self._full = False
        self._changed()

    def connection_lost(self, exc: Exception | None) -> None:
        if self.eof or self._closing or self.link.is_dead:
            self._ended()
        else:  # a server that is going down may close its channels first, and disconnect in the same breath
            asyncio.get_running_loop().call_soon(self._ended)

    def _ended(self) -> None:
        self.closed, self.cut, self._full = True, self.link.is_dead, False
        self.eof = self.eof or not (self.cut or self._closing)
        self._registry.discard(self)
        self.link.wire.waiting.pop(self._changed, None)
        if not self.backlog:
            self.window.release()
        self._changed()

    def _changed(self) -> None:
        try:
            self.on_change()
        except Exception:
            log.exception("A relay failed, and is closed.")
            self.discard()
