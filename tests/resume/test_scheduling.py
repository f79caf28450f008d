"""What the protocol sends over which lane, and when, on a model of links. Nothing depends on this machine's speed."""

import random
import statistics

import pytest

from tests.lab.clock import SteppedClock
from tunnelkit.resume.protocol.lane import Lane
from tunnelkit.resume.protocol.streams import Streams

MEGABIT = 125_000
WINDOW = 8 << 20


class Link:
    """A queue that is served at `rate`, and then a delay, in each direction. It carries two lanes."""

    def __init__(self, world, rate):
        self.world, self.rate, self.delay = world, rate, 0.025
        self.busy_until = dict.fromkeys((world.near, world.far), 0)
        self.arrives_at = dict(self.busy_until)
        for _ in range(2):
            self.add_lane(len(world.near.delivery.lanes) + 1)

    def add_lane(self, number):
        world = self.world
        near = Lane(number, lambda data: self.send(world.far, far, data), lambda: None)
        far = Lane(number, lambda data: self.send(world.near, near, data), lambda: None)
        world.near.attach(near), world.far.attach(far)
        world.near.delivery.heartbeat(near, 2 * self.delay)

    def send(self, end, lane, data):
        clock = self.world.clock
        self.busy_until[end] = max(self.busy_until[end], clock.now) + len(data) / self.rate
        self.arrives_at[end] = max(self.arrives_at[end] + 1e-9, self.busy_until[end] + self.delay)
        clock.call_later(self.arrives_at[end] - clock.now, lambda: (end.receive(lane, [data]), end.settle()))


class World:
    def __init__(self, *megabits):
        self.clock, self.arrived = SteppedClock(), 0
        self.near, self.far = Streams(self.clock, [].append), Streams(self.clock, [].append, self.serve)
        self.links = [Link(self, rate * MEGABIT) for rate in megabits]

    def serve(self, stream):
        def answer():
            while stream.request == b"download" and stream.room > 0:
                stream.write(bytes(min(stream.room, 256 << 10)))
            while stream.backlog:
                stream.write(stream.backlog.pop(0))

        stream.on_change = answer

    def download(self):
        def read():
            stream.grant(size := sum(map(len, stream.backlog)))
            self.arrived += size
            stream.backlog.clear()

        stream = self.near.open(b"download")
        stream.on_change = read
        stream.grant(WINDOW)

    def chat(self, size):
        """Have so many bytes echoed, again and again."""

        def ask_again():
            while stream.backlog:
                self.arrived += len(stream.backlog[0])
                stream.write(stream.backlog.pop(0))

        stream = self.near.open(b"echo")
        stream.on_change = ask_again
        stream.write(bytes(size))

    def megabits(self, seconds):
        before = self.arrived
        self.clock.advance(seconds)
        return (self.arrived - before) / seconds / MEGABIT

    def echo(self):
        """Return the median seconds that a new stream takes to have a byte echoed."""
        times = []
        for _ in range(9):
            stream, began = self.near.open(b"echo"), self.clock.now
            stream.write(b".")
            while not stream.backlog:
                self.clock.advance(0.01)
            times.append(self.clock.now - began)
            self.clock.advance(0.25)
        return statistics.median(times)


@pytest.mark.parametrize("downloads", [1, 40])
def test_on_a_narrow_link_an_echo_waits_little_and_the_link_stays_full(downloads):
    world = World(2)
    for _ in range(downloads):
        world.download()
    world.clock.advance(5)
    assert world.megabits(10) > 1.9 and world.echo() < 0.5


@pytest.mark.parametrize("count", [60, 200])
def test_many_small_exchanges_that_fill_a_link_do_not_starve_a_larger_one(count):
    world = World(2)
    for _ in range(count):
        world.chat(1000)
    world.clock.advance(3)
    stream = world.near.open(b"echo")
    stream.write(bytes(3000))
    world.clock.advance(3)
    assert stream.arrived == 3000 and world.megabits(5) > 1.7


def test_a_link_whose_rate_falls_and_recovers_is_followed():
    world = World(20)
    world.download()
    world.clock.advance(3)
    world.links[0].rate = 2 * MEGABIT
    world.clock.advance(5)
    assert world.echo() < 0.5 and world.megabits(3) > 1.9
    world.links[0].rate = 20 * MEGABIT
    world.clock.advance(1)
    assert world.megabits(2) > 19


def test_a_delay_that_others_cause_costs_little_speed_and_is_forgotten_once_it_is_gone():
    world = World(10)
    world.download()
    world.clock.advance(3)
    world.links[0].delay = 0.2
    world.clock.advance(5)
    assert world.megabits(20) > 9
    world.links[0].delay = 0.025
    world.clock.advance(40)
    assert world.echo() < 0.5 and world.megabits(3) > 9.5


def test_a_delay_that_keeps_changing_does_not_starve_a_stream():
    world, rng = World(4), random.Random(0)
    world.download()
    world.clock.advance(3)
    rates = []
    for _ in range(80):
        world.links[0].delay = rng.uniform(0.1, 0.4)
        rates.append(world.megabits(0.5))
    assert statistics.mean(rates[10:]) > 3.2


@pytest.mark.parametrize("slow", [1, 0.0001], ids=["slow", "all but frozen"])
def test_a_link_that_falls_behind_holds_up_no_stream(slow):
    world = World(40, 40, 40, 40)
    world.download()
    world.clock.advance(1)
    assert world.megabits(1) > 140
    world.links[1].rate = slow * MEGABIT
    assert world.megabits(3) > 110


def test_links_that_all_slow_down_send_nothing_twice():
    world = World(20, 20, 20, 20)
    world.download()
    world.clock.advance(2)
    for link in world.links:
        link.rate /= 10
    world.clock.advance(0.6)
    lanes = world.far.delivery.lanes.values()
    overdue = [lane for lane in lanes if world.clock.now - lane.gauge.waiting_since > 0.4]
    assert len(overdue) > 4 and not any(lane.handed_on for lane in lanes)


def test_while_all_links_are_frozen_no_timer_runs():
    world = World(20, 20)
    world.download()
    world.clock.advance(2.01)
    for link in world.links:
        link.rate = 1e-6
    world.clock.advance(2)
    assert world.clock.advance(60) == 0
