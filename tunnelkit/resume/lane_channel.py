"""The tunnel's side of one lane: an SSH channel to the unix socket of the far end, which is a process on the gateway.

A lane carries the frames of all resumable connections. Before that, each end proves that it knows the tunnel's token.
"""

import hmac
import logging
import os
from collections.abc import Callable

import anyio

from tunnelkit.relay.opener import LinkDied, Opener
from tunnelkit.relay.pipe import Pipe
from tunnelkit.resume.protocol.frames import HELLO, NONCE_SIZE, PROOF_SIZE, ProtocolError, proof
from tunnelkit.resume.protocol.lane import Lane
from tunnelkit.resume.protocol.streams import Streams
from tunnelkit.runtime.tasks import Notifier
from tunnelkit.ssh.link import Link

log = logging.getLogger(__name__)


class LaneRefused(Exception):
    """Nothing at the far end's path proved the token. The far end may be gone, busy, or on another machine."""


class LaneChannel:
    """Owns one lane's channel. After the greeting, `on_heard` is called with the size of all that arrives."""

    def __init__(self, link: Link, number: int, streams: Streams, on_heard: Callable[[int], None]) -> None:
        self.link = link
        self.is_attached = False
        self._streams = streams
        self._on_heard = on_heard
        self._greeting = b""
        self._changes = Notifier()
        self._is_closed = False
        self._pipe = Pipe(link)
        self._pipe.on_change = self._note_greeting
        self.lane = Lane(number, self._pipe.send, self._close, self._pipe.room)

    @property
    def is_open(self) -> bool:
        """Whether sshd has connected the channel to the far end's socket. The token may not be proved yet."""
        return self._pipe.has_opened and not self._has_ended

    async def prove(self, opener: Opener, path: str, token: bytes, timeout: float) -> None:
        """Open the channel to the socket at `path`, exchange proofs of the token, and start carrying frames.

        The other side proves itself first, so an impostor at that path learns nothing. Raises LaneRefused, LinkDied or
        TimeoutError.
        """
        pipe = self._pipe
        if not await pipe.open(opener, path):
            raise LaneRefused
        hello = HELLO.pack(os.urandom(NONCE_SIZE), self.lane.number)
        pipe.send(hello)
        with anyio.fail_after(timeout):
            await self._changes.until(lambda: len(self._greeting) >= NONCE_SIZE + PROOF_SIZE or self._has_ended)
        if self.link.is_dead:
            raise LinkDied(str(self.link.error))
        nonce = self._greeting[:NONCE_SIZE]
        if self._has_ended or not hmac.compare_digest(self._greeting[NONCE_SIZE:], proof(token, b"far", hello, nonce)):
            raise LaneRefused
        pipe.send(proof(token, b"near", hello, nonce))
        pipe.on_change = self._receive
        self.is_attached = True
        self._streams.attach(self.lane)

    async def wait_for_end(self) -> None:
        """Return once the channel has been closed by either side, or by the loss of its link."""
        await self._changes.until(lambda: self._has_ended)

    def detach(self) -> None:
        """Close the channel. Frames that were sent on it and have no receipt are sent again over other lanes."""
        self.is_attached = False
        self._close()
        self._streams.detach(self.lane)

    @property
    def _has_ended(self) -> bool:
        return self._is_closed or self._pipe.eof or self._pipe.closed

    def _note_greeting(self) -> None:
        self._greeting = b"".join((self._greeting, *self._pipe.backlog))[: NONCE_SIZE + PROOF_SIZE + 1]
        self._pipe.backlog.clear()
        self._changes.notify()

    def _receive(self) -> None:
        """Take what has arrived, and send what there is now room for."""
        chunks, self._pipe.backlog = self._pipe.backlog, []
        if chunks:
            self._on_heard(sum(map(len, chunks)))
            try:
                self._streams.receive(self.lane, chunks)
            except ProtocolError as error:
                log.warning("The far end on %s has broken the protocol: %s.", self.link.hop, error)
                self.detach()
        if self._has_ended:
            self._changes.notify()
        self._streams.settle()

    def _close(self) -> None:
        if not self._is_closed:
            self._is_closed = True
            self._pipe.discard()
            self._changes.notify()
