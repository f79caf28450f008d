"""Ordered streams, one for each connection, over a `Delivery` that may repeat and reorder frames.

A stream's frames are numbered. The receiver drops those that it has had, and puts the rest in order. A sender may send
only as many bytes as it has been granted (its credit), so a receiver can always read its channels, and a stalled stream
holds up no other. The near end (the tunnel) numbers the streams. The far end (on the gateway) remembers which numbers
it has seen, so a repeated OPEN never reaches the target twice.
"""

from collections.abc import Callable

from tunnelkit.resume.protocol.delivery import Clock, Delivery
from tunnelkit.resume.protocol.frames import (
    CLOSE,
    CREDIT,
    DATA,
    EOF,
    MAX_PAYLOAD,
    OPEN,
    OPENED,
    RESET,
    Frame,
    ProtocolError,
)
from tunnelkit.resume.protocol.lane import Lane

FIRST_CREDIT = 256 * 1024
"""How many bytes a stream may send before it has been granted any credit."""
MAX_EARLY = 1 << 20
"""How far ahead of its turn a frame, or a new stream, may arrive."""
LITTLE = 2048
"""A stream that has less than this queued and in flight goes ahead of the others."""
_SMALL = 4096
"""Chunks below this size are joined in a backlog, because a trickle of tiny ones would cost many times its size."""


def _nobody() -> None:
    pass


def _weight(kind: int, payload: bytes) -> int:
    """Return how much a frame adds to `FrameStream.unconfirmed`."""
    return len(payload) if kind == DATA else kind == EOF


class FrameStream:
    """Both directions of one connection. Its one user sets `on_change`, and looks at its state when that is called."""

    def __init__(self, streams: "Streams", number: int) -> None:
        self.number = number
        self.on_change: Callable[[], None] = _nobody
        # From here to `reset`, the fields hold what the other end has said.
        self.request: bytes | None = None
        self.is_open = False
        self.backlog: list[bytes] = []
        self.arrived = 0
        """How many bytes have been added to the backlog in all."""
        self.eof = False
        self.closed = False
        self.reset: bytes | None = None
        """The payload of the other end's RESET, once one has come."""
        self.unsent = 0
        """How many written bytes wait for credit or for a lane."""
        self.unconfirmed = 0
        """How many bytes were sent and have no receipt yet. An EOF counts as one."""
        self._streams = streams
        self._queue: list[tuple[int, bytes]] = []  # It stays short, and an empty deque would take 600 bytes.
        self._next_out = 0
        self._sent = 0
        self._credit = FIRST_CREDIT
        self._next_in = 0
        self._early: dict[int, Frame] = {}
        self._accepted = 0
        self._granted = FIRST_CREDIT

    @property
    def room(self) -> int:
        """How many more bytes could be written and be sent without waiting."""
        return 0 if self._queue else self._credit - self._sent

    def write(self, data: "bytes | memoryview") -> None:
        """Queue a copy of `data`. Bytes beyond `room` wait for credit or for a lane."""
        for start in range(0, len(data), MAX_PAYLOAD):
            self._queue.append((DATA, bytes(data[start : start + MAX_PAYLOAD])))
        self.unsent += len(data)
        self._streams.schedule(self)

    def say(self, kind: int, payload: bytes = b"") -> None:
        """Send OPEN, OPENED, EOF, CLOSE or RESET, after all that was written."""
        self._queue.append((kind, payload))
        self._streams.schedule(self)

    def drop_unsent(self) -> None:
        """Drop queued data, so that a reset need not wait. A queued EOF goes too, or the cut data would look whole."""
        self._queue = [entry for entry in self._queue if entry[0] in (OPEN, OPENED)]
        self.unsent = 0

    def grant(self, size: int) -> None:
        """Let the other end send so many more bytes."""
        if size > 0:
            self._granted += size
            self._streams.delivery.send(Frame(CREDIT, self.number, self._granted))

    def next_frame(self, most: int) -> "Frame | None":
        """Remove and return the next frame, with at `most` so much data, or None if there is none or no credit."""
        if not self._queue:
            return None
        kind, payload = self._queue[0]
        allowed = min(self._credit - self._sent, most)
        if kind == DATA and not allowed:
            return None
        if kind == DATA and len(payload) > allowed:
            self._queue[0] = (DATA, payload[allowed:])
            payload = payload[:allowed]
        else:
            del self._queue[0]
        if kind == DATA:
            self._sent += len(payload)
            self.unsent -= len(payload)
        self.unconfirmed += _weight(kind, payload)
        self._next_out += 1
        return Frame(kind, self.number, self._next_out - 1, payload)

    @property
    def has_queue(self) -> bool:
        """Whether any frame is waiting for credit or for a lane."""
        return bool(self._queue)

    def take(self, frame: Frame) -> None:
        """Apply a frame in its turn, or drop it if it is a repeat. Raises ProtocolError."""
        if frame.kind == CREDIT:
            self._credit = max(self._credit, frame.number)
        elif frame.number >= self._next_in and frame.number not in self._early:
            size = len(frame.payload)
            is_data = frame.kind == DATA
            is_too_large = self._accepted + size > self._granted if is_data else size > _SMALL
            if is_too_large or frame.number - self._next_in > MAX_EARLY:
                raise ProtocolError("a stream has sent more than it may")
            self._accepted += size if is_data else 0
            self._early[frame.number] = frame
            while self._next_in in self._early:
                self._apply(self._early.pop(self._next_in))
                self._next_in += 1

    def _apply(self, frame: Frame) -> None:
        kind, _, _, payload = frame
        if kind == DATA:
            self.arrived += len(payload)
            if self.backlog and len(self.backlog[-1]) < _SMALL:
                payload = self.backlog.pop() + payload
            self.backlog.append(payload)
        elif kind == OPEN:
            self.request = payload
        elif kind == OPENED:
            self.is_open = True
        elif kind == EOF:
            self.eof = True
        elif kind == CLOSE:
            self.closed = True
        elif kind == RESET:
            self.reset = payload


class Streams:
    """One end's streams, which take turns at the lanes.

    `on_notice` gets each frame that belongs to no stream. At the far end, `on_stream` gets each new stream. Its
    `request` may come later, as frames overtake each other.
    """

    def __init__(
        self,
        clock: Clock,
        on_notice: Callable[[Frame], None],
        on_stream: "Callable[[FrameStream], None] | None" = None,
    ) -> None:
        self.delivery = Delivery(clock, self._on_receipt)
        self.open_streams: dict[int, FrameStream] = {}
        self._on_notice = on_notice
        self._on_stream = on_stream
        self._next_number = 1
        """At the far end, every stream below this has been seen, as have those in `_seen_early`."""
        self._seen_early: set[int] = set()
        self._turns: dict[FrameStream, None] = {}
        self._changed: dict[FrameStream, None] = {}

    def open(self, request: bytes) -> FrameStream:
        """Start a new stream to the target that `request` names. Only the near end does this."""
        stream = self.open_streams[self._next_number] = FrameStream(self, self._next_number)
        self._next_number += 1
        stream.say(OPEN, request)
        return stream

    def forget(self, stream: FrameStream) -> None:
        """Take no more frames for a stream. What it has queued within its credit is still sent."""
        self.open_streams.pop(stream.number, None)
        stream.on_change = _nobody

    def attach(self, lane: Lane) -> None:
        """Start using a lane, and send what was waiting for one."""
        self.delivery.attach(lane)
        self.settle()

    def detach(self, lane: Lane) -> None:
        """Close a lane, and send its frames that have no receipt over the others."""
        self.delivery.detach(lane)
        self.settle()

    def receive(self, lane: Lane, chunks: "list[bytes]") -> None:
        """Take bytes from a lane. The caller calls `settle` after one or more of these. Raises ProtocolError."""
        self.delivery.receive(lane, chunks, self._on_frame)

    def settle(self) -> None:
        """Send what there is now room for, and tell the streams' users what has changed."""
        self._send_in_turns()
        while self._changed:
            changed = self._changed
            self._changed = {}
            for stream in changed:
                stream.on_change()

    def schedule(self, stream: FrameStream) -> None:
        """Send what a stream has queued, or give it a turn if the lanes are full or other streams are waiting."""
        while stream.has_queue:
            if stream.unsent + stream.unconfirmed < LITTLE:
                lane = self.delivery.express_lane()
            else:
                lane = None if self._turns else self.delivery.free_lane()
            if lane is None:
                self._turns[stream] = None
                return
            frame = stream.next_frame(lane.quantum)
            if frame is None:  # The stream gets a turn when credit comes.
                return
            self.delivery.put(lane, frame)

    def _send_in_turns(self) -> None:
        self.delivery.send_waiting()
        while self._turns and (lane := self.delivery.free_lane()):
            stream = next(iter(self._turns))
            del self._turns[stream]
            if frame := stream.next_frame(lane.quantum):  # Otherwise the stream waits for credit.
                self.delivery.put(lane, frame)
                (self._turns if stream.has_queue else self._changed)[stream] = None

    def _on_receipt(self, frame: Frame) -> None:
        if stream := self.open_streams.get(frame.stream):
            stream.unconfirmed -= _weight(frame.kind, frame.payload)

    def _on_frame(self, frame: Frame) -> None:
        if not frame.stream:
            self._on_notice(frame)
        elif stream := self.open_streams.get(frame.stream) or self._accept(frame.stream):
            stream.take(frame)
            self._changed[stream] = None
            if stream.has_queue:
                self._turns[stream] = None

    def _accept(self, number: int) -> "FrameStream | None":
        """Make the far end's side of a new stream. Returns None for a late frame of a stream that was forgotten."""
        if self._on_stream is None or number < self._next_number or number in self._seen_early:
            return None
        if number - self._next_number > MAX_EARLY:
            raise ProtocolError("a stream's number is too far ahead")
        self._seen_early.add(number)
        while self._next_number in self._seen_early:
            self._seen_early.remove(self._next_number)
            self._next_number += 1
        stream = self.open_streams[number] = FrameStream(self, number)
        self._on_stream(stream)
        return stream
