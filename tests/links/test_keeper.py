"""When a keeper dials, against a scripted gateway and on a clock that jumps, so that nothing waits or is timed."""

import asyncio
import contextlib
import itertools
import selectors

import pytest

from tunnelkit import AuthError, GatewayError, HostKeyError
from tunnelkit.links.pool import LinkPool
from tunnelkit.links.retry import backoff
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


class Link:
    is_dead, channels, error = False, 0, GatewayError("It was lost.")

    def __init__(self, life):
        self.life = life

    async def keep_alive(self):
        await asyncio.sleep(self.life)
        self.is_dead = True

    async def aclose(self):
        self.is_dead = True


class Gateway:
    """Each dial gives the next of `script`: an error, or a link that lives so many seconds. The last one repeats."""

    def __init__(self, *script, keys_change_at=None):
        self.script, self.keys_change_at = itertools.chain(script, itertools.repeat(script[-1])), keys_change_at
        self.dials = []

    @property
    def gaps(self):
        return [later - earlier for earlier, later in itertools.pairwise(self.dials)]

    async def dial(self):
        self.dials.append(asyncio.get_running_loop().time())
        assert len(self.dials) < 10_000, "it dials without a pause"
        if isinstance(outcome := next(self.script), Exception):
            raise outcome
        return Link(outcome)

    async def keys_have_changed(self):
        return self.keys_change_at is not None and asyncio.get_running_loop().time() >= self.keys_change_at


def keep(gateway, seconds, retries=0, client_at=None):
    """Keep a link for so long. A client that comes at `client_at` is held to the end."""

    async def client(pool):
        await asyncio.sleep(client_at)
        await pool.acquire(seconds + 1)

    async def main():
        pool = LinkPool(lambda message: None)
        held = client_at is not None and asyncio.create_task(client(pool))
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(pool.keep(gateway, retries), seconds)
        return held

    with asyncio.Runner(loop_factory=JumpingLoop) as runner:
        runner.run(main())
    return gateway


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
