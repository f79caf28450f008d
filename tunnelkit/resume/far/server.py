"""The far end's socket, and the lanes that come to it."""

import asyncio
import contextlib
import hmac
import os
import signal
import socket
from typing import cast

from tunnelkit.resume.far.targets import Limits, Targets
from tunnelkit.resume.protocol.delivery import Lane
from tunnelkit.resume.protocol.frames import HELLO, NONCE_SIZE, PROOF_SIZE, ProtocolError, proof
from tunnelkit.resume.protocol.streams import Streams

MAX_UNPROVED = 64
"""Connections that have not proved the token. The oldest makes way for a new one."""


class FarEnd:
    """Owns the streams, and the time at which the near end was last heard.

    `leash` leads to the session. If that hangs up before a lane has been proved, the near end has given up.
    """

    def __init__(self, token: bytes, limits: Limits, leash: socket.socket) -> None:
        self.token = token
        self.unproved: dict[asyncio.BaseTransport, None] = {}
        self._loop = asyncio.get_running_loop()
        self._limits = limits
        self._leash = leash
        self._heard_at = self._loop.time()
        self._ended = asyncio.Event()
        self._targets = Targets(limits)
        self.streams = Streams(self._flush_soon, lambda stream: self._targets.accept(self.streams, stream))

    async def serve(self, listener: socket.socket) -> None:
        """Until dismissed, signalled, or not heard from for too long. What is then still open is reset."""
        self._loop.add_reader(self._leash, self._ended.set)
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            self._loop.add_signal_handler(number, self._ended.set)
        await self._loop.create_unix_server(lambda: _Channel(self), sock=listener)
        while not self._ended.is_set() and (left := self._heard_at + self._limits.patience - self._loop.time()) > 0:
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._ended.wait(), left)

    def attach(self, lane: Lane) -> None:
        if self._leash.fileno() >= 0:
            self._loop.remove_reader(self._leash)
            self._leash.close()
        self.streams.attach(lane)

    def receive(self, lane: Lane, data: bytes) -> None:
        self._heard_at = self._loop.time()
        try:
            self.streams.receive(lane, data)
        except ProtocolError:
            self.streams.delivery.detach(lane)
        self._targets.round_trip = self.streams.delivery.round_trip
        self.streams.settle()
        if self.streams.was_dismissed:
            self._ended.set()

    def _flush_soon(self) -> None:
        self._loop.call_soon(self.streams.delivery.flush)


class _Channel(asyncio.Protocol):
    """One connection from sshd. Nothing of it reaches a stream until the near end has proved the token."""

    _transport: asyncio.Transport

    def __init__(self, far_end: FarEnd) -> None:
        self._far_end = far_end
        self._nonce = os.urandom(NONCE_SIZE)
        self._greeting = b""
        self._lane: Lane | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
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

    def connection_lost(self, exc: "Exception | None") -> None:
        self._far_end.unproved.pop(self._transport, None)
        if self._lane is not None:
            self._far_end.streams.detach(self._lane)

    def _greet(self, data: bytes) -> bytes:
        """Returns what follows the greeting."""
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
            self._lane = Lane(HELLO.unpack(hello)[1], self._transport.write, self._transport.abort)
            self._far_end.attach(self._lane)
        else:
            self._transport.abort()
        return self._greeting[end:]
