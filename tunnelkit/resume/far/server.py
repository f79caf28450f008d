"""The server of the far end, which is the process on the gateway that holds resumable connections.

It accepts lanes, the connections that sshd makes to its socket for the tunnel (the near end). Once the tunnel has gone,
it passes on the uploads that it still holds, and exits.
"""

import asyncio
import contextlib
import hmac
import os
import signal
import socket
from typing import cast

from tunnelkit.resume.far import sshd
from tunnelkit.resume.far.folder import Folder
from tunnelkit.resume.far.targets import Limits, Targets
from tunnelkit.resume.protocol.frames import (
    BYE,
    END_SESSION,
    HELLO,
    MAX_PAYLOAD,
    NONCE_SIZE,
    PROOF_SIZE,
    SESSION,
    Frame,
    ProtocolError,
    proof,
)
from tunnelkit.resume.protocol.lane import Lane
from tunnelkit.resume.protocol.streams import Streams

MAX_UNPROVED = 64
"""How many connections may be open without having proved the token. The oldest makes way for a new one."""
_SEND_BUFFER = 512 * 1024
"""How much a lane's socket is asked to hold, so that it takes a large frame whole."""
_LOOK_INTERVAL = 0.5
"""Seconds between checks that the socket still exists. The near end puts up with refusals for longer."""


class FarEnd:
    """Owns the far end's socket, lanes and targets.

    `leash` is a socket to the parent process, which is in the SSH session. If it hangs up before a lane has proved the
    token, the near end has given up, and `serve` returns.
    """

    def __init__(self, token: bytes, limits: Limits, folder: Folder, leash: socket.socket) -> None:
        self.token = token
        self.unproved: dict[asyncio.BaseTransport, None] = {}
        self._loop = asyncio.get_running_loop()
        self._limits = limits
        self._folder = folder
        self._leash = leash
        self._heard_at = self._loop.time()
        self._dismissed = asyncio.Event()
        self._targets = Targets(limits, folder)
        self.streams = Streams(self._loop, self._on_notice, lambda new: self._targets.accept(self.streams, new))

    async def serve(self, listener: socket.socket) -> None:
        """Serve lanes, and then finish the uploads. A signal cuts both short, so that every target is reset."""
        task = asyncio.current_task()
        assert task is not None
        self._loop.add_reader(self._leash, task.cancel)
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            self._loop.add_signal_handler(number, task.cancel)
        with contextlib.suppress(asyncio.CancelledError):
            await self._accept_lanes(listener)
            self._folder.remove()
            self.streams.delivery.flush()
            for lane in list(self.streams.delivery.lanes.values()):
                self.streams.delivery.detach(lane)
            await self._targets.finish()

    def attach(self, lane: Lane, sock: socket.socket) -> None:
        """Start using a lane that has proved the token, and tell the near end which sshd process carries it."""
        if self._leash.fileno() >= 0:
            self._loop.remove_reader(self._leash)
            self._leash.close()
        self.streams.attach(lane)
        if session := sshd.identify_peer(sock):
            self.streams.delivery.send(Frame(SESSION, 0, lane.number, session))

    def receive(self, lane: Lane, data: bytes) -> None:
        """Apply the bytes that have arrived on a lane. A lane that breaks the protocol is closed."""
        self._heard_at = self._loop.time()
        try:
            self.streams.receive(lane, [data])
        except ProtocolError:
            self.streams.delivery.detach(lane)
        self._targets.round_trip = self.streams.delivery.horizon.round_trip
        self.streams.settle()

    async def _accept_lanes(self, listener: socket.socket) -> None:
        """Return when the near end says goodbye, goes unheard for too long, or can no longer reach the socket."""
        server = await self._loop.create_unix_server(lambda: _LaneSocket(self), sock=listener)
        while not self._dismissed.is_set() and self._loop.time() - self._heard_at < self._limits.patience:
            if not self._folder.is_intact:
                server.close()
                try:
                    server = await self._loop.create_unix_server(lambda: _LaneSocket(self), sock=self._folder.listen())
                except OSError:
                    if not self.streams.delivery.lanes:
                        break
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._dismissed.wait(), _LOOK_INTERVAL)
        server.close()

    def _on_notice(self, frame: Frame) -> None:
        if frame.kind == BYE:
            self._dismissed.set()
        elif frame.kind == END_SESSION:
            sshd.end(frame.payload)


class _LaneSocket(asyncio.Protocol):
    """One connection from sshd. Nothing of it reaches a stream until the near end has proved the token."""

    _transport: asyncio.Transport

    def __init__(self, far_end: FarEnd) -> None:
        self._far_end = far_end
        self._nonce = os.urandom(NONCE_SIZE)
        self._greeting = b""
        self._lane: Lane | None = None
        self._room = MAX_PAYLOAD

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        # Frames wait in their streams until the socket takes them, as the transport copies all that it holds.
        self._transport.set_write_buffer_limits(0)
        transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SEND_BUFFER)
        unproved = self._far_end.unproved
        unproved[transport] = None
        if len(unproved) > MAX_UNPROVED:
            oldest = next(iter(unproved))
            del unproved[oldest]
            oldest.close()

    def data_received(self, data: bytes) -> None:
        if self._lane is None:
            data = self._greet(data)
        if self._lane is not None:
            self._far_end.receive(self._lane, data)

    def pause_writing(self) -> None:
        self._room = 0

    def resume_writing(self) -> None:
        self._room = MAX_PAYLOAD
        self._far_end.streams.settle()

    def connection_lost(self, exc: "Exception | None") -> None:
        self._far_end.unproved.pop(self._transport, None)
        if self._lane is not None:
            self._far_end.streams.detach(self._lane)

    def _greet(self, data: bytes) -> bytes:
        """Take bytes of the greeting, answer it when enough have come, and return any bytes that follow it."""
        token = self._far_end.token
        had_hello = len(self._greeting) >= HELLO.size
        self._greeting += data
        hello = self._greeting[: HELLO.size]
        if len(hello) == HELLO.size and not had_hello:
            self._transport.write(self._nonce + proof(token, b"far", hello, self._nonce))
        end = HELLO.size + PROOF_SIZE
        if len(self._greeting) < end:
            return b""
        if hmac.compare_digest(self._greeting[HELLO.size : end], proof(token, b"near", hello, self._nonce)):
            self._far_end.unproved.pop(self._transport, None)
            self._lane = Lane(HELLO.unpack(hello)[1], self._transport.write, self._transport.abort, lambda: self._room)
            self._far_end.attach(self._lane, self._transport.get_extra_info("socket"))
        else:
            self._transport.abort()
        return self._greeting[end:]
