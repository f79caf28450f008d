"""The pace of all dials to one host, against models of its defences. test_defences.py has the real ones."""

import asyncio
import math

import pytest

from tests.lab.scripted import DOWN, DROPPED, NO_ROUTE, Gateway, about, apart, keep, now, scripted, together, tunnel  # noqa: F401
from tunnelkit import AuthError, GatewayError, HostKeyError
from tunnelkit.ssh import pace

REJECTED = AuthError("No.")
FOR_GOOD = 10_000


class Limited:
    """A host behind `ufw limit`, whose sshd is down for `length` seconds from `start`. It is a step of a script."""

    def __init__(self, start=math.inf, length=0):
        self.start, self.end = start, start + length
        self.counted, self.refused, self.logins = [], [], []

    def __call__(self):
        self.counted.append(now())
        if sum(time > now() - 30 for time in self.counted) >= 6:
            self.counted.append(now())
            self.refused.append(now())
            return DOWN
        if self.start <= now() < self.end:
            return DOWN
        self.logins.append(now())
        return min(self.start - now(), FOR_GOOD) if now() < self.start else FOR_GOOD


def entries(count, *script, **options):
    return [Gateway(*script, name="shared", **options) for _ in range(count)]


def all_dials(gateways):
    return sorted(time for each in gateways for time in each.dials)


@pytest.mark.parametrize("start", [2, 100], ids=["just after the login", "later"])
@pytest.mark.parametrize("length", [0, 1, 2, 4, 6, 8, 15, 20, 30, 45, 70, 200, 500])
def test_no_outage_ends_in_a_lock_out(start, length):
    host = Limited(start, length)
    keep(Gateway(host), start + length + 70, client_at=start)
    delay = host.logins[1] - host.end
    assert delay <= (4 if length < 7 else 25 if length < 80 else 55)
    assert len(host.refused) <= (start < 30)


@pytest.mark.parametrize(("count", "links"), [(1, 4), (2, 1), (8, 1), (2, 4)])
def test_several_tunnels_and_links_cost_no_more_failures_than_one(count, links):
    host = Limited(100, 4)
    outcomes = together(*(tunnel(each, 180, links=links) for each in entries(count, host, distance=0.05)))
    assert outcomes == [links] * count
    assert len([time for time in host.counted if 100 <= time < 104]) == 3
    assert min(time for time in host.logins if time > 100) < 108


@pytest.mark.no_cover
@pytest.mark.parametrize("by_others", [0, 2, 4], ids="{} earlier connections".format)
def test_a_crowd_that_meets_the_firewall_keeps_quiet_until_it_relents(by_others):
    host = Limited()
    host.counted = [-1] * by_others
    # Logins take different times, so that a refusal comes while earlier dials are still under way.
    crowd = [Gateway(host, name="shared", distance=0.05, login=number % 4 / 5) for number in range(24)]
    assert together(*(tunnel(each, 220) for each in crowd)) == [1] * 24
    assert len(host.refused) < 2 * len(crowd)


def test_a_host_that_has_stopped_listening_fails_a_new_tunnel_at_once():
    running, new = Gateway(FOR_GOOD, name="shared"), Gateway(DOWN, name="shared")
    assert isinstance(together(tunnel(running, 100), tunnel(new, 100, start_at=50))[1], GatewayError)
    assert new.dials == [50]


def test_a_lock_out_that_another_program_caused_ends():
    host = Limited(10, 0)
    host.counted = [9] * 20
    keep(Gateway(10, host), 70)
    assert host.logins


@pytest.mark.parametrize("count", [2, 4])
def test_a_lock_out_that_several_machines_keep_up_ends(count):
    host = Limited(100, 4)
    machines = [Gateway(100, host) for _ in range(count)]  # Under names of their own they share no memory.
    assert together(*(tunnel(each, 300) for each in machines)) == [1] * count


@pytest.mark.no_cover
@pytest.mark.parametrize("count", [2, 3, 8])
@pytest.mark.parametrize("length", [0, 4, 20, 200])
def test_several_processes_cost_no_more_failures_than_one(count, length):
    host, crowd = Limited(200, length), range(count)
    processes = [tunnel(Gateway(host, name="shared", distance=0.05), 350 + length, start_at=11 * n) for n in crowd]
    assert apart(*processes) == [1] * count
    assert min(time for time in host.logins if time >= 200) - host.end <= (4 if length < 7 else 55)
    assert len([time for time in host.counted if 200 <= time < min(host.end, 204)]) <= 3


def test_processes_that_start_one_after_another_wait_for_the_firewall():
    host = Limited()
    starts = [0, 1, 2, 3, 4, 5, 38, 39]
    assert apart(*(tunnel(Gateway(host, name="shared"), 60, start_at=at) for at in starts)) == [1] * 8
    assert host.refused == [5]


def test_a_link_that_another_process_has_closed_does_not_make_a_host_seem_busy():
    gone, new = Gateway(1, DOWN, name="shared"), Gateway(DOWN, name="shared")
    assert isinstance(apart(tunnel(gone, 50), tunnel(new, 50, start_at=10))[1], GatewayError)
    assert new.dials == [10]


@pytest.mark.parametrize("trouble", [DOWN, REJECTED])
def test_a_first_dial_neither_waits_for_another_process_nor_gets_its_error(trouble):
    old, new = Gateway(10, *[trouble] * 5, FOR_GOOD, name="shared", distance=1), Gateway(FOR_GOOD, name="shared")
    assert apart(tunnel(old, 13), tunnel(new, 13, start_at=11.5))[1] == 1
    assert new.dials == [11.5]


def test_processes_share_a_rejection_and_each_notices_new_keys():
    def login():
        return 10 - now() if now() < 10 else REJECTED if now() < 100 else FOR_GOOD

    crowd = entries(6, login, distance=0.1, keys_change_at=100)
    assert apart(tunnel(crowd[0], 50), *(tunnel(each, 105) for each in crowd[1:]))[1:] == [1] * 5
    assert len([time for time in all_dials(crowd) if 10 <= time < 100]) == 1


def test_processes_replace_their_cut_links_a_few_at_a_time():
    crowd = entries(9, 9, FOR_GOOD, distance=1)
    apart(*(tunnel(each, 20) for each in crowd))
    assert all_dials(crowd) == about(*[0] * 9, 10, 11, 11, 11, 11, 12, 12, 12, 12)


def test_a_crowd_follows_its_first_login_a_few_at_a_time():
    crowd = entries(9, FOR_GOOD, distance=1)
    together(*(tunnel(each, 10) for each in crowd))
    assert all_dials(crowd) == about(0, 1, 1, 1, 1, 2, 2, 2, 2)


def test_a_login_that_waits_for_a_person_holds_up_others_only_briefly():
    waiting, other = Gateway(FOR_GOOD, login=100, name="shared"), Gateway(FOR_GOOD, name="shared", user="other")
    together(tunnel(waiting, 10), tunnel(other, 10))
    assert other.dials == about(3)


@pytest.mark.parametrize("error", [REJECTED, HostKeyError("No."), DOWN])
def test_a_crowd_shares_the_failure_of_its_first_dial(error):
    crowd = entries(24, error, distance=0.1)
    assert [type(each) for each in together(*(tunnel(each, 100) for each in crowd))] == [type(error)] * 24
    assert all_dials(crowd) == [0]


def test_a_crowd_spends_its_retries_together():
    crowd = entries(24, DOWN, distance=0.1)
    assert all(isinstance(each, GatewayError) for each in together(*(tunnel(each, 100, 3) for each in crowd)))
    assert len(all_dials(crowd)) <= 5


def test_one_cut_in_mid_login_fails_only_its_own_tunnel():
    crowd = entries(1, GatewayError("It was cut."), distance=0.1) + entries(3, FOR_GOOD)
    assert together(*(tunnel(each, 10) for each in crowd))[1:] == [1, 1, 1]


def test_a_rejection_neither_fails_nor_delays_another_credential():
    wrong, right = Gateway(REJECTED, name="shared", distance=0.1), Gateway(FOR_GOOD, name="shared", user="other")
    assert together(tunnel(wrong, 10), tunnel(right, 10))[1] == 1
    assert right.dials == about(0.1)


def test_many_wrong_credentials_stay_under_the_penalty_threshold():
    crowd = [Gateway(REJECTED, name="shared", user=f"user{number}") for number in range(8)]
    together(*(tunnel(each, 100) for each in crowd))
    assert all_dials(crowd) == about(0, 0, 0, 5, 10, 15, 20, 25)


def test_a_new_tunnel_tries_a_rejected_login_anew_and_its_success_wakes_the_others():
    running, new = Gateway(10, REJECTED, FOR_GOOD, name="shared"), Gateway(FOR_GOOD, name="shared")
    assert together(tunnel(running, 60), tunnel(new, 60, start_at=50)) == [1, 1]
    assert (new.dials, running.dials) == ([50], about(0, 10, 51))


def test_a_connection_that_is_dropped_before_the_greeting_is_tried_again_but_not_for_ever():
    assert keep(Gateway(DROPPED, DROPPED, FOR_GOOD), 100).gaps == about(1, 2)
    gateway = Gateway(DROPPED)
    with pytest.raises(GatewayError, match="greeting"):
        keep(gateway, 100)
    assert gateway.gaps == about(1, 2, 4)


def test_a_dial_that_sent_nothing_is_free():
    assert keep(Gateway(10, *[NO_ROUTE] * 20, DOWN), 34).gaps == about(10, *[1] * 20, 1, 2)


@pytest.mark.parametrize("change", ["wake", "network"])
def test_the_waits_start_afresh_after(change, monkeypatch):
    if change == "wake":
        monkeypatch.setattr(pace, "wall_clock", lambda: now() + 3600 * (now() > 20))
    else:
        monkeypatch.setattr(pace.Contact, "sources", lambda self: [now() > 20])
    gateway = keep(Gateway(10, DOWN), 25)
    assert 20 <= gateway.dials[5] <= 20.3 and gateway.gaps[5:] == about(1, 2)


def test_a_further_link_that_is_refused_is_paced_and_fails_nothing():
    gateway = Gateway(FOR_GOOD, DOWN)
    assert together(tunnel(gateway, 25, links=3)) == [1]
    assert gateway.gaps == about(0, 1, 2, 4, 12)


def test_a_gateway_that_connections_wait_for_is_dialled_once_in_a_double_outage():
    first = Gateway(10, lambda: DOWN if now() < 25 else FOR_GOOD, login=5)
    second = Gateway(5, DOWN)
    together(tunnel([first, second], 100, stay=first))
    assert len(first.logins) == 2


def test_a_dial_that_is_cancelled_gives_up_its_place():
    async def cancelled():
        await asyncio.wait([asyncio.create_task(tunnel(Gateway(1, name="shared", distance=50), 1))])
        return 0

    other = Gateway(FOR_GOOD, name="shared")
    together(cancelled(), tunnel(other, 10, start_at=0.5))
    assert other.dials == about(1)
