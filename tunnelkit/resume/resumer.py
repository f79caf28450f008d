"""The entry point of the `resume` setting, which makes connections outlive the link that they were opened on.

A far end is a process on the gateway that holds the sockets to the targets, and a `NearEnd` is our side of one. A
tunnel keeps a working far end on the gateway in use, and keeps older ones for as long as they hold connections.
"""

import copy
import logging
import secrets
import weakref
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
from tunnelkit.resume.lanes import Whereabouts
from tunnelkit.resume.launch import cannot_resume, launched
from tunnelkit.resume.near_end import NearEnd, patience
from tunnelkit.resume.protocol.frames import END_SESSION, Frame
from tunnelkit.runtime.tasks import Notifier
from tunnelkit.ssh.gateway import Gateway
from tunnelkit.ssh.link import Link

log = logging.getLogger(__name__)

RETRY = 5.0
"""The seconds between tries at starting a far end, once the tunnel is running."""
MAX_SESSIONS = 256
"""How many of its links' sshd processes a tunnel remembers. The oldest is forgotten first."""
_LOOK_AGAIN = 0.25
_TOKEN_SIZE = 32
_SOCKET_REFUSED = (
    "It refused to open the far end's socket, and sshd does not say why. Any of these forbids it: PermitOpen, "
    "DisableForwarding, AllowTcpForwarding no or remote, and AllowStreamLocalForwarding no or remote in sshd_config; "
    "permitopen, restrict and no-port-forwarding on the key; a ChrootDirectory."
)


class Resumer:
    """Owns a tunnel's near ends. As the opener's `UpstreamSource`, it opens every client's upstream.

    `on_change` is called when `why_not_ready` may have changed, and `on_crash` gets any bug in its background work.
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
        self.settings = settings
        self.pool = pool
        self.opener = opener
        self.sessions = sessions
        self.on_crash = on_crash
        self.resumed = 0
        """How often an open connection has outlived a link."""
        self._on_change = on_change
        self._latest: dict[Gateway, NearEnd] = {}
        self._superseded: list[NearEnd] = []
        self._sshd_sessions: dict[bytes, weakref.ref[Link]] = {}
        self._failure: tuple[Link, TargetError] | None = None
        """The latest start that failed, with the link that it was tried on."""

    @property
    def why_not_ready(self) -> str | None:
        """Why a new client would not be served just now, or None if it would be."""
        end = self._current
        if end is not None and end.lanes.has_attached and end.lanes.is_attached:
            return None
        return str(self._problem or "The far end is being started or reached.")

    async def run(self, is_starting: Callable[[], bool]) -> None:
        """Keep a far end on the gateway in use until cancelled. While the tunnel `is_starting`, a failure is raised."""
        while True:
            await self.pool.changes.until(lambda: self.pool.links and self._current is None)
            link = await self.pool.acquire(0)
            try:
                with self.pool.unless_overtaken(link):
                    await self._start(link)
            except LinkDied:
                pass
            except TargetError as error:
                if is_starting():
                    raise
                if str(error) != str(self._problem):
                    log.error("%s Trying again.", error)
                self._failure = (link, error)
                self.changed()
                with anyio.move_on_after(RETRY):
                    await link.wire.ended.wait()

    async def open(
        self, target: Endpoint, counters: Counters, has_left: Callable[[], bool] | None, eager: bool
    ) -> Connection:
        """Open a resumable connection to `target`. Raises TargetError, or GatewayError after waiting for `hold`.

        An `eager` connection is returned before its target has been reached. If there was a wait for the far end and
        `has_left()` is then true, the client has gone, and ConnectionResetError is raised.
        """
        # Bytes that were sent towards one gateway must never be sent to another, as the target could get them twice.
        # So a tunnel with several gateways reaches the target before it takes any data.
        eager = eager and len(self.pool.keeper.diallers) == 1
        while True:
            end = self._current
            if end is None or not end.lanes.is_answering:
                end = await self._wait_for_far_end()
                if has_left is not None and has_left():
                    raise ConnectionResetError
            connection = Connection(end, target, counters, eager)
            if eager or await self._is_reached(connection, end):
                return connection

    def end_lost_sessions(self) -> None:
        """Have the far end stop the sshd processes of our own lost links, which may hold a reverse forward's port."""
        end = self._current
        if end is not None and end.lanes.is_answering:
            for identity, reference in list(self._sshd_sessions.items()):
                link = reference()
                if link is None or link.is_dead or (link.is_retired and link.is_silent):
                    end.lanes.streams.delivery.send(Frame(END_SESSION, payload=identity))
                    del self._sshd_sessions[identity]

    async def dismiss(self, error: GatewayError) -> None:
        """Cut every connection that is still open with `error`, and tell every far end within reach to exit."""
        async with anyio.create_task_group() as group:
            for end in (*self._latest.values(), *self._superseded):
                end.is_superseded = True  # This comes before any await, so that no new client gets to use it.
                group.start_soon(end.dismiss, error)
                group.start_soon(end.wait_until_ended)

    def changed(self) -> None:
        """Wake all who wait on the far ends. A near end calls this when a lane comes or goes, or it stops serving."""
        self.pool.changes.notify()
        self._on_change()

    def note_session(self, link: Link, identity: bytes) -> None:
        """Remember which sshd process carries a link, as its far end has reported, for `end_lost_sessions`."""
        self._sshd_sessions[identity] = weakref.ref(link)
        if len(self._sshd_sessions) > MAX_SESSIONS:
            del self._sshd_sessions[next(iter(self._sshd_sessions))]

    @property
    def _problem(self) -> TargetError | None:
        """Why the latest start of a far end failed, as long as the link that it was tried on is still in use."""
        return self._failure[1] if self._failure and self._failure[0] in self.pool.links else None

    @property
    def _current(self) -> NearEnd | None:
        """The near end that new connections go to, if there is one."""
        end = self._latest.get(self.pool.gateway) if self.pool.gateway else None
        return None if end is None or end.is_superseded else end

    async def _start(self, link: Link) -> None:
        """Start a far end over `link`, and wait for its first lane. Raises TargetError or LinkDied."""
        settings = self.settings
        gateway = self.pool.gateway
        assert gateway is not None
        predecessor = self._latest.get(gateway)
        token = secrets.token_bytes(_TOKEN_SIZE)
        told: dict[str, object] = {
            "token": token.hex(),
            "predecessor": predecessor.whereabouts.path if predecessor else None,
            "patience": patience(settings),
            "target_timeout": settings.target_timeout,
            "max_connections": settings.max_connections,
            "window_budget": settings.window_budget,
            "links": settings.links,
        }
        async with launched(self.sessions, link, told, settings.target_timeout) as (path, has_superseded):
            end = self._latest[gateway] = NearEnd(Whereabouts(gateway, path, token), link, self)
            self._superseded = [each for each in (*self._superseded, predecessor) if each and not each.has_ended]
            self._failure = None
            if predecessor is not None and has_superseded:
                predecessor.hand_over_to(end)
            with anyio.move_on_after(settings.target_timeout):
                await self.pool.changes.until(lambda: end.lanes.has_attached or end.has_ended or link.is_dead)
            if not end.lanes.has_attached and link.is_answering:
                error = cannot_resume(link, _SOCKET_REFUSED if end.has_ended else "The far end does not answer.")
                end.end(GatewayError(str(error)))
                raise error
        log.debug("The far end on %s listens on %s.", link.hop, path)

    async def _wait_for_far_end(self) -> NearEnd:
        deadline = self.opener.hold_deadline()
        while True:
            await self.pool.acquire(deadline)
            end = self._current
            if end is not None and end.lanes.is_answering:
                return end
            if self._problem is not None:
                raise copy.copy(self._problem)
            with anyio.CancelScope(deadline=deadline) as hold:
                await self.pool.changes.wait()
            if hold.cancelled_caught:
                raise GatewayError("The far end did not answer within `hold`.")

    async def _is_reached(self, connection: Connection, end: NearEnd) -> bool:
        """Wait for the target. Returns False if the connection must be opened anew, as `end` is no longer in use."""
        changes = Notifier()
        connection.on_change = changes.notify
        try:
            while not (connection.is_open or connection.closed) and self._current is end:
                if end.lanes.is_answering:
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
