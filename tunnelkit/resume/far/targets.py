"""The far end's connections to targets. Each is closed gracefully only at a clean end, and is otherwise reset."""

import asyncio
import json
import os
import socket
from typing import NamedTuple

from tunnelkit.relay.budget import Budget
from tunnelkit.relay.window import STREAM_GROWTH, Window
from tunnelkit.resume.far.reaching import Reacher
from tunnelkit.resume.protocol.frames import CLOSE, EOF, OPENED, RESET
from tunnelkit.resume.protocol.streams import FIRST_CREDIT, Stream, Streams
from tunnelkit.runtime import sockets
from tunnelkit.runtime.limits import descriptor_limit

READ_SIZE = 256 * 1024
_BATCH = 16
"""Chunks in one write to a target."""
_CLOSE_POLL = 0.02
_RESERVE = 80
"""Descriptors that targets leave free, for new lanes beside the old ones of a frozen link."""


class Limits(NamedTuple):
    """The tunnel's settings, as far as they hold here."""

    patience: float
    """How long the near end may go unheard."""
    target_timeout: float
    max_connections: int
    window_budget: int


class Targets:
    """Owns what all connections share. To their windows it is the path."""

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.budget = Budget(limits.window_budget)
        self.slots = asyncio.Semaphore(min(limits.max_connections, max(descriptor_limit() - _RESERVE, 1)))
        self.reacher = Reacher()
        self.read_buffer = memoryview(bytearray(READ_SIZE))
        self.round_trip = 0.0
        self.writes = 0

    def accept(self, streams: Streams, stream: Stream) -> None:
        stream.on_change = Target(self, streams, stream).sync


class Target:
    """Owns one stream and its socket. It reads only what the stream has room for, so no reply waits here."""

    def __init__(self, targets: Targets, streams: Streams, stream: Stream) -> None:
        self._targets = targets
        self._streams = streams
        self._stream = stream
        self._loop = asyncio.get_running_loop()
        self._window = Window(targets.budget, targets, STREAM_GROWTH)
        self._counted = 0
        self._connecting: asyncio.Task[None] | None = None
        self._sock: socket.socket | None = None
        self._is_reading = False
        self._is_blocked = False
        self._is_polling = False
        self._target_eof = False
        self._eof_passed = False
        self._is_broken = False
        """A write has failed. What the target had sent until then is still passed on."""
        self._has_ended_first = False
        """The kernel says "broken pipe", and not "reset", if the target's EOF had come before its reset."""

    def sync(self) -> None:
        """Bring the socket in line with the stream."""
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

    async def _connect(self, host: str, port: int, path: str) -> None:
        targets = self._targets
        await targets.slots.acquire()
        try:
            self._sock = await asyncio.wait_for(
                targets.reacher.connect(host, port, path), targets.limits.target_timeout
            )
        except asyncio.TimeoutError:
            return self._refuse("timeout")
        except (OSError, ValueError, RuntimeError) as error:
            number = getattr(error, "errno", None) or 0
            return self._refuse(os.strerror(number) if number > 0 else getattr(error, "strerror", None) or repr(error))
        finally:
            if self._sock is None:
                targets.slots.release()
        if self._stream.reset is None:  # A cancellation that comes with the connection can be lost.
            self._stream.say(OPENED)
            self._window.grant = self._stream.grant
            self._stream.grant(self._window.size - FIRST_CREDIT)
        self._connecting = None
        self.sync()

    def _refuse(self, why: str) -> None:
        self._connecting = None
        self._stream.say(RESET, why[:200].encode(errors="replace"))
        self._end()

    def _follow(self, sock: socket.socket) -> None:
        stream = self._stream
        if (stream.eof or stream.closed) and not stream.backlog and not self._eof_passed and not self._is_broken:
            self._eof_passed = True
            try:
                sock.shutdown(socket.SHUT_WR)
            except OSError:
                self._is_broken = True
        is_stalled = not stream.room and not stream.has_queue  # Its client may be stuck sending, and never read on.
        if self._is_broken and (self._target_eof or stream.closed or is_stalled):
            stream.say(RESET)
            self._end()
        elif self._eof_passed and (self._target_eof or (stream.closed and not sockets.unsent(sock))):
            sockets.reset_on_close(sock, False)
            stream.say(CLOSE)
            self._end()
        else:
            if self._eof_passed and stream.closed and not self._is_polling:
                self._is_polling = True  # To close now, with a reply on its way, would destroy the rest of the upload.
                self._loop.call_later(_CLOSE_POLL, self._poll)
            self._read_if(sock, not self._target_eof and (stream.closed or stream.room > 0))

    def _poll(self) -> None:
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
        is_wanted = not self._stream.closed  # If not, it is read all the same, or the target might never read on.
        try:
            size = sock.recv_into(buffer, min(self._stream.room, READ_SIZE) if is_wanted else READ_SIZE)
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
            # After a write has failed, any end reads as a clean one.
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
