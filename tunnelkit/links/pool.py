"""A tunnel's links. Nothing else hands one out."""

import copy
from collections.abc import Callable

import anyio

from tunnelkit.errors import GatewayError, TunnelError
from tunnelkit.links.keeper import LinkKeeper
from tunnelkit.runtime.tasks import Changes
from tunnelkit.ssh.gateway import Gateway
from tunnelkit.ssh.link import Link


class LinkPool:
    """Owns a keeper for each link, and holds those who ask for a link while there is none.

    `on_change` is told, in a sentence, of each link that comes or goes.
    """

    def __init__(self, on_change: Callable[[str], None]) -> None:
        self._on_change = on_change
        self._keepers: list[LinkKeeper] = []
        self._running: set[anyio.CancelScope] = set()
        self._held = 0
        self._refusal: TunnelError | None = None
        self._changes = Changes()
        self._arrivals = Changes()

    @property
    def links(self) -> list[Link]:
        """Those that are alive."""
        return [link for keeper in self._keepers if (link := keeper.link)]

    @property
    def has_connected(self) -> bool:
        return any(keeper.links_made for keeper in self._keepers)

    @property
    def reconnects(self) -> int:
        return sum(max(keeper.links_made - 1, 0) for keeper in self._keepers)

    @property
    def error(self) -> TunnelError | None:
        """Why a link is missing, or was last time."""
        return next((error for keeper in self._keepers if (error := keeper.error)), None)

    async def keep(self, gateway: Gateway, retries: int = 0) -> None:
        """Keep one more link, until stopped or no retry would help. The last keeper to give up raises its cause."""
        keeper = LinkKeeper(gateway, self, self._changed)
        self._keepers.append(keeper)
        with anyio.CancelScope() as scope:
            self._running.add(scope)
            try:
                await keeper.run(retries)
            except TunnelError:
                if len(self._running) == 1:
                    raise
            finally:
                self._running.remove(scope)

    async def acquire(self, deadline: float) -> Link:
        """The least busy link. Waits for one until `deadline`, on the loop's clock; raises the cause if none comes."""
        while self._refusal is None:
            links = self.links
            if links:
                return min(links, key=lambda link: link.channels)
            await self._hold(deadline)
        raise copy.copy(self._refusal)

    async def wait_for_client(self) -> None:
        await self._arrivals.until(lambda: self._held)

    def stop(self, error: TunnelError) -> None:
        """Close the links, and dial no more. All who wait for one, or ask later, get this error."""
        self._refusal = error
        self._changes.notify()
        for scope in self._running:
            scope.cancel()

    async def _hold(self, deadline: float) -> None:
        self._held += 1
        self._arrivals.notify()
        try:
            with anyio.CancelScope(deadline=deadline):
                await self._changes.until(lambda: self._refusal or self.links)
                return
        finally:
            self._held -= 1
        raise GatewayError(f"The link stayed down for longer than `hold`. {self.error or ''}".strip())

    def _changed(self, message: str) -> None:
        self._changes.notify()
        self._on_change(message)
