"""The one place that decides when this process may dial a host, so that it is never banned for its dials.

Servers defend themselves in three ways, and each has its rule here:

- A firewall limits new connections. `ufw limit` refuses the sixth in 30 s, and counts each one that it refuses twice,
  so a client that retries briskly is locked out for good. After a failure, dials therefore wait longer and longer.
- sshd drops connections while too many have not logged in (MaxStartups). So dials take turns: one goes ahead, and
  once it has logged in the others follow, a few at a time.
- sshd bans an address for failed logins (PerSourcePenalties). So when a dial fails, those that were waiting to do the
  same get its error without trying, and failed logins of any kind are kept under sshd's threshold.

The rules hold across all tunnels, event loops and threads. A dial that was asked for after a failure is delayed by it
but is then really made, so a remembered failure never hides a repair. docs/survival.md has the rules for users.

They hold across the user's processes too, each of which adds the others' dials from the `journal` to its own records.
There is one difference, as a person may be waiting for a tunnel's first dial: of all that other processes have done,
only their debt of failed logins can delay that one.
"""

from __future__ import annotations

import contextlib
import copy
import math
import os
import random
import sys
import threading
import weakref
from collections import defaultdict, deque
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from time import monotonic
from time import time as wall_clock
from typing import TYPE_CHECKING

import anyio

from tunnelkit.config.plan import Plan
from tunnelkit.errors import AuthError, GatewayError, HostKeyError, TunnelError
from tunnelkit.runtime.threads import in_thread
from tunnelkit.ssh.chain import plan_chains
from tunnelkit.ssh.contact import Contact, Reach, Stop, digest, stops
from tunnelkit.ssh.journal import Event, Journal

if TYPE_CHECKING:  # These load asyncssh, which a command that only starts other processes does without.
    from tunnelkit.ssh.link import Link
    from tunnelkit.ssh.login.keyring import KeyReads

WAITS = (1.0, 2.0, 4.0, 12.0)
"""The seconds from one failed dial to the next. The last repeats.

It must exceed 10 s, or a lock-out by `ufw limit` would never end: that firewall lets a connection in only if at most
two were refused in the 30 s before it.
"""

MAX_AT_ONCE = 4
"""How many dials to one host may be under way. sshd's default allows ten, which other clients share."""

_HEAD_START = 3.0
"""The first of several dials holds the others back for at most this many seconds, as it may wait for a person."""

_ABANDONED = 120.0
"""A dial this old stops counting as under way: sshd has hung up on it by then, or its event loop has stopped."""

_FIREWALL_WINDOW = 31.0
_FIREWALL_LIMIT = 6
"""`ufw limit` refuses the sixth connection in 30 s. _FIREWALL_WINDOW is that time with a second's margin."""

# sshd adds up penalties for an address, and bans it once they exceed 15 s. A rejected login costs 5 s, and leaving
# without a login costs 1 s. A dial waits until at most _CREDIT seconds are outstanding.
_CREDIT = 10.0
_REJECTION_COST = 5.0
_HANG_UP_COST = 1.0

_BUSY_TRIES = 3
_BUSY_TRIES_IF_UP = 8
"""A host counts as merely busy for _BUSY_TRIES dropped connections in a row, or this many if we have a link to it."""

_SHORT_LIFE = 1.0
_SHORT_LIFE_IF_SILENT = 5.0
_FREE_SHORT_LIVES = 5
"""How many links in a row may be lost, or fall silent, within seconds of their login and be replaced at once.

After that, the host is taken to hang up on every login, and dials to it wait.
"""

_LONG_OUTAGE = 10
_QUIET_EVERY = 180.0
_QUIET_FOR = 42.0
"""After _LONG_OUTAGE failures, no dial starts in the first _QUIET_FOR of each _QUIET_EVERY seconds of the wall clock.
Other users and machines at this address fall quiet at the same time, which ends a lock-out that they keep up between
them although they share no journal."""

_STREAK_GAP = 120.0
"""Failures that are further apart than this do not count as being in a row."""

_FORGOTTEN = 3600.0
"""The seconds after which a host's logins and failures are dropped from memory."""
_CLOCK_JUMP = 2.0
"""If the wall clock gains this many seconds on the monotonic one, the machine has been asleep."""
_POLL = 0.25
_POLL_IN_QUEUE = 0.01


class GatewayBusy(GatewayError):
    """A host that seems to be up turned a connection away before its greeting. It is worth another try."""


@dataclass(frozen=True)
class _Failure:
    """The latest of `streak` failed dials in a row, which ended at the time `at`.

    If it `is_shared`, dials that were waiting to do the same raise its error without trying. Another process's
    failure has no `error`, as the journal holds none.
    """

    error: TunnelError | None
    stop: Stop
    contact: Contact
    reads: KeyReads | None
    at: float
    streak: int
    is_shared: bool
    is_rejection: bool = False
    """Whether another process's login was rejected."""
    jitter: float = field(default_factory=partial(random.uniform, 1.01, 1.06))

    @property
    def retry_at(self) -> float:
        return self.contact.began_at + _wait(self.streak) * self.jitter if self.streak else -math.inf


class Permit:
    """One dial's permission to connect to each of its hops. Give it to `permitted`, and call `logged_in` after each
    login.

    `reads` records the keys that the dial has read. A dial that gets another's failure also gets that dial's `reads`,
    so that it can tell when the rejected keys have changed. `before` is the permit of the same tunnel's last dial.
    """

    def __init__(self, stops: Sequence[Stop], reads: KeyReads | None, before: Permit | None = None) -> None:
        self.stops = list(stops)
        """The hops that the dial has yet to log in to."""
        self.asked_at = monotonic()
        self.contact = Contact()
        self.reads = reads
        self.error: TunnelError | None = None
        """Why the dial failed, if it has."""
        self.is_first = before is None
        self.last_error: TunnelError | None = before.error if before else None
        self.last_reads: KeyReads | None = before.reads if before else None
        self.name = os.urandom(8).hex()
        """What the journal calls the dial. One with an empty name is kept out of the journal."""

    def logged_in(self, link: Link | None) -> None:
        """Record that the first of the remaining hops has accepted the login, and move on to the next."""
        with _informed():
            stop = self.stops.pop(0)
            _records[stop.host].accept(self, stop, link)
            self.contact = Contact()
            _tell("accepted", self.name, stop)
        if link is not None:
            link.on_close = partial(_link_closed, self.name, stop)


class _HostRecord:
    """What this process knows of the dials to one host. It is used only under `_lock`."""

    def __init__(self) -> None:
        self.under_way: dict[Permit, float] = {}
        self.accepted_at: dict[str, float] = {}
        self.failures: dict[str | None, _Failure] = {}
        """The latest failure of each login, by `Stop.login`. A failure to reach the host at all is under None."""
        self._dialled_at: deque[float] = deque(maxlen=_FIREWALL_LIMIT)
        self._links: weakref.WeakSet[Link] = weakref.WeakSet()
        self._newest: tuple[weakref.ref[Link], float] | None = None
        self._short_lives = 0
        self._rest_until = -math.inf
        self._in_debt_until = -math.inf
        """When the penalties that sshd has charged for our failed logins will have run out."""
        self._surroundings: tuple[object, float] = (None, 0.0)
        """The result of `_surroundings` at the latest failure."""
        self._others_under_way: dict[str, float] = {}
        self._others_links: dict[str, float] = {}
        """When each dial that another process is making began, and when each link that one holds was made.

        A process that is killed reports no end, so both count only for a short while.
        """
        self._settled_at = -math.inf
        """When the latest login or failure happened. News of an earlier one has come too late to matter."""

    @property
    def is_up(self) -> bool:
        """Whether some tunnel has a link to the host that answers."""
        return self._is_up_for_others(monotonic()) or any(not (link.is_dead or link.is_silent) for link in self._links)

    @property
    def is_being_dialled(self) -> bool:
        """Whether a dial is under way that others may be queueing behind."""
        return bool(self.under_way) or any(monotonic() < at + _HEAD_START for at in self._others_under_way.values())

    def due_at(self, permit: Permit, stop: Stop) -> float:
        """Return when the dial may start, unless something changes first."""
        self._start_afresh_if_moved()
        self._judge_newest_link()
        outage, rejection = self._failure_for(permit, None), self._failure_for(permit, stop.login)
        times = [self._rest_until, self._in_debt_until - _CREDIT]
        times += [failure.retry_at for failure in (outage, rejection) if failure]
        if outage and self._is_firewalled(outage):
            times.append(outage.at + _FIREWALL_WINDOW)
        if outage and outage.streak >= _LONG_OUTAGE and monotonic() < outage.at + _STREAK_GAP:
            times.append(monotonic() + _QUIET_FOR - wall_clock() % _QUIET_EVERY)
        # Another process's dial to a host that is silent fails only at its timeout, so it delays the next from now.
        patience = max(_HEAD_START, _wait(outage.streak) if outage else 0)
        others = [at for at in self._others_under_way.values() if not permit.is_first and monotonic() < at + patience]
        if outage and others:
            times.append(max(others) + patience)
        starts = sorted([*self.under_way.values(), *others])
        if starts and (outage or rejection or self.accepted_at.get(stop.login, -math.inf) < permit.asked_at):
            times.append(starts[-1] + _HEAD_START)
        if len(starts) >= MAX_AT_ONCE:
            times.append(starts[-MAX_AT_ONCE] + _ABANDONED)
        return max(times)

    def shared_failure(self, permit: Permit, stop: Stop) -> _Failure | None:
        """Return the failure of a dial that ended while this one waited, and that this one would only repeat.

        Another process's failure comes with this tunnel's own last error, or a plain one for a rejected login.
        """
        for login in (None, stop.login):
            failure = self._failure_for(permit, login)
            if failure is None or not failure.is_shared or failure.at <= permit.asked_at:
                continue
            is_alike = login is None or failure.stop.manner == stop.manner
            if failure.error is not None:
                has_timed_out = isinstance(failure.error.__cause__, TimeoutError)
                if is_alike and not (has_timed_out and stop.connect_timeout > failure.stop.connect_timeout):
                    return failure
            elif is_alike and failure.is_rejection:
                text = f"The {stop.label} rejected the login of another tunnel that has the same user and keys."
                return replace(failure, error=AuthError(text), reads=permit.last_reads)
            elif login is None and type(permit.last_error) is GatewayError:
                return replace(failure, error=permit.last_error, reads=permit.last_reads)
        return None

    def forget_before(self, time: float) -> bool:
        """Drop what is older than `time`, and say whether anything of use is left."""
        self.accepted_at = {login: at for login, at in self.accepted_at.items() if at > time}
        self.failures = {login: failure for login, failure in self.failures.items() if failure.at > time}
        self._others_under_way = {dial: at for dial, at in self._others_under_way.items() if at > time}
        self._others_links = {dial: at for dial, at in self._others_links.items() if at > time}
        return bool(self.accepted_at or self.failures or self.under_way or self._others_under_way or self._links)

    def hear(self, event: Event, at: float) -> None:
        """Record what another process did at the time `at` of our monotonic clock."""
        self._others_under_way.pop(event.dial, None)
        self._others_links.pop(event.dial, None)
        if event.kind == "began":
            self._others_under_way[event.dial] = at
            self._dialled_at.append(at)
        elif event.kind == "accepted":
            self._others_links[event.dial] = at
            if at >= self._settled_at:
                self._note_login(event.login, at)
        elif (reach := _REACHES.get(event.kind)) and at >= self._settled_at:
            stop, contact = Stop(event.host, event.login, event.manner, 0, ""), Contact(reach, at - event.took)
            is_rejection = event.kind == "rejected"
            self._note_failure(contact, is_rejection, at)
            failure = _Failure(None, stop, contact, None, at, event.streak, bool(event.manner), is_rejection)
            self.failures[event.login if reach is Reach.GREETED else None] = failure

    def begin(self, permit: Permit) -> None:
        """Record that a dial starts. A firewall counts it from now, however long it takes to end."""
        self.under_way[permit] = monotonic()
        self._dialled_at.append(monotonic())

    def accept(self, permit: Permit, stop: Stop, link: Link | None) -> None:
        """Record a login, which ends the waits that earlier failures called for."""
        now = monotonic()
        self.under_way.pop(permit, None)
        self._note_login(stop.login, now)
        if link is not None:
            self._links.add(link)
            self._newest = (weakref.ref(link), now)

    def fail(self, permit: Permit, stop: Stop, error: TunnelError) -> TunnelError:
        """Record a failure, and return the error to raise for it."""
        now, contact = monotonic(), permit.contact
        is_free, was_greeted = contact.reach is Reach.NOTHING_SENT, contact.reach is Reach.GREETED
        if is_free and not isinstance(error, GatewayError):
            return error
        login = stop.login if is_free or was_greeted else None
        before = self.failures.get(login)
        streak = before.streak if before and now < before.at + _STREAK_GAP else 0
        if not is_free:
            streak += not before or contact.began_at >= before.at  # Dials that overlapped count as one.
            self._note_failure(contact, isinstance(error, AuthError), now)
        # Waiting dials do not share a failure that may be a typing error, or a first cut that may be chance.
        is_own = contact.was_answered_by_person or (was_greeted and type(error) is GatewayError and streak == 1)
        failure = _Failure(_copy_of(error), stop, contact, permit.reads, now, streak, not is_own)
        # A host that has only just let us in is more likely to be limiting connections than to be down.
        is_limiting = self.is_up and any(at > now - _FIREWALL_WINDOW for at in self.accepted_at.values())
        is_turned_away = contact.reach is Reach.DROPPED or (contact.reach is Reach.UNANSWERED and is_limiting)
        tries = _BUSY_TRIES_IF_UP if self.is_up else _BUSY_TRIES
        is_busy = is_turned_away and type(error) is GatewayError and streak <= tries
        self.failures[login] = replace(failure, is_shared=False) if is_busy else failure
        if not is_free:
            kind = "rejected" if was_greeted and isinstance(error, AuthError) else contact.reach.name
            told = replace(stop, manner="") if is_own or is_busy else stop
            _tell(kind, permit.name, told, now - contact.began_at, streak)
        return GatewayBusy(str(error)) if is_busy else error

    def _note_login(self, login: str, at: float) -> None:
        self._settled_at = self.accepted_at[login] = at
        self.failures.pop(None, None)
        self.failures.pop(login, None)
        self._in_debt_until = -math.inf

    def _note_failure(self, contact: Contact, is_rejection: bool, at: float) -> None:
        self._settled_at = at
        self._surroundings = _surroundings(contact)
        if contact.reach is Reach.GREETED:
            self._in_debt_until = max(self._in_debt_until, at) + (_REJECTION_COST if is_rejection else _HANG_UP_COST)
            self.failures.pop(None, None)

    def _failure_for(self, permit: Permit, login: str | None) -> _Failure | None:
        """Return the latest failure of a login, unless it is another process's and this is a tunnel's first dial."""
        failure = self.failures.get(login)
        return None if failure and failure.error is None and permit.is_first else failure

    def _is_up_for_others(self, time: float) -> bool:
        """Whether another process has a link that it made at most a firewall's window before `time`."""
        return any(at > time - _FIREWALL_WINDOW for at in self._others_links.values())

    def _is_firewalled(self, failure: _Failure) -> bool:
        """Whether a host that is up has refused a burst of connections, as a rate-limiting firewall does.

        Such a firewall relents only after a whole window with no dial.
        """
        is_burst = sum(at > failure.at - _FIREWALL_WINDOW for at in self._dialled_at) == _FIREWALL_LIMIT
        is_up = self.is_up or self._is_up_for_others(failure.at)
        return is_burst and failure.contact.reach is Reach.UNANSWERED and is_up

    def _start_afresh_if_moved(self) -> None:
        """Forget an outage once this machine has slept, or reaches the host from another address."""
        if outage := self.failures.get(None):
            (source, offset), (old_source, old_offset) = _surroundings(outage.contact), self._surroundings
            if source != old_source or abs(offset - old_offset) > _CLOCK_JUMP:
                del self.failures[None]

    def _judge_newest_link(self) -> None:
        """Slow the dials down if one link after another is lost, or falls silent, right after its login."""
        if self._newest is None:
            return
        link, born = self._newest[0](), self._newest[1]
        if link is not None and (link.was_lost or link.is_silent):
            self._newest = None
            is_short = monotonic() - born < (_SHORT_LIFE if link.was_lost else _SHORT_LIFE_IF_SILENT)
            self._short_lives = self._short_lives + 1 if is_short else 0
            if self._short_lives > _FREE_SHORT_LIVES:
                self._rest_until = monotonic() + _wait(min(self._short_lives - _FREE_SHORT_LIVES, len(WAITS) - 1))


_REACHES = {"rejected": Reach.GREETED} | {each.name: each for each in Reach if each is not Reach.NOTHING_SENT}
"""How far a dial got, by the kind of the event that reports its failure."""

_lock = threading.RLock()
_journal = Journal()
_records: defaultdict[str, _HostRecord] = defaultdict(_HostRecord)


@contextlib.asynccontextmanager
async def permitted(permit: Permit, may_begin: Callable[[], bool] = lambda: True) -> AsyncIterator[None]:
    """Wait until every hop of `permit` may be dialled and `may_begin()` is true. The block makes the dial.

    Instead of entering, it raises the error of another dial that has failed meanwhile in the way that this one would.
    A TunnelError from the block is recorded against the hop that was being dialled, and may become a GatewayBusy.
    """
    try:
        await _wait_for(permit, may_begin)
        try:
            yield
        except TunnelError as error:
            with _informed(is_trouble=permit.contact.reach is not Reach.NOTHING_SENT):
                raised = _records[permit.stops[0].host].fail(permit, permit.stops[0], error)
            permit.error = _copy_of(raised)
            raise raised from error.__cause__
    finally:
        with _informed():
            for stop in permit.stops:
                if _records[stop.host].under_way.pop(permit, None) is not None:
                    _tell("ended", permit.name, stop)
            for host in [host for host, each in _records.items() if not each.forget_before(monotonic() - _FORGOTTEN)]:
                del _records[host]


@contextlib.asynccontextmanager
async def delegated(plan: Plan) -> AsyncIterator[None]:
    """Pace a block in which another process starts the tunnel of `plan`, as if this process dialled.

    A command that starts many background tunnels uses this, as each one's first dial heeds no other process's failure.
    If an earlier block has failed in the way that this one would, its error is raised and the block is not entered.
    """
    if plan.settings.on_demand:  # Such a tunnel starts without a dial.
        yield
        return
    gateways = [stops(chain)[-1] for chain in await in_thread(plan_chains, plan)]
    host = digest([each.host for each in gateways], plan.settings.connect_retries)
    permit = Permit([replace(gateways[0], host=host, login=digest(gateways))], None)
    permit.asked_at, permit.name = -math.inf, ""
    async with permitted(permit):
        permit.contact.begin()
        try:
            yield
        except TunnelError as error:
            if not isinstance(error, GatewayError):
                permit.contact.reach = (
                    Reach.GREETED if isinstance(error, AuthError | HostKeyError) else Reach.NOTHING_SENT
                )
            raise
        permit.logged_in(None)


def was_accepted_since(permit: Permit) -> bool:
    """Return whether any tunnel has succeeded with the login at which this permit's dial failed, since it began."""
    with _informed():
        return _records[permit.stops[0].host].accepted_at.get(permit.stops[0].login, -math.inf) > permit.asked_at


def forget_all() -> None:
    """Start with no memory. A forked child does so, as the dials under way and the lock's holder are its parent's."""
    global _lock, _journal
    _lock, _journal = threading.RLock(), Journal()
    _records.clear()


@contextlib.contextmanager
def _informed(is_trouble: bool = False) -> Iterator[None]:
    """Hold the records, brought up to date with the journal. No other process can start a dial during the block."""
    with _lock, _journal.exchange(wall_clock, is_trouble) as news:
        offset = monotonic() - wall_clock()
        for event in news:
            _records[event.host].hear(event, min(event.at + offset, monotonic()))
        yield


def _tell(kind: str, dial: str, stop: Stop, took: float = 0.0, streak: int = 0) -> None:
    """Add an event to the journal. The caller is within `_informed`."""
    if dial:
        _journal.unsent.append(Event(kind, wall_clock(), dial, stop.host, stop.login, stop.manner, took, streak))


def _link_closed(dial: str, stop: Stop, link: Link) -> None:
    with _informed(is_trouble=link.was_lost):
        _tell("closed", dial, stop)


async def _wait_for(permit: Permit, may_begin: Callable[[], bool]) -> None:
    """Wait until the dial may start, by polling: nothing announces a wake, a new address or a lost link."""
    while True:
        with _informed():
            hops = [(_records[stop.host], stop) for stop in permit.stops]
            for record, stop in hops:
                if (failure := record.shared_failure(permit, stop)) and failure.error:
                    permit.reads, permit.error = failure.reads, failure.error
                    raise _copy_of(failure.error)
            delay = max(record.due_at(permit, stop) for record, stop in hops) - monotonic()
            if may_begin() and delay <= 0:
                for record, stop in hops:
                    record.begin(permit)
                    _tell("began", permit.name, stop)
                return
            is_queued = any(each.is_being_dialled and None not in each.failures for each, _ in hops)
        await anyio.sleep(min(delay, _POLL_IN_QUEUE if is_queued else _POLL) if delay > 0 else _POLL)


def _copy_of(error: TunnelError) -> TunnelError:
    """Copy an error without its traceback, which would keep the whole dial alive. Any thread may raise the copy."""
    other = copy.copy(error)
    other.__cause__ = copy.copy(error.__cause__) if isinstance(error.__cause__, OSError) else None
    return other


def _wait(streak: int) -> float:
    return WAITS[min(streak, len(WAITS)) - 1]


def _surroundings(contact: Contact) -> tuple[object, float]:
    """Return the local addresses that lead to the host, and the clocks' offset, which grows during a sleep."""
    return contact.sources(), wall_clock() - monotonic()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=forget_all)
