"""Gateways that follow a script, on a clock that jumps. All above one try at one hop is the real code."""

import asyncio
import contextlib
import contextvars
import itertools
import math
import os
import selectors
from collections import defaultdict
from types import SimpleNamespace

import pytest

from tunnelkit import GatewayError, TunnelError
from tunnelkit.config.sources import make_plan
from tunnelkit.config.state_folder import state_folder
from tunnelkit.links.pool import LinkPool
from tunnelkit.links.silence import SilenceWatch
from tunnelkit.runtime.tasks import TaskScope
from tunnelkit.ssh import contact, gateway, journal, pace
from tunnelkit.ssh.chain import plan_chain
from tunnelkit.ssh.login.keyring import KeyReads

DOWN = GatewayError("It is down.")
DROPPED = GatewayError("It hung up before its greeting.")
NO_ROUTE = GatewayError("There is no route to it.")
_REACHES = {DOWN: contact.Reach.UNANSWERED, DROPPED: contact.Reach.DROPPED, NO_ROUTE: contact.Reach.NOTHING_SENT}
_names = (f"gateway{number}" for number in itertools.count())
_gateways = {}
_crashes = []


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


def now():
    return asyncio.get_running_loop().time()


def about(*seconds):
    """Equal to these times, give or take the jitter."""
    return pytest.approx(list(seconds), rel=0.07, abs=0.03)


@pytest.fixture(autouse=True)
def scripted(monkeypatch):
    async def have_changed(reads):
        return any(now() >= each.keys_change_at for each in _gateways.values())

    monkeypatch.setattr(pace, "monotonic", now)
    monkeypatch.setattr(contact, "monotonic", now)
    monkeypatch.setattr(pace, "wall_clock", now)
    monkeypatch.setattr(journal, "state_anchor", lambda: "/nonexistent")  # Only `apart` makes a state folder.
    monkeypatch.setattr(gateway, "_reach", lambda hop, attempt: _gateways[id(hop)].reach(*attempt.args[-2:]))
    monkeypatch.setattr(KeyReads, "have_changed", have_changed)
    monkeypatch.setattr(SilenceWatch, "run", lambda self: asyncio.sleep(0))  # A test sets `is_silent` itself.
    yield
    _gateways.clear()
    assert not _crashes, _crashes.pop()


class Link:
    is_dead = is_silent = is_retired = fell_silent = was_lost = False
    channels, last_opened_at, error, wire = 1, 0, GatewayError("It was lost."), SimpleNamespace(sent=0)

    def __init__(self, life, hop):
        self.life, self.hop = life, hop

    async def keep_alive(self):
        await asyncio.sleep(self.life)
        self.is_dead = self.was_lost = True

    async def aclose(self):
        self.is_dead = True
        self.on_close(self)


class Gateway(gateway.Gateway):
    """Each dial gives the next of `script`: an error, a link that lives so many seconds, or a function that says which.

    The last one repeats. A dial takes `distance` seconds to reach the host key, and then `login` seconds with the
    turn. Gateways with the same `name` are the same host, as different tunnels see it.
    """

    needs_person = False

    def __init__(self, *script, keys_change_at=math.inf, distance=0, login=0, name=None, needs_person=False, user="me"):
        name = name or next(_names)
        super().__init__(plan_chain(make_plan(name, (), {"ssh_config": "none", "user": user}), name))
        self.script, self.keys_change_at = itertools.chain(script, itertools.repeat(script[-1])), keys_change_at
        self.distance, self.login, self.needs_person = distance, login, needs_person
        self.dials, self.logins, self.links = [], [], []
        _gateways[id(self.hop)] = self

    @property
    def gaps(self):
        return [later - earlier for earlier, later in itertools.pairwise(self.dials)]

    async def reach(self, permit, turns):
        self.dials.append(now())
        assert len(self.dials) < 10_000, "it dials without a pause"
        outcome = next(self.script)
        outcome = outcome() if callable(outcome) else outcome
        permit.contact.begin()
        permit.contact.reach = _REACHES.get(outcome, contact.Reach.GREETED)
        await asyncio.sleep(self.distance)
        if outcome not in _REACHES:
            await turns.take(self)
            self.logins.append(now())
            await asyncio.sleep(self.login)
        if isinstance(outcome, Exception):
            turns.give_back(self)
            raise outcome
        self.links.append(Link(outcome, self.hop))  # The pace refers to a link only weakly.
        return SimpleNamespace(link=self.links[-1])


async def tunnel(
    gateways, seconds, retries=0, *, start_at=0, client_at=None, silent_at=None, hold=math.inf, **settings
):
    """Keep links until `seconds`. A client that comes at `client_at` is held for `hold`. `stay` wants that gateway."""

    async def client():
        for time in client_at if isinstance(client_at, list) else [client_at]:
            await asyncio.sleep(time - now())
            with contextlib.suppress(GatewayError):
                await pool.acquire(time + hold)

    def silence():
        pool.links[0].is_silent = True
        pool.tell()

    await asyncio.sleep(start_at)
    stay, on_change = settings.pop("stay", None), settings.pop("on_change", lambda change: None)
    pool = LinkPool(TaskScope(_crashes.append), on_change, **settings)
    jobs = TaskScope(_crashes.append)
    if client_at is not None:
        jobs.spawn(client)
    if stay is not None:
        jobs.spawn(pool.stay_with, stay)
    if silent_at is not None:
        asyncio.get_running_loop().call_at(silent_at, silence)
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout_at(seconds):
            await pool.keep(gateways if isinstance(gateways, list) else [gateways], retries)
    jobs.cancel()
    return len(pool.links)


def together(*tunnels):
    """Run tunnels in one process. Returns for each the error that ended it, or how many links it had at the end."""

    async def main():
        return await asyncio.gather(*tunnels, return_exceptions=True)

    pace.forget_all()
    with asyncio.Runner(loop_factory=JumpingLoop) as runner:
        outcomes = runner.run(main())
    for outcome in outcomes:
        if not isinstance(outcome, int | TunnelError):
            raise outcome
    return outcomes


class PerProcess:
    """Stands for one of the pace's globals, of which each tunnel of `apart` has its own."""

    def __init__(self):
        self.own = contextvars.ContextVar("own")

    def __getattr__(self, name):
        return getattr(self.own.get(), name)

    def __getitem__(self, key):
        return self.own.get()[key]

    def __delitem__(self, key):
        del self.own.get()[key]


def apart(*tunnels):
    """Like `together`, but each tunnel is as if in a process of its own. They share only the real journal."""
    records, journals = PerProcess(), PerProcess()

    async def process(tunnel):
        records.own.set(defaultdict(pace._HostRecord))  # noqa: SLF001
        journals.own.set(journal.Journal())
        return await tunnel

    os.makedirs(state_folder(), exist_ok=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pace, "forget_all", lambda: None)
        patch.setattr(pace, "_records", records)
        patch.setattr(pace, "_journal", journals)
        return together(*map(process, tunnels))


def keep(gateways, *arguments, **options):
    """Run one `tunnel`, and return its gateways or raise its error."""
    [outcome] = together(tunnel(gateways, *arguments, **options))
    if isinstance(outcome, TunnelError):
        raise outcome
    return gateways
