"""When a keeper dials, against a scripted gateway and on a clock that jumps, so that nothing waits or is timed."""

import asyncio
import contextlib
import itertools
import math
import selectors
from types import SimpleNamespace

import pytest

from tunnelkit import AuthError, GatewayError, HostKeyError
from tunnelkit.links.pool import LinkPool
from tunnelkit.links.retry import backoff
from tunnelkit.runtime.tasks import TaskScope
from tunnelkit.ssh.login.login import LoginRefused

DOWN = GatewayError("It is down.")


class JumpingSelector(selectors.SelectSelector):
    now = 0.0

    def select(self, timeout=None):
        assert timeout is not None, "nothing is left to happen"
        self.now += timeout
        return []


class JumpingLoop(asyncio.SelectorEventLoop):
    def __init__(self):
        super().__init__(selector := JumpingSelector())
        self.time = lambda: selector.now


@pytest.fixture(autouse=True)
def no_probes(monkeypatch):
    """The scripted links have no wire to watch, so a test sets `is_silent` itself."""
    monkeypatch.setattr("tunnelkit.links.silence.SilenceWatch.run", lambda self: asyncio.sleep(0))


class Link:
    is_dead = is_silent = is_retired = fell_silent = was_lost = False
    channels, error, wire = 1, GatewayError("It was lost."), SimpleNamespace(sent=0)

    def __init__(self, life, hop):
        self.life, self.hop = life, hop

    async def keep_alive(self):
        await asyncio.sleep(self.life)
        self.is_dead = True

    async def aclose(self):
        self.is_dead = True


class Gateway:
    """Each dial gives the next of `script`: an error, or a link that lives so many seconds. The last one repeats.

    A dial takes `distance` seconds to reach the host key, and then `login` seconds with the turn.
    """

    needs_person = False

    def __init__(self, *script, keys_change_at=None, distance=0, login=0, name="gateway"):
        self.script, self.keys_change_at = itertools.chain(script, itertools.repeat(script[-1])), keys_change_at
        self.distance, self.login, self.hop = distance, login, SimpleNamespace(label=name)
        self.dials, self.logins = [], []

    @property
    def gaps(self):
        return [later - earlier for earlier, later in itertools.pairwise(self.dials)]

    async def dial(self, turns, unattended=False):
        self.dials.append(now())
        assert len(self.dials) < 10_000, "it dials without a pause"
        outcome = next(self.script)
        await asyncio.sleep(self.distance)
        if outcome is not DOWN:
            await turns.take(self)
            self.logins.append(now())
            await asyncio.sleep(self.login)
        if isinstance(outcome, Exception):
            turns.give_back(self)
            raise outcome
        return Link(outcome, self.hop)

    async def keys_have_changed(self):
        return self.keys_change_at is not None and now() >= self.keys_change_at


def now():
    return asyncio.get_running_loop().time()


def keep(gateways, seconds, retries=0, client_at=None, silent_at=None, on_demand=False, hold=None):
    """Keep a link for so long. A client that comes at `client_at` is held for `hold`, or to the end."""

    async def client(pool):
        for time in client_at if isinstance(client_at, list) else [client_at]:
            await asyncio.sleep(time - now())
            with contextlib.suppress(GatewayError):
                await pool.acquire(seconds + 1 if hold is None else time + hold)

    def silence(pool):
        pool.links[0].is_silent = True
        pool.keeper.tell(None)

    async def main():
        pool = LinkPool(TaskScope(), lambda change: None, on_demand)
        held = client_at is not None and asyncio.create_task(client(pool))
        if silent_at is not None:
            asyncio.get_running_loop().call_later(silent_at, silence, pool)
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(pool.keep(gateways if isinstance(gateways, list) else [gateways], retries), seconds)
        return held

    with asyncio.Runner(loop_factory=JumpingLoop) as runner:
        runner.run(main())
    return gateways


@pytest.mark.parametrize("retries", [0, 1, 4])
def test_the_first_connection_is_tried_exactly_so_often_and_at_least_a_second_apart(retries):
    gateway = Gateway(DOWN)
    with pytest.raises(GatewayError, match="down"):
        keep(gateway, 1000, retries)
    assert len(gateway.dials) == retries + 1
    assert all(0.999 <= gap <= 5 for gap in gateway.gaps)


@pytest.mark.parametrize("error", [AuthError("No."), HostKeyError("No.")])
def test_retries_are_not_spent_on_a_first_login_or_host_key_that_is_refused(error):
    gateway = Gateway(error)
    with pytest.raises(type(error)):
        keep(gateway, 1000, retries=5)
    assert len(gateway.dials) == 1


def test_later_connections_are_retried_for_ever_and_the_backoff_levels_off():
    gaps = keep(Gateway(10, DOWN), 1000).gaps
    assert gaps[0] == 10 and gaps[1] <= 0.1  # the first redial comes at once
    assert len(gaps) > 190 and all(2.5 <= gap <= 5 for gap in gaps[10:])


def test_links_that_die_young_are_damped_like_failed_dials():
    gaps = keep(Gateway(0.5), 200).gaps
    assert all(gap >= 3 for gap in gaps[10:]) and len(gaps) > 30


def test_a_link_that_lasted_resets_the_backoff():
    gaps = keep(Gateway(10, *[DOWN] * 10, 1.5, DOWN), 100).gaps
    assert gaps[10] >= 2.5 and gaps[11] == pytest.approx(1.5) and gaps[12] <= 0.1


def test_a_held_client_hastens_the_redial_but_does_not_make_it_a_busy_loop():
    gateway = keep(Gateway(10, DOWN), 200, client_at=100)
    before, during = ([time for time in gateway.dials if start <= time < start + 40] for start in (60, 100))
    assert len(before) <= 17 and during[0] <= 101
    assert all(0.5 <= later - earlier <= 1 for earlier, later in itertools.pairwise(during))
    assert len(during) >= 39


def test_a_rejected_key_waits_for_a_change_or_ten_minutes_even_with_a_client_held():
    assert keep(Gateway(10, AuthError("No.")), 1300, client_at=20).gaps == pytest.approx([10, 600, 600])
    assert keep(Gateway(10, AuthError("No."), 1000, keys_change_at=50), 100).dials == pytest.approx([0, 10, 50])


@pytest.mark.parametrize("error", [LoginRefused("No."), HostKeyError("No.")])
def test_a_refused_password_or_host_key_is_never_tried_again(error):
    gateway = Gateway(10, error)
    with pytest.raises(type(error)):
        keep(gateway, 1000)
    assert len(gateway.dials) == 2


def test_the_backoff_is_jittered():
    assert len(set(itertools.islice(backoff(), 10, 40))) > 1


def test_retries_may_be_for_ever():
    assert len(keep(Gateway(DOWN), 1000, math.inf).dials) > 190


@pytest.mark.parametrize(("distance", "start"), [(0, 0), (10, 1)], ids=["refused", "silent"])
def test_a_dead_first_gateway_costs_at_most_the_stagger(distance, start):
    first, second, third = keep([Gateway(DOWN, distance=distance), Gateway(1000), Gateway(1000)], 100)
    assert (first.dials, second.dials, third.dials) == ([0], [start], [])


def test_no_other_gateway_is_dialled_or_logged_in_to_while_a_person_is_waited_for():
    assert keep([Gateway(1000, login=30), Gateway(1000)], 100)[1].dials == []
    first, second = keep([Gateway(1000, distance=1.5, login=30), Gateway(1000, distance=1)], 100)
    assert (first.logins, second.dials, second.logins) == ([1.5], [1], [])
    _, second = keep([Gateway(LoginRefused("No."), distance=1.5, login=30), Gateway(1000, distance=1)], 100)
    assert second.logins == [31.5]


def test_the_tunnel_stays_with_the_gateway_that_works():
    first, second = keep([Gateway(DOWN, 1000), Gateway(10, 10, DOWN)], 100)
    assert (first.dials, second.dials) == ([0, 20], [0, 10, 20])


def test_each_gateway_has_its_own_retries_so_a_silent_one_holds_up_no_other():
    _, second = keep([Gateway(DOWN, distance=10), Gateway(10, DOWN)], 100, client_at=20)
    assert max(second.gaps[-30:]) <= 1


def test_only_what_is_final_takes_a_gateway_out_and_the_last_error_has_every_cause(caplog):
    changed, rejecting = Gateway(HostKeyError("Changed."), name="a"), Gateway(AuthError("No key."), name="b")
    keep([changed, rejecting, Gateway(10, DOWN)], 700)
    assert (changed.dials, rejecting.dials) == ([0], [0, 600])
    assert [record.getMessage() for record in caplog.records if record.levelname == "ERROR"] == [
        "Changed.\nThat gateway is not tried again."
    ]
    with pytest.raises(HostKeyError, match=r"\na: Changed\.\nc: Wrong\.$"):
        keep([Gateway(HostKeyError("Changed."), name="a"), Gateway(10, LoginRefused("Wrong."), name="c")], 100)


def test_dials_beside_a_silent_link_come_three_at_once_and_then_one_in_five_seconds():
    assert keep(Gateway(1000, DOWN), 26, silent_at=10).dials == pytest.approx([0, 10, 11, 12, 15, 20, 25])


def test_none_is_made_after_a_login_that_needed_a_person_or_repeated_after_a_refusal():
    attended = Gateway(1000)
    attended.needs_person = True
    assert [each.dials for each in keep([attended, Gateway(1000)], 100, silent_at=10)] == [[0], []]
    assert keep(Gateway(90, LoginRefused("No."), 1000), 100, silent_at=10).dials == [0, 10, 90]


@pytest.mark.parametrize("hold", [0, 30])
def test_on_demand_it_dials_only_while_a_client_waits(hold):
    assert keep(Gateway(DOWN), 100, on_demand=True).dials == []
    dials = keep(Gateway(DOWN), 1000, client_at=10, hold=hold, on_demand=True).dials
    assert dials[0] == 10 and dials[-1] <= 10 + hold and len(dials) > hold
    assert keep(Gateway(5), 100, client_at=10, hold=hold, on_demand=True).dials == [10]


def test_on_demand_a_later_client_gets_every_gateway_back_into_the_race():
    first, _ = keep([Gateway(DOWN), Gateway(DOWN, distance=100)], 50, client_at=[1, 20], hold=2, on_demand=True)
    assert any(20 <= time <= 22 for time in first.dials) and not any(5 < time < 20 for time in first.dials)
