"""The near end's lanes: opening a channel to the far end, proving the token, and passing its bytes on."""

import hmac
import logging
import os
from collections.abc import Callable

import anyio

from tunnelkit.relay.opener import LinkDied, Opener
from tunnelkit.relay.pipe import Pipe
from tunnelkit.resume.protocol.delivery import Lane
from tunnelkit.resume.protocol.frames import HELLO, NONCE_SIZE, PROOF_SIZE, ProtocolError, proof
from tunnelkit.resume.protocol.streams import Streams
from tunnelkit.runtime.tasks import Changes
from tunnelkit.ssh.link import Link

log = logging.getLogger(__name__)


class Refused(Exception):
    """Nothing at the far end's path has proved the token. It may be gone, or only busy."""


class LaneChannel:
    """Owns one channel from its opening to its end. `on_heard` is told whenever the far end has said something."""

    def __init__(self, link: Link, number: int, streams: Streams, on_heard: Callable[[], None]) -> None:
        self.link = link
        self.lane = Lane(number, self._send, self._close)
        self.is_attached = False
        self._streams = streams
        self._on_heard = on_heard
        self._greeting = b""
        self._changes = Changes()
        self._is_closed = False
        self._pipe = Pipe(link, self._note_greeting)
        self._pipe.on_change = self._changes.notify

    async def prove(self, opener: Opener, path: str, token: bytes, timeout: float) -> None:
        """Raises Refused, LinkDied or TimeoutError. The other side proves itself first."""
        pipe = self._pipe
        if not await pipe.open(opener, path):
            raise Refused
        hello = HELLO.pack(os.urandom(NONCE_SIZE), self.lane.number)
        pipe.send(hello)
        with anyio.fail_after(timeout):
            await self._changes.until(lambda: len(self._greeting) >= NONCE_SIZE + PROOF_SIZE or self._has_ended)
        if self.link.is_dead:
            raise LinkDied(str(self.link.error))
        nonce = self._greeting[:NONCE_SIZE]
        if self._has_ended or not hmac.compare_digest(self._greeting[NONCE_SIZE:], proof(token, b"far", hello, nonce)):
            raise Refused
        pipe.send(proof(token, b"near", hello, nonce))
        pipe.on_data = self._receive
        pipe.on_change = self._settle
        self.is_attached = True
        self._streams.attach(self.lane)

    async def wait_for_end(self) -> None:
        await self._changes.until(lambda: self._has_ended)

    def detach(self) -> None:
        self.is_attached = False
        self._close()
        self._streams.detach(self.lane)

    @property
    def _has_ended(self) -> bool:
        return self._is_closed or self._pipe.eof or self._pipe.closed

    def _note_greeting(self, data: bytes) -> None:
        self._greeting = (self._greeting + data)[: NONCE_SIZE + PROOF_SIZE + 1]

    def _receive(self, data: bytes) -> None:
        try:
            self._streams.receive(self.lane, data)
        except ProtocolError as error:
            log.warning("The far end on %s has broken the protocol: %s.", self.link.hop, error)
            self.detach()

    def _settle(self) -> None:
        if self._has_ended:
            self._changes.notify()
        else:
            self._on_heard()
        self._streams.settle()

    def _send(self, data: bytes) -> None:
        self._pipe.send(data)

    def _close(self) -> None:
        if not self._is_closed:
            self._is_closed = True
            self._pipe.discard()
            self._changes.notify()
