"""When a link's channels may write, on a model of the kernel's queue."""

from functools import partial
from types import SimpleNamespace

import pytest

from tests.lab.clock import SteppedClock
from tunnelkit.runtime.gauge import LEAST_ALLOWANCE, MAX_QUANTUM
from tunnelkit.ssh import throttle as module

TRIP = 0.05


class Uploads:
    """Channels that always have data, and write one quantum in each turn of the loop while they have room."""

    def __init__(self, clock, rate, count):
        self.clock, self.rate, self.written, self.busy_until = clock, rate, [0] * count, 0
        self.unacknowledged = 0
        self.throttle = module.Throttle(lambda: self.unacknowledged)
        self.throttle.gauge.horizon.round_trip = TRIP
        for number in range(count):
            self.write(number)

    def write(self, number):
        size = self.throttle.gauge.quantum
        self.written[number] += size
        self.send(size)
        self.when_there_is_room(partial(self.clock.call_soon, partial(self.write, number)))

    def chat(self, size):
        """Send a request, and the next one as soon as it has been answered."""
        self.send(size)
        answered_in = self.busy_until + TRIP - self.clock.now
        self.clock.call_later(answered_in, lambda: self.when_there_is_room(partial(self.chat, size), is_small=True))

    def when_there_is_room(self, go_on, is_small=False):
        go_on() if self.throttle.has_room(is_small) else self.throttle.waiting.setdefault(go_on)

    def send(self, size):
        self.unacknowledged += size
        self.busy_until = max(self.busy_until, self.clock.now) + size / self.rate
        self.clock.call_later(self.busy_until + TRIP - self.clock.now, partial(self.acknowledge, size))
        self.throttle.add(size)

    def acknowledge(self, size):
        self.unacknowledged -= size


@pytest.fixture
def clock(monkeypatch):
    clock = SteppedClock()
    monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=clock.time))
    monkeypatch.setattr(module, "asyncio", SimpleNamespace(get_running_loop=lambda: clock))
    return clock


@pytest.mark.parametrize("count", [1, 6, 50])
def test_uploads_fill_a_narrow_link_in_turns_and_leave_little_ahead_of_a_keystroke(clock, count):
    uploads = Uploads(clock, 250_000, count)
    clock.advance(20)
    before, queues = list(uploads.written), []
    for _ in range(600):
        clock.advance(0.1)
        queues.append(uploads.busy_until - clock.now)
    gained = [now - then for now, then in zip(uploads.written, before, strict=True)]
    assert sum(gained) > 0.97 * 60 * uploads.rate and min(gained) > max(gained) / 2
    assert max(queues) < 0.3


@pytest.mark.parametrize("count", [14, 20, 40])
def test_many_small_requests_that_fill_a_link_do_not_starve_an_upload(clock, count):
    uploads = Uploads(clock, 125_000, 1)
    for _ in range(count):
        uploads.chat(1500)
    clock.advance(5)
    before = uploads.written[0]
    clock.advance(30)
    assert uploads.written[0] - before > 30 * uploads.rate / count / 2


def test_the_allowance_recovers_where_the_kernel_tells_nothing_of_what_it_holds(clock):
    throttle = module.Throttle(lambda: 0)
    throttle.gauge.horizon.round_trip, throttle.gauge.allowance = TRIP, LEAST_ALLOWANCE
    for _ in range(100):
        throttle.add(throttle.gauge.quantum)
        clock.advance(0.001)
    assert throttle.gauge.quantum == MAX_QUANTUM


def test_a_fast_link_is_filled_within_a_few_round_trips(clock):
    uploads = Uploads(clock, 100e6, 1)
    clock.advance(8 * TRIP)
    before = uploads.written[0]
    clock.advance(2)
    assert uploads.written[0] - before > 0.95 * 2 * uploads.rate


def test_on_a_frozen_link_small_writes_go_on_after_large_ones_but_not_for_ever(clock):
    throttle = module.Throttle(lambda: throttle.gauge.sent)
    while throttle.has_room():
        throttle.add(1000)
    assert throttle.has_room(is_small=True)
    throttle.add(throttle.gauge.allowance)
    assert not throttle.has_room(is_small=True)
