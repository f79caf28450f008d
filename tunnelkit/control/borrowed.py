"""The caller's side of a stream that a tunnel in another process carries. loans.py is the tunnel's side.

The bytes go through a socket pair. A unix socket cannot signal a reset, so its end of file does not say whether the
stream was complete or cut off. When the socket ends, the caller therefore asks the tunnel for a `StreamEnd`.
"""

import asyncio
import contextlib
import socket
import struct
from collections.abc import Callable
from typing import TypedDict

from tunnelkit.control.peer import Peer
from tunnelkit.errors import GatewayError, TunnelError
from tunnelkit.relay.counters import Counters
from tunnelkit.relay.remote import STDERR, Session
from tunnelkit.relay.upstream import READ_SIZE, Stderr, Upstream
from tunnelkit.runtime.fork import keep_from_forks
from tunnelkit.runtime.tasks import Notifier, TaskScope

OUTPUT_HEADER = struct.Struct("!BI")
"""The header before each chunk of a remote command's output: its descriptor (stdout or stderr), and its length."""

_CHUNK = 64 * 1024
"""The size of one read. It equals the default size of `Stream.receive`, so that method need not split a chunk."""
_MAX_BACKLOG = 8
"""The socket is not read while this many chunks wait, so a reader that stalls holds back the target."""


class StreamEnd(TypedDict):
    """What the tunnel knows of a stream whose socket has ended."""

    is_whole: bool
    """The target has sent its EOF, and all that came before it is in the socket."""
    was_reset: bool
    cut_by: str | None
    """Why the tunnel lost its connection to the target, or None if it did not."""


class BorrowedUpstream(Upstream):
    """An `Upstream` over one end of a socket pair, whose other end a tunnel in another process relays to the target.

    `peer` is the control connection to that tunnel, which knows the stream by its `number`. This object owns the
    socket, and closes it in `hang_up`. After `close`, that happens once the tunnel has read all that was written.
    """

    def __init__(self, sock: socket.socket, peer: Peer, number: int, tasks: TaskScope, changes: Notifier) -> None:
        super().__init__(Counters())  # These counters stay at zero, because the tunnel's process does the counting.
        self.on_error_read: Callable[[], None] = lambda: None
        """Is called when the owner asks why the stream was cut, which it does to raise that."""
        self._sock = sock
        self._peer = peer
        self._number = number
        self._tasks = tasks
        self._changes = changes
        self._loop = asyncio.get_running_loop()
        self._error = GatewayError("The running tunnel was closed.")
        self._unsent = bytearray()
        self._wants_eof = False
        self._is_reading = False
        self._has_read_all = False
        self._is_broken = False
        self._is_released = False
        keep_from_forks(sock)
        sock.setblocking(False)
        self._watch()

    @property
    def buffered(self) -> int:
        return sum(map(len, self.backlog))

    @property
    def unsent(self) -> int:
        return len(self._unsent)

    @property
    def accepts_data(self) -> bool:
        return not self.closed

    @property
    def error(self) -> GatewayError:
        self.on_error_read()
        return self._error

    def delivered(self, size: int) -> None:
        self._watch()

    def has_room(self) -> bool:
        return not (self._unsent or self._is_broken)

    def write(self, data: bytes | memoryview) -> None:
        self._unsent += data
        self._write()

    def write_eof(self) -> None:
        self._wants_eof = True
        self._write()

    def close(self) -> None:
        if not self._is_released:
            self.closed = self._is_released = True
            self._watch()
            self._write()
            self._tasks.spawn(self._release)

    def hang_up(self) -> None:
        """Close the socket, and drop what is unsent."""
        self._has_read_all = self._is_broken = True
        self._watch()
        self._write()
        self._sock.close()

    def _let_go(self, flush: bool) -> None:
        self.backlog = []
        if flush:
            return self.close()
        self.closed = True
        self._peer.notify("abort_stream", self._number)
        self.hang_up()

    def _watch(self) -> None:
        """Start or stop reading the socket, depending on whether the backlog has room.

        After `close`, the socket is still read and the data discarded. Otherwise a target that answers as it reads,
        such as an echo server, would block and never take the rest of the upload.
        """
        is_wanted = not self._has_read_all and (self._is_released or len(self.backlog) < _MAX_BACKLOG)
        if is_wanted and not self._is_reading:
            self._loop.add_reader(self._sock.fileno(), self._read)
        elif self._is_reading and not is_wanted:
            self._loop.remove_reader(self._sock.fileno())
        self._is_reading = is_wanted

    def _read(self, limit: int = _MAX_BACKLOG) -> None:
        for _ in range(limit):
            try:
                data = self._sock.recv(_CHUNK)
            except BlockingIOError:
                break
            except OSError:
                data = b""
            if not data:
                self._has_read_all = True
                self._tasks.spawn(self._learn_ending)
                break
            if not self._is_released:
                self._arrived(data)
        self._watch()
        self.on_change()

    def _arrived(self, data: bytes) -> None:
        self.backlog.append(data)

    def _write(self) -> None:
        if self._sock.fileno() < 0:
            return
        try:
            while self._unsent and not self._is_broken:
                del self._unsent[: self._sock.send(self._unsent)]
        except BlockingIOError:
            return self._loop.add_writer(self._sock.fileno(), self._write)
        except OSError:
            # The tunnel has closed its end. Read what it wrote before that, so the owner gets the data before the
            # failure. The socket's buffer bounds how much that can be.
            self._is_broken = True
            self._read(limit=READ_SIZE)
        self._unsent.clear()
        self._loop.remove_writer(self._sock.fileno())
        if self._wants_eof:
            with contextlib.suppress(OSError):
                self._sock.shutdown(socket.SHUT_WR)
        self._changes.notify()
        self.on_change()

    async def _learn_ending(self) -> None:
        """Ask the tunnel why the socket has ended, and set `eof`, `was_reset`, `cut` and `closed` from its answer."""
        # Take the value from before the call. If a write fails during or after it, `_write` reads the end of file
        # again, which runs this method once more.
        is_broken = self._is_broken
        try:
            ending: StreamEnd = await self._peer.ask("ending", self._number)
        except TunnelError:
            ending = StreamEnd(is_whole=self.eof, was_reset=False, cut_by="The running tunnel has ended.")
        self.eof = ending["is_whole"]
        self.was_reset = ending["was_reset"]
        if ending["cut_by"] is not None:
            self._cut(ending["cut_by"])
        self.on_change()
        if self.eof and not self.cut:
            is_broken = await self._after_eof(is_broken)
        self.closed |= is_broken or not self.eof
        self.on_change()

    async def _after_eof(self, is_broken: bool) -> bool:
        """Return whether the stream is over, given the target's EOF. It stays open for sending until a write fails."""
        return is_broken

    def _cut(self, why: str) -> None:
        self._error = GatewayError(why)
        self.cut = self.closed = True

    async def _release(self) -> None:
        try:
            await self._changes.until(lambda: not self._unsent)
            if self._wants_eof:
                with contextlib.suppress(TunnelError):
                    await self._peer.ask("release_stream", self._number)
            else:
                # A stream is closed without an EOF only when its whole handle is closing. The tunnel then resets it
                # together with the handle's other streams.
                await self._peer.wait_closed()
        finally:
            self.hang_up()


class BorrowedSession(BorrowedUpstream, Session):
    """The upstream of a remote command. Its stdout and stderr share the socket, each chunk after an OUTPUT_HEADER."""

    _returncode: int | None = None
    _partial = b""

    @property
    def returncode(self) -> int | None:
        return self._returncode

    def send_signal(self, name: str) -> None:
        self._peer.notify("signal", self._number, name)

    def _arrived(self, data: bytes) -> None:
        self._partial += data
        while len(self._partial) >= OUTPUT_HEADER.size:
            descriptor, length = OUTPUT_HEADER.unpack_from(self._partial)
            end = OUTPUT_HEADER.size + length
            if len(self._partial) < end:
                return
            chunk = self._partial[OUTPUT_HEADER.size : end]
            self.backlog.append(Stderr(chunk) if descriptor == STDERR else chunk)
            self._partial = self._partial[end:]

    async def _after_eof(self, is_broken: bool) -> bool:
        """Wait for the exit status, and return True. It takes its own call, as a command may outlive its output."""
        try:
            self._returncode = await self._peer.ask("exit_status", self._number)
        except TunnelError as error:
            self._cut(str(error))
        return True
