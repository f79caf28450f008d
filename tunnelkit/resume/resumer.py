"""A tunnel's far ends: one on the gateway in use, and any on others that still hold connections."""

import copy
import logging
import secrets
from collections.abc import Callable

import anyio

from tunnelkit.config.settings import TunnelSettings
from tunnelkit.errors import GatewayError, TargetError
from tunnelkit.links.pool import LinkPool
from tunnelkit.model.addresses import Endpoint
from tunnelkit.relay.counters import Counters
from tunnelkit.relay.opener import LinkDied, Opener
from tunnelkit.relay.sessions import Sessions
from tunnelkit.resume.connection import Connection
from tunnelkit.resume.launch import cannot_resume, launched
from tunnelkit.resume.near_end import Means, NearEnd, Whereabouts, patience
from tunnelkit.runtime.tasks import Changes
from tunnelkit.ssh.gateway import Gateway
from tunnelkit.ssh.link import Link

log = logging.getLogger(__name__)

RETRY = 5.0
"""Between tries at starting a far end, once the tunnel is running."""
_LOOK_AGAIN = 0.25
_TOKEN_SIZE = 32
_SOCKET_REFUSED = (
    "It refused to open the far end's socket, and sshd does not say why. Any of these forbids it: PermitOpen, "
    "DisableForwarding, AllowTcpForwarding no or remote, and AllowStreamLocalForwarding no or remote in sshd_config; "
    "permitopen, restrict and no-port-forwarding on the key; a ChrootDirectory."
)


class Resumer:
    """Owns the near ends, and the count of `resumed` connections. It is the opener's Detour.

    `on_change` is told when `why_not_ready` may have changed.
    """

    def __init__(
        self,
        settings: TunnelSettings,
        pool: LinkPool,
        opener: Opener,
        sessions: Sessions,
        on_change: Callable[[], None],
        on_crash: Callable[[Exception], None],
    ) -> None:
        self.resumed = 0
        self._pool = pool
        self._on_change = on_change
        self._means = Means(settings, pool, opener, sessions, self._changed, self._count_resumed, on_crash)
        self._ends: dict[Gateway, NearEnd] = {}
        self._failure: tuple[Link, TargetError] | None = None
        """The latest start that failed, and the link that it was tried on."""

    @property
    def why_not_ready(self) -> str | None:
        end = self._current
        if end is not None and end.has_attached and end.is_attached:
            return None
        return str(self._problem or "The far end is being started or reached.")

    async def run(self, is_starting: Callable[[], bool]) -> None:
        """Keep a far end on the gateway in use. While the tunnel `is_starting`, a failure is raised."""
        while True:
            await self._pool.changes.until(lambda: self._pool.links and self._current is None)
            link = await self._pool.acquire(0)
            try:
                with self._pool.unless_overtaken(link):
                    await self._start(link)
            except LinkDied:
                pass
            except TargetError as error:
                if is_starting():
                    raise
                if str(error) != str(self._problem):
                    log.error("%s Trying again.", error)
                self._failure = (link, error)
                self._changed()
                with anyio.move_on_after(RETRY):
                    await link.wire.ended.wait()

    async def open(
        self, target: Endpoint, counters: Counters, has_left: Callable[[], bool] | None, eager: bool
    ) -> Connection:
        # Bytes that were sent towards one gateway can never go to another. With several, reach the target first.
        eager = eager and len(self._pool.keeper.diallers) == 1
        while True:
            end = self._current
            if end is None or not end.is_answering:
                end = await self._wait_for_far_end()
                if has_left is not None and has_left():
                    raise ConnectionResetError
            connection = Connection(end, target, counters, eager)
            if eager or await self._is_reached(connection, end):
                return connection

    def warn_of_undelivered(self) -> None:
        """Call it at closing, before the clients are reset."""
        if any(end.has_undelivered and not end.is_answering for end in self._ends.values()):
            log.warning("Closing while the far end is out of reach. What clients sent last may not have arrived.")

    async def dismiss(self, error: GatewayError) -> None:
        """Reset every connection, and end every far end that can be reached."""
        async with anyio.create_task_group() as group:
            for end in self._ends.values():
                group.start_soon(end.dismiss, error)
                group.start_soon(end.wait_until_ended)

    @property
    def _problem(self) -> TargetError | None:
        return self._failure[1] if self._failure and self._failure[0] in self._pool.links else None

    @property
    def _current(self) -> NearEnd | None:
        end = self._ends.get(self._pool.gateway) if self._pool.gateway else None
        return None if end is None or end.has_ended else end

    async def _start(self, link: Link) -> None:
        means = self._means
        settings = means.settings
        gateway = self._pool.gateway
        assert gateway is not None
        token = secrets.token_bytes(_TOKEN_SIZE)
        told: dict[str, object] = {
            "token": token.hex(),
            "predecessor": self._ends[gateway].whereabouts.path if gateway in self._ends else None,
            "patience": patience(settings),
            "target_timeout": settings.target_timeout,
            "max_connections": settings.max_connections,
            "window_budget": settings.window_budget,
        }
        async with launched(means.sessions, link, told, settings.target_timeout) as path:
            end = self._ends[gateway] = NearEnd(Whereabouts(gateway, path, token), link, means)
            self._failure = None
            with anyio.move_on_after(settings.target_timeout):
                await self._pool.changes.until(lambda: end.has_attached or end.has_ended or link.is_dead)
            if not end.has_attached and not link.is_dead and not link.is_silent:
                error = cannot_resume(link, _SOCKET_REFUSED if end.has_ended else "The far end does not answer.")
                end.end(GatewayError(str(error)))
                raise error
        log.debug("The far end on %s listens on %s.", link.hop, path)

    async def _wait_for_far_end(self) -> NearEnd:
        deadline = self._means.opener.hold_deadline()
        while True:
            await self._pool.acquire(deadline)
            end = self._current
            if end is not None and end.is_answering:
                return end
            if self._problem is not None:
                raise copy.copy(self._problem)
            with anyio.CancelScope(deadline=deadline) as hold:
                await self._pool.changes.wait()
            if hold.cancelled_caught:
                raise GatewayError("The far end did not answer within `hold`.")

    async def _is_reached(self, connection: Connection, end: NearEnd) -> bool:
        """False if it is to be opened anew, as its far end has gone or is no longer the one in use."""
        changes = Changes()
        connection.on_change = changes.notify
        try:
            while not (connection.is_open or connection.closed) and self._current is end:
                if end.is_answering:
                    with anyio.move_on_after(_LOOK_AGAIN):
                        await changes.wait()
                else:
                    await self._wait_for_far_end()
        except BaseException:
            connection.discard()
            raise
        if connection.refusal is not None:
            raise connection.refusal
        if not connection.is_open:
            connection.discard()
        return connection.is_open

    def _changed(self) -> None:
        self._pool.changes.notify()
        self._on_change()

    def _count_resumed(self, count: int) -> None:
        self.resumed += count
        log.info("%d open connection(s) carry on.", count)
