"""The bytes on one lane, which is an SSH channel between the tunnel (near end) and its process on the gateway (far
end).

A lane starts with a greeting in which both ends prove that they know the tunnel's secret token:

    near → far   a nonce, and the lane's number
    far → near   a nonce, and the far end's proof
    near → far   the near end's proof

Frames follow, each a header and at most MAX_PAYLOAD bytes. A stream is the frames of one connection to a target.
"""

import hmac
import struct
from collections.abc import Iterable
from typing import NamedTuple

# These kinds belong to a stream, and a frame's `number` is its place in that stream.
OPEN = 1
"""The near end asks for a connection. The payload names the target."""
OPENED = 2
"""The far end has reached the target."""
DATA = 3
"""The payload is the next bytes of the connection."""
EOF = 4
"""The sender's client or target will send no more."""
CLOSE = 5
"""From the near end: it will neither send nor read any more. The target gets the data so far, and a reset if no EOF
came. From the far end: it has all of the stream, and finishes the connection by itself."""
RESET = 6
"""The connection is given up at once. A payload says why the target was not reached."""
# These kinds take effect as they arrive.
CREDIT = 7
"""The stream may send up to `number` bytes in all."""
LANES = 8
"""Of the lanes numbered below `number`, only those in the payload are still in use."""
BYE = 9
"""The far end is to pass on the uploads that have ended, reset the other connections, and exit."""
SESSION = 10
"""From the far end: the payload identifies the sshd process that carries lane `number`."""
END_SESSION = 11
"""From the near end: the link of the sshd process in the payload is lost, so that process is to be ended."""
# These kinds concern only the lane that carries them, and are never sent again.
RECEIPT = 12
"""So far, `number` frames of the kinds above have arrived on this lane."""
HEARTBEAT = 13
"""The near end asks for a receipt. `number` is the round trip in microseconds."""

# These payloads of a RESET stand for causes that the near end puts into words.
TIMED_OUT = b"timeout"
NO_DESCRIPTOR = b"descriptors"
NO_SLOT = b"max_connections"

NONCE_SIZE = 32
PROOF_SIZE = 32
HELLO = struct.Struct(f"!{NONCE_SIZE}sQ")
"""The near end's first message: its nonce and the lane's number."""
HEADER = struct.Struct("!BIQQ")
"""The start of a frame: its kind, the size of its payload, its stream and its number."""
MAX_PAYLOAD = 256 * 1024 - HEADER.size
"""The most bytes in one frame, which then fills a whole number of SSH packets. A decoder holds at most one frame."""


class ProtocolError(Exception):
    """The other end has broken the protocol, so the lane is of no further use."""


class Frame(NamedTuple):
    """One message between the two ends. `stream` is 0 for a frame that concerns no stream."""

    kind: int
    stream: int = 0
    number: int = 0
    payload: bytes = b""


def proof(token: bytes, end: bytes, hello: bytes, far_nonce: bytes) -> bytes:
    """Prove knowledge of the token. `end` is b"near" or b"far", so that neither proof can stand for the other."""
    return hmac.digest(token, end + hello + far_nonce, "sha256")


class Decoder:
    """A splitter of one lane's bytes into frames. It keeps the start of a frame that has not wholly arrived."""

    def __init__(self) -> None:
        self._header: tuple[int, int, int] | None = None
        """The kind, stream and number of the frame whose payload is arriving, or None while a header is."""
        self._pieces: list[bytes | memoryview] = []
        self._missing = HEADER.size

    def feed(self, chunks: "Iterable[bytes]") -> "list[Frame]":
        """Return the frames that these chunks complete. Raises ProtocolError."""
        frames: list[Frame] = []
        for chunk in chunks:
            rest = chunk if len(chunk) < self._missing else self._split(memoryview(chunk), frames)
            if rest:
                self._pieces.append(rest)
                self._missing -= len(rest)
        return frames

    def _split(self, rest: memoryview, frames: "list[Frame]") -> memoryview:
        """Add to `frames` all that a chunk completes, and return what is left of it."""
        while len(rest) >= self._missing:
            whole = b"".join((*self._pieces, rest[: self._missing]))
            rest = rest[self._missing :]
            self._pieces.clear()
            if self._header is None:
                kind, self._missing, stream, number = HEADER.unpack(whole)
                if not OPEN <= kind <= HEARTBEAT or self._missing > MAX_PAYLOAD:
                    raise ProtocolError("a frame is of an unknown kind, or too large")
                self._header = (kind, stream, number)
            else:
                frames.append(Frame(*self._header, whole))
                self._header = None
                self._missing = HEADER.size
        return rest
