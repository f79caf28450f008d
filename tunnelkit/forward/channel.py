"""The SSH end of a relay, a stream or a remote command.

asyncssh is never paused: it would then hide an EOF, drop what it holds when the link dies, and go on
refilling the window. What the reader has not taken yet waits in `backlog`, which the window bounds.
An exception that escaped from a callback here would close the whole link.
"""

import asyncio
import logging
from collections.abc import Callable
from typing import Any

import asyncssh

from tunnelkit.forward.counters import Counters
from tunnelkit.forward.window import FLOOR, Budget, Window
from tunnelkit.ssh.link import Link

log = logging.getLogger(__name__)

_BATCH = 16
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
        self.on_change: Callable[[], None] = _nobody
        self.backlog: list[bytes] = []
        self.buffered = 0
        self.eof = False
        """The far side has sent all that it will."""
        self.closed = False
        self.cut = False
        """It closed because the link died."""
        self._closing = self._full = self._own_window = False

    def take(self) -> bytes:
        """The oldest chunk of the backlog, which must not be empty."""
        data = self.backlog.pop(0)
        self.delivered(len(data))
        return data

    def take_batch(self) -> bytes:
        """The oldest chunks as one. They count against the window until `delivered` is called."""
        data = b"".join(self.backlog[:_BATCH])
        del self.backlog[:_BATCH]
        return data

    def delivered(self, size: int) -> None:
        self.buffered -= size
        self.window.drained(size)
        if not self.buffered:
            if self.closed:
                self.window.release()
            elif not self._own_window:
                asyncio.get_running_loop().call_soon(self.ssh.resume_reading)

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
        self.link.writes += 1
        self.window.writes += 1
        self.ssh.write(data)

    def close(self) -> None:
        """Send what was written, then close. Nothing more is received; the backlog stays."""
        self._closing = True
        if self.ssh is not None:
            self.ssh.close()

    def discard(self, flush: bool = False) -> None:
        """The owner is done. A channel that is still opening is closed as soon as it opens."""
        self._closing, self.backlog, self.on_change = True, [], _nobody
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
        self.buffered += len(data)
        backlog, kind = self.backlog, bytes if datatype is None else Stderr
        if backlog and len(backlog[-1]) < _SMALL and type(backlog[-1]) is kind:
            data = backlog.pop() + data
        backlog.append(data if datatype is None else Stderr(data))
        if not self._own_window and self.buffered > FLOOR:
            self.ssh.pause_reading()
        self.link.wire.after_read(self._changed)  # one write to the client for all the packets of one read

    def eof_received(self) -> bool:
        self.eof = not self._closing  # once we close, asyncssh drops data but still tells of the EOF behind it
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
        if not self.buffered:
            self.window.release()
        self._changed()

    def _changed(self) -> None:
        try:
            self.on_change()
        except Exception:
            log.exception("A relay failed, and is reset.")
            on_change, self.eof, self.cut = self.on_change, False, True
            self.discard()
            asyncio.get_running_loop().call_soon(on_change)
