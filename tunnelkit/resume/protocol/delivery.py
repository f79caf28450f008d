"""Getting every frame to the other end at least once, over SSH channels (lanes) that come and go.

A sender keeps each frame until a receipt on the same lane covers it. When a lane is detached, its frames without a
receipt are sent again over the others. Only the near end, which is the tunnel, decides that a lane is lost. The far end
on the gateway cannot tell, because sshd keeps its side of a frozen link open.
"""

import struct
from collections import deque
from collections.abc import Callable

from tunnelkit.resume.protocol.frames import HEADER, HEARTBEAT, LANES, RECEIPT, Decoder, Frame, ProtocolError

LANE_WINDOW = 4 * 1024 * 1024
"""How many bytes one lane may carry that no receipt covers yet."""
RECEIPT_EVERY = 256 * 1024
"""A receipt is sent unasked once this many bytes have arrived on a lane."""
_OVERHEAD = 256
"""What keeping a frame costs in memory, beyond its payload."""
_LANE_NUMBER = struct.Struct("!Q")


class Lane:
    """One SSH channel between the ends, with its frames that await a receipt. `write` and `close` act on it."""

    def __init__(self, number: int, write: Callable[[bytes], None], close: Callable[[], None]) -> None:
        self.number = number
        self.write = write
        self.close = close
        self.decoder = Decoder()
        self.output: list[bytes] = []
        self.owed: deque[Frame] = deque()
        self.load = 0
        """The bytes of memory that the frames in `owed` take."""
        self.confirmed = 0
        """How many of our frames the other end has given a receipt for."""
        self.received = 0
        """How many of the other end's frames have arrived."""
        self.unreported = 0
        """How much the frames that arrived since our last receipt add to the other end's `load`."""


class Delivery:
    """One end's lanes, and the frames that are waiting for a lane.

    `on_output` asks its owner to call `flush` soon. `on_receipt` gets each frame once the other end has it.
    """

    def __init__(self, on_output: Callable[[], None], on_receipt: Callable[[Frame], None]) -> None:
        self.lanes: dict[int, Lane] = {}
        self.round_trip = 0.0
        """The round trip in seconds, as the latest heartbeat gave it."""
        self._on_output = on_output
        self._on_receipt = on_receipt
        self._waiting: deque[Frame] = deque()
        self._has_output = False
        self._generation = 0
        self._in_use: set[int] = set()

    def attach(self, lane: Lane) -> None:
        """Start using a lane, or close it if the near end has already given it up."""
        if self._is_stale(lane) or lane.number in self.lanes:
            lane.close()
        else:
            self.lanes[lane.number] = lane

    def detach(self, lane: Lane) -> None:
        """Close a lane, and queue the frames that it still owed for the others. Further calls do nothing."""
        if self.lanes.get(lane.number) is lane:
            del self.lanes[lane.number]
            self._waiting.extendleft(reversed(lane.owed))
            lane.owed.clear()
            lane.close()

    def announce(self, generation: int, numbers: "list[int]") -> None:
        """Tell the far end to close every lane numbered below `generation`, except those in `numbers`.

        Announcements may overtake each other, so the far end obeys the one with the highest `generation`.
        """
        self.send(Frame(LANES, 0, generation, b"".join(map(_LANE_NUMBER.pack, numbers))))

    def send(self, frame: Frame) -> None:
        """Send a small frame ahead of all data, even if every lane is full."""
        if self.lanes:
            self.put(min(self.lanes.values(), key=_load), frame)
        else:
            self._waiting.appendleft(frame)

    def free_lane(self) -> "Lane | None":
        """Send the frames that wait for a lane, and then return the least loaded lane, or None if all are full."""
        while self.lanes:
            lane = min(self.lanes.values(), key=_load)
            if lane.load >= LANE_WINDOW:
                break
            if not self._waiting:
                return lane
            self.put(lane, self._waiting.popleft())
        return None

    def put(self, lane: Lane, frame: Frame) -> None:
        """Send a frame on this lane, and keep it until a receipt covers it."""
        lane.owed.append(frame)
        lane.load += len(frame.payload) + _OVERHEAD
        self._emit(lane, frame)

    def heartbeat(self, lane: Lane, round_trip: float) -> None:
        """Give the other end a receipt, and ask for one in return."""
        self._emit(lane, Frame(HEARTBEAT, 0, int(round_trip * 1e6)))
        self._report(lane)

    def receive(self, lane: Lane, data: bytes, on_frame: Callable[[Frame], None]) -> None:
        """Take bytes from a lane. A frame gets its receipt only after `on_frame` has taken it. Raises ProtocolError."""
        for frame in lane.decoder.feed(data):
            if self.lanes.get(lane.number) is not lane:
                return
            if frame.kind == RECEIPT:
                self._confirm(lane, frame.number)
            elif frame.kind == HEARTBEAT:
                self.round_trip = frame.number / 1e6
                self._report(lane)
            else:
                (self._drop_stale_lanes if frame.kind == LANES else on_frame)(frame)
                lane.received += 1
                lane.unreported += len(frame.payload) + _OVERHEAD
        if lane.unreported >= RECEIPT_EVERY:
            self._report(lane)

    def flush(self) -> None:
        """Write each lane's output to its channel in one piece."""
        self._has_output = False
        for lane in list(self.lanes.values()):
            if lane.output:
                data = b"".join(lane.output)
                lane.output.clear()
                lane.write(data)

    def _emit(self, lane: Lane, frame: Frame) -> None:
        kind, stream, number, payload = frame
        lane.output += (HEADER.pack(kind, len(payload), stream, number), payload)
        if not self._has_output:
            self._has_output = True
            self._on_output()

    def _report(self, lane: Lane) -> None:
        lane.unreported = 0
        self._emit(lane, Frame(RECEIPT, 0, lane.received))

    def _confirm(self, lane: Lane, count: int) -> None:
        if not lane.confirmed <= count <= lane.confirmed + len(lane.owed):
            raise ProtocolError("a receipt is for frames that were not sent")
        for _ in range(count - lane.confirmed):
            frame = lane.owed.popleft()
            lane.load -= len(frame.payload) + _OVERHEAD
            self._on_receipt(frame)
        lane.confirmed = count

    def _drop_stale_lanes(self, frame: Frame) -> None:
        if len(frame.payload) % _LANE_NUMBER.size:
            raise ProtocolError("a list of lanes is cut short")
        if frame.number > self._generation:
            self._generation = frame.number
            self._in_use = {number for (number,) in _LANE_NUMBER.iter_unpack(frame.payload)}
            for lane in list(filter(self._is_stale, self.lanes.values())):
                self.detach(lane)

    def _is_stale(self, lane: Lane) -> bool:
        return lane.number < self._generation and lane.number not in self._in_use


def _load(lane: Lane) -> int:
    return lane.load
