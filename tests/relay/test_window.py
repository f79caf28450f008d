"""The window rule, against a model of a path, so that nothing depends on this machine's speed."""

from collections import deque
from types import SimpleNamespace

import pytest

from tunnelkit.relay import budget as budget_module
from tunnelkit.relay import window as window_module
from tunnelkit.relay.budget import FLOOR, OVERCOMMIT, START, Budget
from tunnelkit.relay.share import Share
from tunnelkit.relay.window import Window

MIB = 1 << 20
PACKET = 32768


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    clock = SimpleNamespace(now=1000.0, monotonic=lambda: clock.now)
    for module in (budget_module, window_module):
        monkeypatch.setattr(module, "time", clock)
    return clock


def link_gauge(allowance, is_congested=False):
    return SimpleNamespace(allowance=allowance, confirmed=0, is_congested=lambda now: is_congested)


def opened(budget, link=None, grant=lambda size: None, gauge=None):
    """Without a `gauge`, the link has shown that it carries any amount."""
    window = Window(budget, link or SimpleNamespace(round_trip=0.05, writes=0), Share(gauge or link_gauge(1 << 40)))
    window.grant = grant
    return window


@pytest.fixture
def download(clock):
    def run(budget, size, trip, rate, company=False):
        """Drain `size` bytes over a path of this round trip and rate. Returns the window and the time taken."""
        began, grants, link = clock.now, deque(), SimpleNamespace(round_trip=trip, writes=0)
        subject = opened(budget, link, lambda size: grants.append((clock.now + trip, size)))
        credit = subject.size
        while size > 0:
            while not credit or (grants and grants[0][0] <= clock.now):
                due, granted = grants.popleft()
                clock.now, credit = max(clock.now, due), credit + granted
            sent = min(credit, PACKET)
            clock.now, credit, size = clock.now + sent / rate, credit - sent, size - sent
            link.writes += company
            subject.received(sent)
            subject.drained(sent)
            assert credit + sum(granted for _, granted in grants) <= subject.size
            assert budget.extra_credit <= OVERCOMMIT * budget.total
        return subject, clock.now - began

    return run


def test_a_long_fast_path_is_filled(download):
    _, seconds = download(Budget(64 * MIB), 256 * MIB, trip=0.05, rate=400e6)
    assert seconds < 1.4 * 256 * MIB / 400e6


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


@pytest.mark.parametrize(("pooled", "most_slowing"), [(10, 1.15), (20, 1.6), (300, None)])
def test_an_idle_pool_costs_a_download_little_and_never_leaves_it_less_than_ssh(download, pooled, most_slowing):
    path, budget = {"trip": 0.05, "rate": 90e6}, Budget(64 * MIB)
    _, alone = download(Budget(64 * MIB), 64 * MIB, **path)
    pool = [download(budget, 16 * MIB, **path)[0] for _ in range(pooled)]
    subject, seconds = download(budget, 64 * MIB, **path)
    assert subject.size >= START and seconds <= 64 * MIB / (START - 512 * 1024) * 0.05
    assert most_slowing is None or seconds < most_slowing * alone
    assert download(budget, MIB, **path)[1] < 0.05  # a medium reply still takes one round trip

    # The worst case: all wake at once, and no reader takes a byte.
    assert sum(window.size for window in pool) <= pooled * START + OVERCOMMIT * budget.total


def test_stalled_readers_hold_the_budget_and_the_floor_however_long_they_stall(clock):
    budget, stalled = Budget(64 * MIB), []
    for _ in range(1000):
        stalled.append(window := opened(budget))
        window.received(window.size)
        clock.now += 1
    assert sum(window.buffered for window in stalled) <= 1000 * FLOOR + budget.total
    for window in (*stalled, stalled[0]):
        window.release()
    assert (budget.charged, budget.extra_credit, budget.busy) == (0, 0, set())


def test_a_burst_of_new_channels_shares_the_budget_and_an_idle_one_is_charged_again_when_it_wakes(clock):
    budget = Budget(64 * MIB)
    burst = [opened(budget) for _ in range(10_000)]
    assert (burst[0].size, burst[-1].size) == (START, FLOOR) and budget.charged <= budget.total
    clock.now += 1
    assert (budget.opening_size(), budget.charged) == (START, 0)
    burst[0].received(1)
    assert budget.charged == START - FLOOR


def test_a_spent_budget_leaves_the_floor(download):
    assert download(Budget(0), 4 * MIB, trip=0.05, rate=400e6)[0].size == FLOOR


def test_windows_come_to_share_a_narrow_link_evenly_and_get_their_size_back_when_it_widens(clock):
    budget, gauge = Budget(64 * MIB), link_gauge(MIB, is_congested=True)
    windows = [opened(budget, gauge=gauge)]
    gauge.allowance = 100_000
    windows += [opened(budget, gauge=gauge) for _ in range(3)]
    assert [window.size for window in windows] == [MIB, *3 * [gauge.allowance]]

    def deliver(rounds):
        for _ in range(rounds):
            clock.now += 0.02
            for window in windows:
                gauge.confirmed += (size := window.size // 8)
                window.received(size)
                window.drained(size)
        return [window.size for window in windows]

    sizes = deliver(1000)
    assert sum(sizes) < 1.5 * gauge.allowance and min(sizes) > max(sizes) / 2 and budget.charged == 0
    gauge.allowance = 64 * MIB
    assert min(deliver(100)) >= MIB


def test_in_a_pool_that_is_used_in_turn_every_reply_fits_its_window(clock):
    budget, gauge = Budget(64 * MIB), link_gauge(3 * FLOOR)
    pool = [opened(budget, gauge=gauge) for _ in range(20)]
    for turn, window in enumerate(5 * pool):
        clock.now += 0.06
        assert window.size >= FLOOR or turn < len(pool)
        for _ in range(FLOOR // PACKET):
            gauge.confirmed += PACKET
            window.received(PACKET)
            window.drained(PACKET)


def test_a_crowd_of_new_channels_asks_for_far_less_than_an_allowance_each():
    budget, gauge = Budget(64 * MIB), link_gauge(FLOOR)
    crowd = [opened(budget, gauge=gauge) for _ in range(1000)]
    assert crowd[0].size == gauge.allowance and sum(window.size for window in crowd) < 100 * gauge.allowance


def test_a_download_among_stalled_readers_soon_has_the_whole_link(clock):
    budget, gauge = Budget(1 << 40), link_gauge(MIB, is_congested=True)
    for _ in range(1000):
        opened(budget, gauge=gauge).received(1)
    window = opened(budget, gauge=gauge)
    for _ in range(10):
        clock.now += 0.05
        gauge.confirmed += (size := window.size)
        window.received(size)
        window.drained(size)
    assert window.size == gauge.allowance


def test_a_window_counts_credit_that_the_sender_was_given_before_it_was_made():
    grants = []
    window = opened(Budget(64 * MIB), grant=grants.append, gauge=link_gauge(10_000))
    window.open_with(FLOOR)
    assert (window.size, grants) == (FLOOR, [])
