"""The pool from which the rest of a tunnel gets its links, which are logged-in SSH connections to a gateway.

A silent link has stopped answering but may recover. A retired one has been replaced, and takes no new clients.
"""

import contextlib
import copy
import logging
import math
from collections.abc import AsyncIterator, Callable, Iterator, Sequence

import anyio

from tunnelkit.errors import GatewayError, TunnelError
from tunnelkit.links.dialler import Dialler
from tunnelkit.links.keeper import LinkChange, LinkKeeper
from tunnelkit.model.status import LinkStatus, State
from tunnelkit.runtime.tasks import Notifier, TaskScope, alongside
from tunnelkit.ssh.gateway import Gateway
from tunnelkit.ssh.link import Link

log = logging.getLogger(__name__)


class LinkPool:
    """Hands out a tunnel's links, and holds the clients that ask for one while there is none. Its `keeper` fills it.

    Each link is watched by a job of `tasks`. `on_change` is told of each link that comes or goes.
    """

    def __init__(
        self, tasks: TaskScope, on_change: Callable[[LinkChange], None], on_demand: bool = False, links: int = 1
    ) -> None:
        self._on_change = on_change
        self._on_demand = on_demand
        self._held = 0
        self._refusal: TunnelError | None = None
        self._waiting_on: dict[anyio.CancelScope, Link] = {}
        self.members: dict[Link, Gateway] = {}
        """Each link, with its gateway. Only the keeper changes this, and it removes a link just after its death."""
        self.changes = Notifier()
        """The notifier of a link that comes, goes or falls silent, and of the first client that has to wait for one."""
        self.keeper = LinkKeeper(self, tasks, links)

    @property
    def links(self) -> list[Link]:
        """The links that are alive and take new clients."""
        return [link for link in self.all_links if not link.is_retired]

    @property
    def all_links(self) -> list[Link]:
        """The links that are alive, including retired ones, which only carry the connections that they had."""
        return [link for link in self.members if not link.is_dead]

    @property
    def gateway(self) -> Gateway | None:
        """The gateway that new clients go to, or last went to."""
        return self.keeper.current.gateway if self.keeper.current else None

    def links_to(self, gateway: Gateway) -> list[Link]:
        """Return the links to one gateway that are alive, whether or not they take new clients."""
        return [link for link in self.all_links if self.members[link] is gateway]

    def statuses(self) -> list[LinkStatus]:
        """Return the status of each link that is alive."""
        return [link.status() for link in self.all_links]

    @property
    def state(self) -> State:
        """The state of the tunnel, as far as its links decide it."""
        if self.links:
            return "up"
        if self.keeper.is_idle:
            return "idle"
        return "reconnecting" if self.keeper.has_connected else "connecting"

    @property
    def error(self) -> TunnelError | None:
        """Why there is no link."""
        return self.keeper.error

    @property
    def wants_link(self) -> bool:
        """Whether to dial if there is no link. A tunnel that dials on demand wants one only while a client waits."""
        return not self._on_demand or bool(self._held)

    async def keep(self, gateways: Sequence[Gateway], retries: float = 0) -> None:
        """Keep links to one of the gateways until `stop`. Raises TunnelError once no gateway is left to try.

        `retries` says how many more tries the first link gets.
        """
        self.keeper.diallers = [Dialler(gateway, self) for gateway in gateways]
        if self._refusal is None:
            async with self.as_long_as(lambda: self._refusal is None):
                await self.keeper.run(None if self._on_demand else retries)

    async def acquire(self, deadline: float) -> Link:
        """Return the least busy link, waiting for one until `deadline` on the loop's clock.

        Raises GatewayError at the deadline, or the error that was given to `stop`.
        """
        while self._refusal is None:
            if links := self.links:
                return min(links, key=_busyness)
            await self._hold(deadline)
        raise copy.copy(self._refusal)

    async def wait_for_link(self) -> Link:
        """Return a link for background work. Unlike `acquire`, this waits for ever and never causes a dial."""
        await self.changes.until(lambda: self.links)
        return await self.acquire(0)

    async def stay_with(self, gateway: Gateway) -> None:
        """Until cancelled, keep a link to this gateway, even after a failover to another.

        The caller counts as a waiting client, so a tunnel that dials on demand dials too.
        """

        async def keep_beside() -> None:
            error = await self.keeper.keep_beside(gateway)
            log.error("%s\nThe connections that wait for that gateway cannot be resumed.", error)

        with contextlib.suppress(TunnelError):
            async with alongside(keep_beside):
                while True:
                    await self.acquire(math.inf)
                    await self.changes.wait()

    @contextlib.asynccontextmanager
    async def as_long_as(self, condition: Callable[[], object]) -> AsyncIterator[None]:
        """Cancel the block, without an error, once one of the `changes` has made `condition` false."""

        async def cancel_when_false() -> None:
            await self.changes.until(lambda: not condition())
            scope.cancel()

        with anyio.CancelScope() as scope:
            async with alongside(cancel_when_false):
                yield

    @contextlib.contextmanager
    def unless_overtaken(self, link: Link) -> Iterator[anyio.CancelScope]:
        """Cancel the block once this link is silent or retired, and another would answer.

        Every new connection passes through here, so unlike `as_long_as` it starts no task.
        """
        with anyio.CancelScope() as scope:
            self._waiting_on[scope] = link
            try:
                if self._is_overtaken(link):
                    scope.cancel()
                yield scope
            finally:
                del self._waiting_on[scope]

    def stop(self, error: TunnelError) -> None:
        """Retire the links, and dial no more. All who wait for a link, or ask for one later, get this error."""
        self._refusal = error
        self.keeper.retire_all()

    def tell(self, change: LinkChange | None = None) -> None:
        """Wake all who watch the links, and announce the `change` if there is one."""
        if self._refusal is not None:  # A dial may succeed just as the pool is stopped.
            self.keeper.retire_all()
            return
        self.changes.notify()
        for scope, link in self._waiting_on.items():
            if self._is_overtaken(link):
                scope.cancel()
        if change is not None:
            self._on_change(change)

    def _is_overtaken(self, link: Link) -> bool:
        return (link.is_silent or link.is_retired) and any(not other.is_silent for other in self.links)

    async def _hold(self, deadline: float) -> None:
        self._held += 1
        if self._held == 1:  # Only the first changes `wants_link`, and each notification wakes every waiting client.
            self.changes.notify()
        try:
            with anyio.CancelScope(deadline=deadline):
                await self.changes.until(lambda: self._refusal or self.links)
                return
        finally:
            self._held -= 1
        raise GatewayError(f"The link stayed down for longer than `hold`. {self.error or ''}".strip())


def _busyness(link: Link) -> tuple[bool, int, float]:
    """Return the key that sorts links with the least busy first.

    Of links with equally many channels, the one whose channels are oldest comes first, as those should end soonest.
    """
    return link.is_silent, link.channels, link.last_opened_at if link.channels else 0
