"""The window rule, against a model of a path, so that nothing depends on this machine's speed."""

from collections import deque
from types import SimpleNamespace

import pytest

from tunnelkit.forward import window
from tunnelkit.forward.window import FLOOR, START, Budget, Window

MIB = 1 << 20
PACKET = 32768


@pytest.fixture
def download(monkeypatch):
    def run(budget, size, trip, rate, company=False):
        """Drain `size` bytes over a path of this round trip and rate. Returns the window and the time taken."""
        now, grants, link = 1000.0, deque(), SimpleNamespace(round_trip=trip, writes=0)
        monkeypatch.setattr(window, "time", SimpleNamespace(monotonic=lambda: now))
        monkeypatch.setattr(window.internals, "take_over_window", lambda channel: True)
        monkeypatch.setattr(window.internals, "grant", lambda channel, size: grants.append((now + trip, size)))
        subject = Window(budget, link)
        subject.attach(object(), credit := subject.size)
        while size > 0:
            while not credit or (grants and grants[0][0] <= now):
                due, granted = grants.popleft()
                now, credit = max(now, due), credit + granted
            sent = min(credit, PACKET)
            now, credit, size = now + sent / rate, credit - sent, size - sent
            link.writes += company
            subject.drained(sent)
            assert credit + sum(granted for _, granted in grants) <= subject.size
            assert budget.free >= 0
        return subject, now - 1000

    return run


def test_a_long_fast_path_is_filled(download):
    _, seconds = download(Budget(64 * MIB), 256 * MIB, trip=0.05, rate=400e6)
    assert seconds < 1.3 * 256 * MIB / 400e6


def test_a_slow_path_is_filled_with_less_queue_than_ssh_builds(download):
    subject, seconds = download(Budget(64 * MIB), 64 * MIB, trip=0.05, rate=12.5e6)
    assert seconds < 1.02 * 64 * MIB / 12.5e6
    assert subject.size < START


@pytest.mark.parametrize("rate", [40e6, 200e6])
def test_beside_other_traffic_the_path_is_filled_with_little_queue(download, rate):
    subject, seconds = download(Budget(64 * MIB), 256 * MIB, trip=0.05, rate=rate, company=True)
    assert seconds < 1.6 * 256 * MIB / rate
    assert subject.size < 1.4 * rate * 0.05


def test_a_medium_reply_needs_no_refill(download):
    assert download(Budget(64 * MIB), 2 * MIB, trip=0.05, rate=1e9)[1] < 0.05


def test_idle_channels_leave_half_the_budget_for_a_download(download):
    budget = Budget(64 * MIB)
    idle = [Window(budget, SimpleNamespace(writes=0)) for _ in range(10_000)]
    assert idle[-1].size == FLOOR and budget.free >= 32 * MIB
    subject, _ = download(budget, 64 * MIB, trip=0.05, rate=400e6)
    assert subject.size > 8 * MIB
    for each in (*idle, subject, subject):
        each.release()
    assert budget.free == budget.total


def test_a_spent_budget_leaves_the_floor(download):
    assert download(Budget(0), 4 * MIB, trip=0.05, rate=400e6)[0].size == FLOOR
