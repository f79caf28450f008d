"""The protocol against a model, with no I/O: lanes are cut at any byte, deliver late, and overtake each other."""

import itertools
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.fuzz import resume_protocol
from tests.lab.clock import SteppedClock
from tunnelkit.resume.protocol import frames, streams
from tunnelkit.resume.protocol import lane as lane_module
from tunnelkit.resume.protocol.frames import CLOSE, DATA, EOF, HEADER, OPENED, RESET, Decoder, Frame, ProtocolError
from tunnelkit.resume.protocol.lane import Lane
from tunnelkit.resume.protocol.streams import Streams

CREDIT, WINDOW, HEADROOM = 300, 2000, 600


class Side:
    """One end's user of one stream. It writes a script, and then ends it or resets."""

    def __init__(self, stream, rng, will_reset):
        self.stream, self.will_reset = stream, will_reset
        self.script, self.written, self.got = rng.randbytes(int(2 ** rng.uniform(0, 12))), 0, b""
        self.has_ended = False

    def write(self, rng):
        if self.written < len(self.script):
            if not self.stream.unsent:
                chunk = self.script[self.written :][: rng.randint(1, 500)]
                self.written += len(chunk)
                self.stream.write(chunk)
        elif not self.has_ended:
            self.has_ended = True
            if self.will_reset:
                self.stream.drop_unsent()
            self.stream.say(RESET if self.will_reset else EOF)

    def read(self):
        assert sum(map(len, self.stream.backlog)) <= CREDIT
        if self.stream.backlog:
            self.got += (chunk := self.stream.backlog.pop(0))
            self.stream.grant(len(chunk))

    def has_all_of(self, other):
        return not self.stream.backlog and (self.stream.reset is not None if other.will_reset else self.stream.eof)


class Channel:
    """Bytes on their way in each direction. The far end's lane exists only once the first has arrived."""

    def __init__(self, number):
        self.up, self.down = bytearray(), bytearray()
        self.near, self.far = Lane(number, self.up.extend, lambda: None), Lane(number, self.down.extend, lambda: None)
        self.far_knows = False


class World:
    def __init__(self, seed):
        self.rng, self.numbers = random.Random(seed), itertools.count(1)
        self.clock = SteppedClock()
        self.near, self.far = Streams(self.clock, [].append), Streams(self.clock, [].append, self.accept)
        self.live, self.stale, self.rescues = [], [], 0
        self.near_sides, self.far_sides = {}, {}

    def accept(self, stream):
        assert stream.number not in self.far_sides, "the target was reached twice"
        self.far_sides[stream.number] = Side(stream, self.rng, self.rng.random() < 0.15)
        stream.say(OPENED)

    def open(self):
        stream = self.near.open(b"target %d" % (len(self.near_sides) + 1))
        self.near_sides[stream.number] = Side(stream, self.rng, self.rng.random() < 0.15)

    def attach(self):
        self.live.append(channel := Channel(next(self.numbers)))
        self.near.attach(channel.near)

    def cut(self):
        """What was on its way is lost from some byte on. The rest may still reach the far end at any time."""
        if self.live:
            channel = self.live.pop(self.rng.randrange(len(self.live)))
            del channel.up[self.rng.randint(0, len(channel.up)) :]
            self.near.delivery.announce(next(self.numbers), [each.near.number for each in self.live])
            self.near.detach(channel.near)
            self.stale.append(channel)

    def carry(self, channel, most):
        self.clock.advance(self.rng.choice([0, 0.001, 0.1]))  # Some lanes become overdue, and are rescued.
        for end, lane, queue in ((self.far, channel.far, channel.up), (self.near, channel.near, channel.down)):
            if data := bytes(queue[: self.rng.randint(0, most)]):
                del queue[: len(data)]
                if end is self.far and not channel.far_knows:
                    channel.far_knows = True
                    end.attach(lane)
                end.receive(lane, [data])
                end.settle()

    def use(self, number):
        near, far = self.near_sides[number], self.far_sides.get(number)
        for side, other, end in ((near, far, self.near), (far, near, self.far)):
            if side is not None and self.rng.random() < 0.7:
                side.write(self.rng), side.read()
                assert other is None or other.script.startswith(side.got)
                if other and side.has_all_of(other) and side.has_ended and not side.stream.unsent:
                    end.forget(side.stream)

    def step(self):
        rng = self.rng
        action = rng.choices(["open", "attach", "cut", "carry", "late", "beat", "use"], [1, 2, 2, 40, 4, 2, 40])[0]
        if action == "carry" and self.live:
            self.carry(rng.choice(self.live), rng.choice([1, 30, 1000]))
        elif action == "late" and self.stale:
            self.carry(rng.choice(self.stale), 1000)
        elif action == "beat" and self.live:
            self.near.delivery.heartbeat(rng.choice(self.live).near, 0.05)
        elif action == "use" and self.near_sides:
            self.use(rng.choice(list(self.near_sides)))
        elif action in ("open", "attach", "cut"):
            getattr(self, action)()
        for lane in (*self.near.delivery.lanes.values(), *self.far.delivery.lanes.values()):
            assert sum(len(frame.payload) for frame in lane.owed if frame.kind == DATA) <= WINDOW + HEADROOM
            self.rescues += lane.handed_on > 0

    def calm(self):
        """One lane works, and everybody reads."""
        self.attach()
        for _ in range(2000):
            for channel in self.live:
                self.near.delivery.heartbeat(channel.near, 0.05)
                self.carry(channel, 1 << 30)
            for number in self.near_sides:
                self.use(number)
            lanes = [*self.near.delivery.lanes.values(), *self.far.delivery.lanes.values()]
            if not self.near.open_streams and not self.far.open_streams and not any(lane.owed for lane in lanes):
                return
        pytest.fail("the streams are stuck")


@pytest.mark.parametrize("seeds", [range(start, start + 25) for start in (0, 25)], ids=str)
def test_no_byte_is_lost_repeated_or_reordered_and_nothing_is_left(seeds, monkeypatch):
    monkeypatch.setattr(streams, "FIRST_CREDIT", CREDIT)
    monkeypatch.setattr(streams, "MAX_PAYLOAD", 100)
    monkeypatch.setattr(streams, "LITTLE", 50)
    monkeypatch.setattr(lane_module, "LANE_WINDOW", WINDOW)
    monkeypatch.setattr(lane_module, "HEADROOM", HEADROOM)
    rescues = 0
    for seed in seeds:
        world = World(seed)
        for _ in range(1500):
            world.step()
        world.calm()
        rescues += world.rescues
        for channel in world.stale:  # Opens come again, long after their streams have finished.
            world.carry(channel, 1 << 30)
        assert world.near_sides.keys() == world.far_sides.keys() and not world.far.open_streams
        assert set(world.far.delivery.lanes) == set(world.near.delivery.lanes)
        for number, near in world.near_sides.items():
            far = world.far_sides[number]
            assert far.stream.request == b"target %d" % number and near.stream.is_open
            for reader, writer in ((near, far), (far, near)):
                assert reader.stream.eof != writer.will_reset and (writer.will_reset or reader.got == writer.script)
                assert writer.stream.unconfirmed >= 0
    assert rescues


def encoded(frame):
    return HEADER.pack(frame.kind, len(frame.payload), frame.stream, frame.number) + frame.payload


numbers = st.integers(0, 4) | st.integers(0, 2**64 - 1)
any_frame = st.builds(Frame, st.integers(1, frames.HEARTBEAT), numbers, numbers, st.binary(max_size=24))


@given(st.lists(any_frame, max_size=6), st.integers(1, 60))
def test_frames_come_back_however_they_are_cut(sent, size):
    data, decoder = b"".join(map(encoded, sent)), Decoder()
    assert [frame for at in range(0, len(data), size) for frame in decoder.feed([data[at : at + size]])] == sent


@given(st.lists(any_frame.map(encoded) | st.binary(max_size=30), max_size=8))
def test_any_bytes_are_taken_or_are_a_protocol_error(pieces):
    resume_protocol.check(b"\x20" + b"".join(pieces))


@pytest.mark.parametrize(
    "data",
    [
        HEADER.pack(DATA, frames.MAX_PAYLOAD + 1, 1, 0),
        b"".join(encoded(Frame(DATA, 1, 1 + number, bytes(frames.MAX_PAYLOAD))) for number in range(3)),
        encoded(Frame(CLOSE, 1, streams.MAX_EARLY + 1)),
        encoded(Frame(frames.RECEIPT, 0, 1)),
    ],
    ids=["a large frame", "beyond its credit", "far ahead", "a false receipt"],
)
def test_every_limit_holds(data):
    far, lane = Streams(SteppedClock(), [].append, [].append), Lane(1, lambda data: None, lambda: None)
    far.attach(lane)
    with pytest.raises(ProtocolError):
        far.receive(lane, [data])
