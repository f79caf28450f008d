"""One end's record of one lane, which is an SSH channel between the tunnel and its process on the gateway.

The lane keeps each frame that it has sent until a receipt covers it. The receipts also feed its gauge, which says how
much the lane can deliver in time.
"""

from collections import deque
from collections.abc import Callable
from itertools import islice

from tunnelkit.resume.protocol.frames import HEADER, MAX_PAYLOAD, Decoder, Frame, ProtocolError
from tunnelkit.runtime.gauge import LEAST_QUANTUM, SendingGauge

LANE_WINDOW = 4 * 1024 * 1024
"""How many bytes a lane may have in flight, however much its gauge allows."""
HEADROOM = 256 * 1024
"""Streams that have little to send may add this much to a full lane, or its allowance if that is less."""
_OVERHEAD = 256
"""What keeping a frame costs in memory, beyond its payload."""


def _cost(frame: Frame) -> int:
    """Return how many bytes a frame counts for while it is in flight."""
    return len(frame.payload) + _OVERHEAD


class Lane:
    """A lane's frames in both directions. `write`, `close` and `room` act on its channel.

    `room` returns how many bytes the channel would take at once. When it has returned 0, the channel's owner must call
    `Streams.settle` as soon as that may have changed.
    """

    gauge: SendingGauge
    """The gauge of what this end sends. It exists once the lane is attached to a `Delivery`."""

    def __init__(
        self,
        number: int,
        write: Callable[[bytes], None],
        close: Callable[[], None],
        room: Callable[[], int] = lambda: MAX_PAYLOAD,
    ) -> None:
        self.number = number
        self.close = close
        self.decoder = Decoder()
        self.owed: deque[Frame] = deque()
        """The frames that were sent and have no receipt yet."""
        self.handed_on = 0
        """How many of the oldest frames in `owed` are now other lanes' to deliver."""
        self.received = 0
        """How many of the other end's frames have arrived."""
        self.reported = 0
        """How many of those our last receipt covered."""
        self._write = write
        self._room = room
        self._output: list[bytes] = []
        self._confirmed = 0
        self._surplus = 0
        """The cost of the frames that were sent since the lane last had room."""

    @property
    def is_full(self) -> bool:
        """Whether the lane carries all that it can deliver in time, or has still to catch up after falling behind."""
        is_spent = self.gauge.in_flight >= min(self.gauge.allowance, LANE_WINDOW)
        return is_spent or bool(self.handed_on) or not self._room()

    @property
    def has_headroom(self) -> bool:
        """Whether the lane takes a small frame. A full one takes only a few, or they could keep it full for ever."""
        return self._surplus < min(self.gauge.allowance, HEADROOM) or not self.is_full

    @property
    def quantum(self) -> int:
        """The most data for the next frame."""
        return max(min(self.gauge.quantum, self._room()), LEAST_QUANTUM)

    def keep(self, frame: Frame, now: float) -> None:
        """Keep a frame that is being sent, until `confirm` covers it."""
        self._surplus = self._surplus + _cost(frame) if self.is_full else 0
        self.owed.append(frame)
        self.gauge.sent += _cost(frame)
        self.gauge.mark(now)

    def confirm(self, count: int, now: float) -> "list[Frame]":
        """Take a receipt for `count` frames in all, and return those that it settles. Raises ProtocolError."""
        if not self._confirmed <= count <= self._confirmed + len(self.owed):
            raise ProtocolError("a receipt is for frames that were not sent")
        frames = [self.owed.popleft() for _ in range(count - self._confirmed)]
        self._confirmed = count
        self.gauge.confirm(self.gauge.confirmed + sum(map(_cost, frames)), now)
        settled = frames[self.handed_on :]
        self.handed_on = max(self.handed_on - len(frames), 0)
        return settled

    def hand_on(self) -> "list[Frame]":
        """Return the frames that this lane answers for, and answer for them no longer. They may still arrive."""
        frames = list(islice(self.owed, self.handed_on, None))
        self.handed_on = len(self.owed)
        return frames

    def add_output(self, frame: Frame) -> None:
        """Encode a frame for the next `flush`."""
        kind, stream, number, payload = frame
        self._output += (HEADER.pack(kind, len(payload), stream, number), payload)

    def flush(self) -> None:
        """Write the lane's output to its channel in one piece."""
        if self._output:
            data = b"".join(self._output)
            self._output.clear()
            self._write(data)
