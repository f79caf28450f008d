"""The sockets to targets, as held on the gateway by the far end. The tunnel that it serves is the near end.

A target gets an EOF only if its client sent one. Every other ending is a reset, so a cut upload never looks whole. Once
the near end is done with a connection, the far end finishes it alone, however slowly the target reads.
"""

import asyncio
import errno
import json
import os
import socket
from typing import NamedTuple

from tunnelkit.relay.budget import Budget
from tunnelkit.relay.window import Window
from tunnelkit.resume.far.connector import Connector
from tunnelkit.resume.far.folder import Folder
from tunnelkit.resume.protocol.frames import CLOSE, EOF, MAX_PAYLOAD, NO_DESCRIPTOR, NO_SLOT, OPENED, RESET, TIMED_OUT
from tunnelkit.resume.protocol.streams import FIRST_CREDIT, FrameStream, Streams
from tunnelkit.runtime import sockets
from tunnelkit.runtime.limits import descriptor_limit

_BATCH = 16
"""How many chunks go into one write to a target."""
_CLOSE_POLL = 0.02
_OWN_DESCRIPTORS = 16
"""How many descriptors are kept back for the process itself."""
_DESCRIPTORS_PER_LINK = 4
"""A link has two channels to us, and those of a frozen link stay open beside the new ones for a moment."""
_LEAST_STALL = 10.0
"""TCP shows a slow reader's progress only now and then, so a shorter stall than this may be none at all."""


class Limits(NamedTuple):
    """The tunnel's settings, as far as the far end has to keep to them."""

    patience: float
    """How many seconds the near end may go unheard."""
    target_timeout: float
    max_connections: int
    window_budget: int
    links: int


class Targets:
    """The far end's open connections, and the limits that they share.

    Each connection's `Window` reads `round_trip` and `writes` from here, as it would from a link.
    """

    def __init__(self, limits: Limits, folder: Folder) -> None:
        self.limits = limits
        self.folder = folder
        self.open: set[Target] = set()
        self.budget = Budget(limits.window_budget)
        descriptors = max(descriptor_limit() - _OWN_DESCRIPTORS - _DESCRIPTORS_PER_LINK * limits.links, 1)
        self.slots = asyncio.Semaphore(min(limits.max_connections, descriptors))
        self.shortage = NO_DESCRIPTOR if descriptors < limits.max_connections else NO_SLOT
        """Which limit a connection has met if it gets no slot."""
        self.connector = Connector()
        self.read_buffer = memoryview(bytearray(MAX_PAYLOAD))
        self.round_trip = 0.0
        self.writes = 0

    def accept(self, streams: Streams, stream: FrameStream) -> None:
        """Take on a new stream. Its target is connected to once the frame that names it has arrived."""
        target = Target(self, streams, stream)
        self.open.add(target)
        stream.on_change = target.sync

    async def finish(self) -> None:
        """Pass on the uploads that have ended, now that the near end has gone. Reset the other connections.

        This returns when no connection is left, or when no target has read anything for `patience`.
        """
        for target in list(self.open):
            target.lose_near_end()
        clock = asyncio.get_running_loop().time
        held, moved_at = None, clock()
        while self.open and clock() - moved_at < max(self.limits.patience, _LEAST_STALL):
            await asyncio.sleep(5 * _CLOSE_POLL)
            before, held = held, sum(target.held for target in self.open)
            if held != before:
                moved_at = clock()


class Target:
    """One stream joined to its target's socket. It reads only what the stream has room for, so no reply waits here."""

    def __init__(self, targets: Targets, streams: Streams, stream: FrameStream) -> None:
        self._targets = targets
        self._streams = streams
        self._stream = stream
        self._loop = asyncio.get_running_loop()
        self._window = Window(targets.budget, targets)
        self._counted = 0
        self._connecting: asyncio.Task[None] | None = None
        self._sock: socket.socket | None = None
        self._is_reading = False
        self._is_blocked = False
        self._is_polling = False
        self._target_eof = False
        self._eof_passed = False
        self._is_alone = False
        """Whether the near end has no more part in the connection, so that only the upload is left to pass on."""
        self._is_broken = False
        """Whether a read or a write has failed. What the target had sent until then is still passed on."""
        self._has_ended_first = False
        """Whether the target's EOF came before its reset, which the kernel shows as "broken pipe"."""

    @property
    def held(self) -> int:
        """How many bytes of the upload the target does not have yet."""
        return self._window.buffered + (sockets.unsent(self._sock) if self._sock else 0)

    def sync(self) -> None:
        """Act on what the near end has sent on the stream: connect, write, pass on an EOF, or reset."""
        stream = self._stream
        self._window.received(stream.arrived - self._counted)
        self._counted = stream.arrived
        if self._sock is not None and not self._is_blocked:
            self._write(self._sock)
        if stream.reset is not None:
            self._end()
        elif self._sock is not None:
            self._follow(self._sock)
        elif self._connecting is None and stream.request is not None:
            self._connecting = self._loop.create_task(self._connect(*json.loads(stream.request)))

    def lose_near_end(self) -> None:
        """Carry on without the near end. An upload that has ended is finished, and any other is reset."""
        if self._stream.eof or self._stream.closed:
            self._is_alone = True
            self.sync()
        else:
            self._end()

    async def _connect(self, host: str, port: int, path: str) -> None:
        targets = self._targets
        timeout = targets.limits.target_timeout
        try:
            await asyncio.wait_for(targets.slots.acquire(), timeout if targets.slots.locked() else None)
        except asyncio.TimeoutError:
            return self._refuse(targets.shortage)
        sock = None
        try:
            sock = await asyncio.wait_for(targets.connector.connect(host, port, path), timeout)
            self._stream.say(OPENED)
            self._window.grant = self._stream.grant
            self._window.open_with(FIRST_CREDIT)
            # If this process stalls, the near end supersedes it, and sends the data of each connection that it has no
            # OPENED for to a new far end. To keep the target from getting that data twice, the order here is: let
            # OPENED go out, check that we are not superseded, and only then write to the target.
            await asyncio.sleep(0)
            if targets.folder.is_superseded:
                self._refuse(b"a new far end has taken over")
            elif self in targets.open:  # `wait_for` can lose a cancellation that comes together with the connection.
                self._sock, self._connecting = sock, None
                self.sync()
        except (asyncio.TimeoutError, OSError, ValueError, RuntimeError) as error:
            self._refuse(_cause(error))
        finally:
            if self._connecting is not None:
                targets.slots.release()
                if sock is not None:
                    sock.close()

    def _refuse(self, cause: bytes) -> None:
        self._stream.say(RESET, cause)
        self._end()

    def _follow(self, sock: socket.socket) -> None:
        """Pass on the stream's end, close the socket when that is due, and otherwise read from it as there is room."""
        stream = self._stream
        if stream.eof and not stream.backlog and not self._eof_passed and not self._is_broken:
            self._eof_passed = True
            try:
                sock.shutdown(socket.SHUT_WR)
            except OSError:
                self._is_broken = True
        if self._is_broken:
            is_stalled = not stream.room and not stream.has_queue  # The client may be stuck sending, and never read.
            if self._target_eof or stream.closed or self._is_alone or is_stalled:
                return self._refuse(b"")
        elif not self._is_alone and (stream.closed or (stream.eof and self._target_eof)):
            self._is_alone = True
            self._window.grant = None
            stream.say(CLOSE)
            self._streams.forget(stream)
        if self._is_alone and not stream.backlog:
            # A reset destroys what the kernel has not sent, and a reply that meets a closed socket causes a reset.
            if (self._eof_passed and self._target_eof) or not sockets.unsent(sock):
                sockets.reset_on_close(sock, not self._eof_passed)
                return self._end()
            if not self._is_polling:
                self._is_polling = True
                self._loop.call_later(_CLOSE_POLL, self._poll)
        self._read_if(sock, not self._target_eof and (self._is_alone or stream.room > 0))

    def _poll(self) -> None:
        """Check again whether the kernel has sent the last of the upload, since no event announces that."""
        self._is_polling = False
        if self._sock is not None:
            self._is_broken |= sockets.was_reset(self._sock)
            self.sync()

    def _read_if(self, sock: socket.socket, wanted: bool) -> None:
        if wanted and not self._is_reading:
            self._loop.add_reader(sock.fileno(), self._read, sock)
        elif self._is_reading and not wanted:
            self._loop.remove_reader(sock.fileno())
        self._is_reading = wanted

    def _read(self, sock: socket.socket) -> None:
        buffer = self._targets.read_buffer
        is_wanted = not self._is_alone  # An unwanted reply is read too, or the target might block and never read on.
        try:
            size = sock.recv_into(buffer, min(self._stream.room, MAX_PAYLOAD) if is_wanted else MAX_PAYLOAD)
        except BlockingIOError:
            return
        except OSError:
            self._is_broken = True
            size = 0
        if size and is_wanted:
            self._targets.writes += 1
            self._window.writes += 1
            self._stream.write(buffer[:size])
        elif not size:
            self._target_eof = True
            # A failed write uses up the socket's error, after which a reset reads like an EOF.
            if is_wanted and (self._has_ended_first or not self._is_broken):
                self._stream.say(EOF)
        self._follow(sock)

    def _write(self, sock: socket.socket) -> None:
        backlog = self._stream.backlog
        while backlog and not self._is_broken:
            try:
                sent = sock.sendmsg(backlog[:_BATCH])
            except BlockingIOError:
                self._is_blocked = True
                return self._loop.add_writer(sock.fileno(), self._unblock, sock)
            except OSError as error:
                self._is_broken = True
                self._has_ended_first = isinstance(error, BrokenPipeError)
                return
            self._window.drained(sent)
            while sent and sent >= len(backlog[0]):
                sent -= len(backlog.pop(0))
            if sent:
                backlog[0] = backlog[0][sent:]

    def _unblock(self, sock: socket.socket) -> None:
        self._is_blocked = False
        self._loop.remove_writer(sock.fileno())
        self.sync()

    def _end(self) -> None:
        self._targets.open.discard(self)
        self._streams.forget(self._stream)
        self._window.release()
        if self._connecting is not None:
            self._connecting.cancel()
        if self._sock is not None:
            self._read_if(self._sock, False)
            self._loop.remove_writer(self._sock.fileno())
            self._sock.close()
            self._sock = None
            self._targets.slots.release()


def _cause(error: Exception) -> bytes:
    """Return the payload of the RESET that says why a target was not reached."""
    number = getattr(error, "errno", None) or 0
    if isinstance(error, asyncio.TimeoutError):
        return TIMED_OUT
    if number in (errno.EMFILE, errno.ENFILE):
        return NO_DESCRIPTOR
    words = os.strerror(number) if number > 0 else getattr(error, "strerror", None) or repr(error)
    return words[:200].encode(errors="replace")
