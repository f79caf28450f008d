"""Targets that follow a service: its healthy instances, and spreading clients over them."""

import socket
import time
from collections.abc import Callable, Sequence
from functools import partial

import anyio

from tunnelkit.errors import TargetError, TunnelError
from tunnelkit.links.pool import LinkPool
from tunnelkit.model.addresses import Endpoint, Service
from tunnelkit.relay.counters import Counters
from tunnelkit.relay.opener import Opener, count_failure
from tunnelkit.relay.upstream import Upstream
from tunnelkit.runtime import sockets
from tunnelkit.runtime.tasks import Changes
from tunnelkit.ssh.link import Link

_SHUNNED_FOR = 10.0
"""An instance that has failed is tried last for so long, so that not every client waits for its timeout."""


class NoInstance(TargetError):
    """The service has no healthy instance that we know of."""


class Instances:
    """Owns the last answer about one service, and whose turn it is. A watch keeps it up to date."""

    def __init__(self, service: Service, opener: Opener, pool: LinkPool, patience: float) -> None:
        """`patience` is how long a first answer is waited for."""
        self.service = service
        self.healthy: Sequence[Endpoint] = ()
        self.is_awaited = True
        """Whether the watch has yet to ask: at the start, and after the tunnel was idle."""
        self._problem: TunnelError | None = None
        self._opener = opener
        self._pool = pool
        self._patience = patience
        self._turn = 0
        self._failed_at: dict[Endpoint, float] = {}
        self._changes = Changes()

    def answered(self, healthy: Sequence[Endpoint]) -> None:
        self.healthy = healthy
        self._failed_at = {instance: at for instance, at in self._failed_at.items() if instance in healthy}
        self._note_outcome(None)

    def failed_to_ask(self, problem: TunnelError) -> None:
        """The last answer stands."""
        self._note_outcome(problem)

    def _note_outcome(self, problem: TunnelError | None) -> None:
        self._problem = problem
        self.is_awaited = False
        self._changes.notify()

    async def wait_for_answer(self) -> None:
        with anyio.move_on_after(self._patience):
            await self._changes.until(lambda: not self.is_awaited)
        self.is_awaited = False

    async def open(self, counters: Counters, has_left: Callable[[], bool] | None = None) -> Upstream:
        """As `Opener.open`. It fails only once every instance has, or none has been healthy for `hold`."""
        try:
            await self._wait_for_one(has_left)
            return await self._reach_any(counters, has_left)
        except NoInstance as error:
            counters.failed("no_instance", str(error))
            raise
        except TunnelError as error:
            count_failure(counters, self.service, error)
            raise

    async def check(self, link: Link) -> None:
        """See that some instance answers on this link. Raises TargetError or LinkDied."""
        await self.wait_for_answer()
        failure: TargetError = self._none_is_healthy()
        for instance in self.healthy:
            try:
                channel = await self._opener.open_on(link, instance, Counters())
            except TargetError as error:
                failure = error
            else:
                return channel.discard()
        raise failure

    async def _wait_for_one(self, has_left: Callable[[], bool] | None) -> None:
        if self.healthy and not self.is_awaited:
            return
        deadline = self._opener.hold_deadline()
        await self._pool.acquire(deadline)  # The watch needs a link, and does not ask for one.
        if self.is_awaited:
            await self.wait_for_answer()
        with anyio.CancelScope(deadline=deadline):
            await self._changes.until(lambda: self.healthy)
        if has_left is not None and has_left():
            raise ConnectionResetError

    async def _reach_any(self, counters: Counters, has_left: Callable[[], bool] | None) -> Upstream:
        self._turn += 1
        turn = self._turn
        tried: set[Endpoint] = set()
        failure: TargetError = self._none_is_healthy()
        while untried := [instance for instance in self.healthy if instance not in tried]:
            since = time.monotonic() - _SHUNNED_FOR
            choices = [instance for instance in untried if self._failed_at.get(instance, since) <= since] or untried
            instance = choices[turn % len(choices)]
            try:
                return await self._opener.reach(instance, counters, has_left)
            except TargetError as error:
                tried.add(instance)
                self._failed_at[instance] = time.monotonic()
                failure = TargetError(f"No instance of {self.service} takes the connection. {error}", error.reason)
        raise failure

    def _none_is_healthy(self) -> NoInstance:
        advice = "Check its name, its filters and its health checks, and that the token may read it and its nodes."
        why = f"Consul could not be asked: {self._problem}" if self._problem else advice
        return NoInstance(f"{self.service} has no healthy instance. {why}")


class ServiceTarget:
    """Leads each client to one of a service's instances."""

    def __init__(self, instances: Instances, counters: Counters) -> None:
        self._instances = instances
        self._counters = counters

    async def open_for(self, client: socket.socket) -> Upstream:
        return await self._instances.open(self._counters, partial(sockets.was_reset, client))

    async def check(self, link: Link) -> None:
        await self._instances.check(link)
