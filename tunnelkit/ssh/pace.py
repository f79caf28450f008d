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
from collections.abc import AsyncIterator, Callable, Sequence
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
Other processes at this address fall quiet at the same time, which ends a lock-out that they keep up between them."""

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

    If it `is_shared`, dials that were waiting to do the same raise its error without trying.
    """

    error: TunnelError
    stop: Stop
    contact: Contact
    reads: KeyReads | None
    at: float
    streak: int
    is_shared: bool
    jitter: float = field(default_factory=partial(random.uniform, 1.01, 1.06))

    @property
    def retry_at(self) -> float:
        return self.contact.began_at + _wait(self.streak) * self.jitter if self.streak else -math.inf


class Permit:
    """One dial's permission to connect to each of its hops. Give it to `permitted`, and call `logged_in` after each
    login.

    `reads` records the keys that the dial has read. A dial that gets another's failure also gets that dial's `reads`,
    so that it can tell when the rejected keys have changed.
    """

    def __init__(self, stops: Sequence[Stop], reads: KeyReads | None) -> None:
        self.stops = list(stops)
        """The hops that the dial has yet to log in to."""
        self.asked_at = monotonic()
        self.contact = Contact()
        self.reads = reads

    def logged_in(self, link: Link | None) -> None:
        """Record that the first of the remaining hops has accepted the login, and move on to the next."""
        with _lock:
            stop = self.stops.pop(0)
            _records[stop.host].accept(self, stop, link)
            self.contact = Contact()


class _HostRecord:
    """What this process knows of its dials to one host. It is used only under `_lock`."""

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

    @property
    def is_up(self) -> bool:
        """Whether some tunnel has a link to the host that answers."""
        return any(not link.is_dead and not link.is_silent for link in self._links)

    def due_at(self, permit: Permit, stop: Stop) -> float:
        """Return when the dial may start, unless something changes first."""
        self._start_afresh_if_moved()
        self._judge_newest_link()
        outage, rejection = self.failures.get(None), self.failures.get(stop.login)
        times = [self._rest_until, self._in_debt_until - _CREDIT]
        times += [failure.retry_at for failure in (outage, rejection) if failure]
        if outage and self._is_firewalled(outage):
            times.append(outage.at + _FIREWALL_WINDOW)
        if outage and outage.streak >= _LONG_OUTAGE and monotonic() < outage.at + _STREAK_GAP:
            times.append(monotonic() + _QUIET_FOR - wall_clock() % _QUIET_EVERY)
        starts = sorted(self.under_way.values())
        if starts and (outage or rejection or self.accepted_at.get(stop.login, -math.inf) < permit.asked_at):
            times.append(starts[-1] + _HEAD_START)
        if len(starts) >= MAX_AT_ONCE:
            times.append(starts[-MAX_AT_ONCE] + _ABANDONED)
        return max(times)

    def shared_failure(self, permit: Permit, stop: Stop) -> _Failure | None:
        """Return the failure of a dial that ended while this one waited, and that this one would only repeat."""
        for login in (None, stop.login):
            failure = self.failures.get(login)
            if failure is None or not failure.is_shared or failure.at <= permit.asked_at:
                continue
            is_alike = login is None or failure.stop.manner == stop.manner
            has_timed_out = isinstance(failure.error.__cause__, TimeoutError)
            if is_alike and not (has_timed_out and stop.connect_timeout > failure.stop.connect_timeout):
                return failure
        return None

    def forget_before(self, time: float) -> bool:
        """Drop what is older than `time`, and say whether anything of use is left."""
        self.accepted_at = {login: at for login, at in self.accepted_at.items() if at > time}
        self.failures = {login: failure for login, failure in self.failures.items() if failure.at > time}
        return bool(self.accepted_at or self.failures or self.under_way or self._links)

    def begin(self, permit: Permit) -> None:
        """Record that a dial starts. A firewall counts it from now, however long it takes to end."""
        self.under_way[permit] = monotonic()
        self._dialled_at.append(monotonic())

    def accept(self, permit: Permit, stop: Stop, link: Link | None) -> None:
        """Record a login, which ends the waits that earlier failures called for."""
        now = monotonic()
        self.under_way.pop(permit, None)
        self.accepted_at[stop.login] = now
        self.failures.pop(None, None)
        self.failures.pop(stop.login, None)
        self._in_debt_until = -math.inf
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
            self._surroundings = _surroundings(contact)
        if was_greeted:
            cost = _REJECTION_COST if isinstance(error, AuthError) else _HANG_UP_COST
            self._in_debt_until = max(self._in_debt_until, now) + cost
            self.failures.pop(None, None)
        # Waiting dials do not share a failure that may be a typing error, or a first cut that may be chance.
        is_own = contact.was_answered_by_person or (was_greeted and type(error) is GatewayError and streak == 1)
        failure = _Failure(_copy_of(error), stop, contact, permit.reads, now, streak, not is_own)
        # A host that has only just let us in is more likely to be limiting connections than to be down.
        is_limiting = self.is_up and any(at > now - _FIREWALL_WINDOW for at in self.accepted_at.values())
        is_turned_away = contact.reach is Reach.DROPPED or (contact.reach is Reach.UNANSWERED and is_limiting)
        tries = _BUSY_TRIES_IF_UP if self.is_up else _BUSY_TRIES
        is_busy = is_turned_away and type(error) is GatewayError and streak <= tries
        self.failures[login] = replace(failure, is_shared=False) if is_busy else failure
        return GatewayBusy(str(error)) if is_busy else error

    def _is_firewalled(self, failure: _Failure) -> bool:
        """Whether a host that is up has refused a burst of connections, as a rate-limiting firewall does.

        Such a firewall relents only after a whole window with no dial.
        """
        is_burst = sum(at > failure.at - _FIREWALL_WINDOW for at in self._dialled_at) == _FIREWALL_LIMIT
        return is_burst and failure.contact.reach is Reach.UNANSWERED and self.is_up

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


_lock = threading.RLock()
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
            with _lock:
                raised = _records[permit.stops[0].host].fail(permit, permit.stops[0], error)
            raise raised from error.__cause__
    finally:
        with _lock:
            for stop in permit.stops:
                _records[stop.host].under_way.pop(permit, None)
            for host in [host for host, each in _records.items() if not each.forget_before(monotonic() - _FORGOTTEN)]:
                del _records[host]


@contextlib.asynccontextmanager
async def delegated(plan: Plan) -> AsyncIterator[None]:
    """Pace a block in which another process starts the tunnel of `plan`, as if this process dialled.

    A command that starts many background tunnels uses this, as their processes cannot see each other's failures. If an
    earlier block has failed in the way that this one would, its error is raised and the block is not entered.
    """
    if plan.settings.on_demand:  # Such a tunnel starts without a dial.
        yield
        return
    gateways = [stops(chain)[-1] for chain in await in_thread(plan_chains, plan)]
    host = digest([each.host for each in gateways], plan.settings.connect_retries)
    permit = Permit([replace(gateways[0], host=host, login=digest(gateways))], None)
    permit.asked_at = -math.inf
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
    with _lock:
        return _records[permit.stops[0].host].accepted_at.get(permit.stops[0].login, -math.inf) > permit.asked_at


def forget_all() -> None:
    """Start with no memory. A forked child does so, as the dials under way and the lock's holder are its parent's."""
    global _lock
    _lock = threading.RLock()
    _records.clear()


async def _wait_for(permit: Permit, may_begin: Callable[[], bool]) -> None:
    """Wait until the dial may start, by polling: nothing announces a wake, a new address or a lost link."""
    while True:
        with _lock:
            hops = [(_records[stop.host], stop) for stop in permit.stops]
            for record, stop in hops:
                if failure := record.shared_failure(permit, stop):
                    permit.reads = failure.reads
                    raise _copy_of(failure.error)
            delay = max(record.due_at(permit, stop) for record, stop in hops) - monotonic()
            if may_begin() and delay <= 0:
                for record, _ in hops:
                    record.begin(permit)
                return
            interval = (
                _POLL_IN_QUEUE if any(each.under_way and None not in each.failures for each, _ in hops) else _POLL
            )
        await anyio.sleep(min(delay, interval) if delay > 0 else _POLL)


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
