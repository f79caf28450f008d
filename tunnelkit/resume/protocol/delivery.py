"""Getting every frame to the other end at least once, over SSH channels (lanes) that come and go.

A sender keeps each frame until a receipt on the same lane covers it. When a lane is detached, its frames without a
receipt are sent again over the others. Only the near end, which is the tunnel, decides that a lane is lost. The far end
on the gateway cannot tell, because sshd keeps its side of a frozen link open.

A lane is given only what it can deliver in time. It may still slow down with frames on it, and every later frame of
their streams then waits at the receiver. So, as in multipath TCP, the frames of a lane that has fallen far behind the
others are sent again over those, and it gets no more until it has caught up.
"""

import struct
from collections import deque
from collections.abc import Callable, Iterable
from typing import Protocol

from tunnelkit.resume.protocol.frames import HEARTBEAT, LANES, RECEIPT, Frame, ProtocolError
from tunnelkit.resume.protocol.lane import Lane
from tunnelkit.runtime.gauge import FIRST_ALLOWANCE, LEAST_ALLOWANCE, LEAST_QUANTUM, SHORTEST_TRIP, SendingGauge
from tunnelkit.runtime.horizon import Horizon

_TRIPS = 3.5
"""The round trips in the lanes' horizon, which is the time within which a frame should have its receipt.

It is longer than a link's, as a receipt takes longer than TCP's acknowledgement, above all after a lost packet.
"""
_TICKS = 4
"""How many ticks make a round trip. What has arrived on a lane gets one receipt at the next tick."""
_OVERDUE = 1.5
"""A frame is overdue after this many horizons."""
_FAR_BEHIND = 3
"""A lane has fallen far behind if its oldest frame is this many times as old as the typical lane's."""
_TIE_BREAK = 1024
"""Lanes are compared as if each carried this much more, so that of two idle ones the faster is chosen."""
_LANE_NUMBER = struct.Struct("!Q")


class Clock(Protocol):
    """The part of an event loop that a delivery uses."""

    def time(self) -> float: ...

    def call_soon(self, callback: Callable[[], object]) -> object: ...

    def call_later(self, delay: float, callback: Callable[[], object]) -> object: ...


class Delivery:
    """One end's lanes, and the frames that are waiting for a lane.

    `on_receipt` gets each frame once, when the other end is known to have it.
    """

    def __init__(self, clock: Clock, on_receipt: Callable[[Frame], None]) -> None:
        self.lanes: dict[int, Lane] = {}
        self.horizon = Horizon(_TRIPS)
        """The horizon of all the lanes' gauges. Its round trip is the one that the latest heartbeat gave."""
        self.arrived = 0
        """How many bytes of payload have come from the other end."""
        self._clock = clock
        self._on_receipt = on_receipt
        self._waiting: deque[Frame] = deque()
        self._has_output = False
        self._is_ticking = False
        self._typical_allowance: float = FIRST_ALLOWANCE
        self._generation = 0
        self._in_use: set[int] = set()

    def attach(self, lane: Lane) -> None:
        """Start using a lane, or close it if the near end has already given it up."""
        if self._is_stale(lane) or lane.number in self.lanes:
            lane.close()
        else:
            self.lanes[lane.number] = lane
            lane.gauge = SendingGauge(self.horizon)

    def detach(self, lane: Lane) -> None:
        """Close a lane, and queue the frames that it still owed for the others. Further calls do nothing."""
        if self.lanes.get(lane.number) is lane:
            del self.lanes[lane.number]
            self._waiting.extendleft(reversed(lane.hand_on()))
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
            self.put(min(self.lanes.values(), key=self._delay), frame)
        else:
            self._waiting.appendleft(frame)

    def send_waiting(self) -> None:
        """Send the frames that wait for a lane, as far as there is room."""
        while self._waiting and (lane := self._best_with_room()):
            self.put(lane, self._waiting.popleft())

    def free_lane(self) -> "Lane | None":
        """Return the best lane for new data, or None if all are full. Frames that wait for a lane go first."""
        self.send_waiting()
        return None if self._waiting else self._best_with_room()

    def express_lane(self) -> "Lane | None":
        """Return the best lane for a stream that has little to send, even if it is full."""
        lane = min(self.lanes.values(), key=self._delay, default=None)
        return lane if lane and lane.has_headroom else None

    def put(self, lane: Lane, frame: Frame) -> None:
        """Send a frame on this lane, and keep it until a receipt covers it."""
        lane.keep(frame, self._clock.time())
        self._emit(lane, frame)

    def heartbeat(self, lane: Lane, round_trip: float) -> None:
        """Give the other end a receipt, and ask for one in return."""
        self.horizon.round_trip = round_trip
        self._emit(lane, Frame(HEARTBEAT, 0, int(round_trip * 1e6)))
        self._report(lane)

    def receive(self, lane: Lane, chunks: "list[bytes]", on_frame: Callable[[Frame], None]) -> None:
        """Take bytes from a lane. A frame gets its receipt only after `on_frame` has taken it. Raises ProtocolError."""
        for frame in lane.decoder.feed(chunks):
            if self.lanes.get(lane.number) is not lane:
                return
            if frame.kind == RECEIPT:
                for settled in lane.confirm(frame.number, self._clock.time()):
                    self._on_receipt(settled)
            elif frame.kind == HEARTBEAT:
                self.horizon.round_trip = frame.number / 1e6
                self._report(lane)
            else:
                (self._drop_stale_lanes if frame.kind == LANES else on_frame)(frame)
                self.arrived += len(frame.payload)
                lane.received += 1
        self._keep_ticking()

    def flush(self) -> None:
        """Write each lane's output to its channel in one piece."""
        self._has_output = False
        for lane in list(self.lanes.values()):
            lane.flush()

    def _emit(self, lane: Lane, frame: Frame) -> None:
        lane.add_output(frame)
        if len(frame.payload) >= LEAST_QUANTUM:  # The channel must see it at once, to tell whether it has more room.
            lane.flush()
        elif not self._has_output:
            self._has_output = True
            self._clock.call_soon(self.flush)

    def _report(self, lane: Lane) -> None:
        lane.reported = lane.received
        self._emit(lane, Frame(RECEIPT, 0, lane.received))

    def _keep_ticking(self) -> None:
        if not self._is_ticking:
            self._is_ticking = True
            self._clock.call_later(max(self.horizon.round_trip, SHORTEST_TRIP) / _TICKS, self._tick)

    def _tick(self) -> None:
        """Send the receipts that are owed, and compare the lanes."""
        self._is_ticking = False
        for lane in self.lanes.values():
            if lane.reported < lane.received:
                self._report(lane)
        if self.lanes:
            self._typical_allowance = _typical(lane.gauge.allowance for lane in self.lanes.values())
            self._rescue_stragglers()

    def _rescue_stragglers(self) -> None:
        """Give the others the frames of each lane that they have overtaken, if it is overdue and far behind them.

        When all lanes are late together, sending frames twice would only make them later.
        """
        now = self._clock.time()
        typical_wait = _typical(max(now - lane.gauge.waiting_since, 0) for lane in self.lanes.values())
        overdue = _OVERDUE * self.horizon.seconds
        due = now - max(overdue, _FAR_BEHIND * typical_wait)
        for lane in self.lanes.values():
            if lane.gauge.waiting_since < self.horizon.confirmed_through and lane.handed_on < len(lane.owed):
                if lane.gauge.waiting_since < due:
                    self._waiting.extendleft(reversed(lane.hand_on()))
                    lane.gauge.allowance = LEAST_ALLOWANCE
                elif typical_wait < overdue:  # Otherwise all are stuck, and the next arrival starts the ticks again.
                    self._keep_ticking()
        self.send_waiting()

    def _best_with_room(self) -> "Lane | None":
        return next((lane for lane in sorted(self.lanes.values(), key=self._delay) if not lane.is_full), None)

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

    def _delay(self, lane: Lane) -> "tuple[bool, float]":
        """Return the key that sorts lanes by how soon they would deliver another frame.

        No lane counts as faster than the typical one. An allowance shows only what a lane was given, so those that were
        given most at first would otherwise go on getting most, and the other links would never get up to speed.
        """
        gauge = lane.gauge
        return bool(lane.handed_on), (gauge.in_flight + _TIE_BREAK) / min(gauge.allowance, self._typical_allowance)


def _typical(values: Iterable[float]) -> float:
    """Return the lower median. The `statistics` module would add much to the far end's start."""
    ordered = sorted(values)
    return ordered[(len(ordered) - 1) // 2]
