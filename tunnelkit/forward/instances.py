"""Leading clients to the instances of a Consul service.

A client must never reach an instance that Consul has since demoted. So an instance is chosen only from a current
answer, and if the link has an outage before the client is joined to it, the choice is made again. The last answer
stands in only when Consul cannot be asked. `discovery.catalog` does the asking, and reports to `Instances`.
"""

import asyncio
import contextlib
import logging
import math
import random
import socket
import time
from collections.abc import Callable, Iterator, Mapping
from functools import partial

import anyio

from tunnelkit.errors import ConsulError, TargetError, TunnelError
from tunnelkit.links.pool import LinkPool
from tunnelkit.model.addresses import Endpoint, Service, is_ip_address
from tunnelkit.relay.counters import Counters
from tunnelkit.relay.opener import Opener, count_failure
from tunnelkit.relay.upstream import Upstream
from tunnelkit.runtime import sockets
from tunnelkit.runtime.tasks import Notifier
from tunnelkit.ssh.link import Link

log = logging.getLogger(__name__)

_SHUNNED_FOR = 10.0
"""Seconds for which an instance that has failed is tried last, so that not every client waits for its timeout."""

_PATIENCE_AFTER_FAILURE = 1.0
"""Seconds for which a client waits for Consul if the query before has failed. A hung agent must not hold up all."""


class NoInstance(TargetError):
    """The service has no healthy instance, as far as is known."""


class Instances:
    """What is known of one service's instances, and whose turn it is to take a client.

    `patience` is how many seconds Consul may take to answer before its last answer is used instead.
    """

    def __init__(self, service: Service, opener: Opener, pool: LinkPool, patience: float) -> None:
        self.service = service
        self.healthy: Mapping[Endpoint, int] = {}
        """The instances that serve according to the last answer, each with its weight."""
        self.is_awaited = True
        """Whether the first query has yet to be answered, or to fail."""
        self.answer_wanted = asyncio.Event()
        """Set to have the service's watch ask Consul without its usual pause."""
        self.answer_wanted.set()
        self._opener = opener
        self._pool = pool
        self._patience = patience
        self._as_of = -math.inf
        """The last outcome is current for clients that came up to this monotonic time. An outage resets it."""
        self._problem: TunnelError | None = None
        self._credit: dict[Endpoint, float] = {}
        self._failed_at: dict[Endpoint, float] = {}
        self._interruptible: set[anyio.CancelScope] = set()
        self._changes = Notifier()

    def note_answer(self, healthy: Mapping[Endpoint, int], as_of: float) -> None:
        """Take Consul's answer, which has missed no change up to the monotonic time `as_of`."""
        if healthy != self.healthy or self._problem:
            log.info("%s has %d healthy instance(s).", self.service, len(healthy))
            self.healthy = healthy
            # The rotation starts at random, or every short-lived tunnel would begin with the same instance.
            self._credit = {instance: random.uniform(0, weight) for instance, weight in healthy.items()}
            self._failed_at = {instance: at for instance, at in self._failed_at.items() if instance in healthy}
        self._note_outcome(None, as_of)

    def note_failure(self, problem: TunnelError, as_of: float) -> None:
        """Let the last answer stand for the clients that came up to `as_of`, because Consul could not be asked."""
        if self._problem is None:
            log.warning("Cannot ask Consul about %s; its last answer stands. %s", self.service, problem)
        self._note_outcome(problem, as_of)

    def note_outage(self) -> None:
        """Distrust the last answer, and the choices made from it, because the watch has lost its link."""
        self._as_of = -math.inf
        for scope in self._interruptible:
            scope.cancel()

    async def wait_for_answer(self, since: float = 0) -> None:
        """Wait until Consul was asked after the last outage and after the monotonic time `since`, or takes too long."""
        if self._as_of < since:
            self.answer_wanted.set()
            is_failing = self._problem is not None and self._as_of > -math.inf
            patience = _PATIENCE_AFTER_FAILURE if is_failing else self._patience
            with anyio.move_on_after(patience):
                return await self._changes.until(lambda: self._as_of >= since)
            self.note_failure(ConsulError(f"It has not answered within {patience:g} s."), time.monotonic())

    async def open(self, counters: Counters, has_left: Callable[[], bool] | None = None) -> Upstream:
        """Open an upstream to one of the instances, as `Opener.open` does to a fixed target.

        It raises TargetError only once every instance has failed, or none has been healthy for `hold`.
        """
        try:
            return await self._reach_any(counters, has_left)
        except NoInstance as error:
            counters.failed("no_instance", str(error))
            raise
        except TunnelError as error:
            count_failure(counters, self.service, error)
            raise

    async def check(self, link: Link) -> None:
        """See that some instance takes a connection on this link. Raises TargetError or LinkDied."""
        await self.wait_for_answer(time.monotonic())
        failure: TargetError = self._none_is_healthy()
        for instance in self.healthy:
            try:
                channel = await self._opener.open_on(link, instance, Counters())
            except TargetError as error:
                failure = error
            else:
                return channel.discard()
        raise failure

    def _note_outcome(self, problem: TunnelError | None, as_of: float) -> None:
        self._problem = problem
        self._as_of = as_of
        self.is_awaited = False
        self._changes.notify()

    async def _reach_any(self, counters: Counters, has_left: Callable[[], bool] | None) -> Upstream:
        arrived = time.monotonic()
        deadline = self._opener.hold_deadline()
        failures: dict[Endpoint, TargetError] = {}
        while True:
            await self._catch_up(arrived)
            if has_left is not None and has_left():
                raise ConnectionResetError
            if untried := [instance for instance in self.healthy if instance not in failures]:
                instance = self._choose(untried)
                try:
                    if upstream := await self._reach(instance, arrived, counters, has_left):
                        return upstream
                except TargetError as error:
                    failures[instance] = error
                    self._failed_at[instance] = time.monotonic()
            elif failures:
                last = failures.popitem()[1]
                raise TargetError(f"No instance of {self.service} takes the connection. {last}", last.reason)
            elif anyio.current_time() >= deadline:
                raise self._none_is_healthy()
            else:
                with anyio.CancelScope(deadline=deadline), self._until_outage():
                    await self._changes.wait()

    async def _catch_up(self, arrived: float) -> None:
        """Wait for a link, and for an outcome that is current. Raises GatewayError if no link comes within `hold`."""
        while self._as_of < arrived:
            # The watch needs a link, but never asks for one.
            link = await self._pool.acquire(self._opener.hold_deadline())
            if link.is_silent:
                await self._pool.changes.wait()
            else:
                with self._until_outage():
                    await self.wait_for_answer(arrived)

    def _choose(self, untried: list[Endpoint]) -> Endpoint:
        """Pick the next instance by smooth weighted round robin.

        Each candidate earns its weight in credit, and the richest pays for them all. Instances that failed lately come
        last, and before them those with a weight of 0.
        """
        shunned_since = time.monotonic() - _SHUNNED_FOR
        working = [each for each in untried if self._failed_at.get(each, -math.inf) < shunned_since] or untried
        weights = {each: self.healthy[each] for each in working if self.healthy[each]} or dict.fromkeys(working, 1)
        for instance, weight in weights.items():
            self._credit[instance] += weight
        chosen = max(weights, key=self._credit.__getitem__)
        self._credit[chosen] -= sum(weights.values())
        return chosen

    async def _reach(
        self, instance: Endpoint, arrived: float, counters: Counters, has_left: Callable[[], bool] | None
    ) -> Upstream | None:
        """Open an upstream to the instance. Returns None, with no byte sent to it, if the choice must be made again."""
        # Looking up a host name can itself silence the link. If that ended the attempt, it might never succeed.
        with self._until_outage() if is_ip_address(instance.host) else contextlib.nullcontext():
            upstream = await self._opener.reach(instance, counters, has_left)
            with contextlib.ExitStack() as unless_confirmed:
                unless_confirmed.callback(upstream.discard)
                await self._catch_up(arrived)
                if instance in self.healthy:
                    unless_confirmed.pop_all()
                    return upstream
        return None

    @contextlib.contextmanager
    def _until_outage(self) -> Iterator[None]:
        """Leave the block early, with no error, if the watch loses its link."""
        with anyio.CancelScope() as scope:
            self._interruptible.add(scope)
            try:
                yield
            finally:
                self._interruptible.remove(scope)

    def _none_is_healthy(self) -> NoInstance:
        advice = "Check its name, its filters and its health checks, and that the token may read it and its nodes."
        why = f"Consul could not be asked: {self._problem}" if self._problem else advice
        return NoInstance(f"{self.service} has no healthy instance. {why}")


class ServiceTarget:
    """The `TargetSource` of a `consul://` forward, which leads each client to one of the service's instances."""

    def __init__(self, instances: Instances, counters: Counters) -> None:
        self._instances = instances
        self._counters = counters

    async def open_for(self, client: socket.socket) -> Upstream:
        """Open the upstream for a client that has just been accepted. Failures are counted and raised."""
        return await self._instances.open(self._counters, partial(sockets.was_reset, client))

    async def check(self, link: Link) -> None:
        """See that some instance takes a connection on this link. Raises TargetError or LinkDied."""
        await self._instances.check(link)
