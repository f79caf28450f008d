"""One live SSH connection to a hop, with the jump hosts' links that carry it."""

import logging
import math
import time
from collections.abc import Callable

import anyio
import asyncssh
from asyncssh.packet import PacketDecodeError

from tunnelkit.errors import GatewayError, TunnelError
from tunnelkit.model.secrets import printable
from tunnelkit.model.status import LinkState, LinkStatus
from tunnelkit.runtime import sockets
from tunnelkit.ssh import asyncssh_compat
from tunnelkit.ssh.algorithms import transport_options
from tunnelkit.ssh.chain import Hop
from tunnelkit.ssh.client import Client
from tunnelkit.ssh.proxy import Proxy
from tunnelkit.ssh.wire import Wire

log = logging.getLogger(__name__)

DEFAULT_KEEPALIVE_COUNT = 3
"""How many keepalives may go unanswered if ssh_config sets no ServerAliveCountMax."""

_LONGEST_TRIP = 1.0
"""A round trip that seems longer than this many seconds was more likely a stall than a distance."""
_CLOSE_PATIENCE = 1.5

NETWORK_ERRORS = (asyncssh.Error, PacketDecodeError, OSError)
"""The exceptions that a network or a server can cause. Any other, apart from a TunnelError, is a bug of ours."""


class Link:
    """Owns a connection that has logged in, and the jump hosts or ProxyCommand beneath it. Once dead it stays dead."""

    def __init__(
        self,
        hop: Hop,
        connection: asyncssh.SSHClientConnection,
        client: Client,
        wire: Wire,
        beneath: "Link | Proxy | None",
    ) -> None:
        self.hop = hop
        self.connection = connection
        self.wire = wire
        self.writes = 0
        """How often any channel has written. A channel's window uses this to tell if it has the link to itself."""
        self.channels = 0
        """How many channels are open, or opening."""
        self.last_opened_at = 0.0
        """When the newest channel was opened."""
        self.count_shared: Callable[[], int] = lambda: 0
        """A function that returns what to add to `channels` to count connections. A `resume` channel carries many."""
        self.fell_silent = False
        """Whether the link was given up because its keepalives went unanswered."""
        self.is_silent = False
        """Whether the link has been silent for longer than a live one would be. It may yet answer."""
        self.is_retired = False
        """Whether the link has been replaced. It then keeps the connections that it has, and gets no new ones."""
        self.answered_at = 0.0
        """When the latest ping that was answered had been sent. All that was sent before then has arrived."""
        self.on_close: Callable[[Link], None] | None = None
        """A function for the first `aclose` to call, which tells `pace` that the link is over."""
        self._client = client
        self._beneath = beneath
        # The handshake gives the first sample of the round trip. Later ones often take two trips, as sshd holds a
        # small packet back until the one before is acknowledged.
        self._shortest = math.inf
        self.note_round_trip(wire.last_step_seconds)
        self._patience = hop.config.server_alive_count_max or DEFAULT_KEEPALIVE_COUNT
        may_use_cbc = any("cbc" in name for name in transport_options(hop)["encryption_algs"])
        asyncssh_compat.streamline(connection, may_use_cbc)
        asyncssh_compat.count_unimplemented_as_refusal(connection)

    @property
    def is_dead(self) -> bool:
        """Whether the connection has ended, for any reason."""
        return self.wire.closed

    @property
    def is_answering(self) -> bool:
        """Whether the link is neither dead nor silent."""
        return not self.is_dead and not self.is_silent

    @property
    def server_version(self) -> str:
        """The greeting of the hop's SSH server, such as `SSH-2.0-OpenSSH_9.2p1`."""
        return str(self.connection.get_extra_info("server_version"))

    @property
    def is_openssh(self) -> bool:
        """Whether the server is OpenSSH's sshd, and so known to behave as it does where the protocol leaves room."""
        return self.server_version.split("-", 2)[-1].startswith("OpenSSH")

    @property
    def was_lost(self) -> bool:
        """Whether the link ended without our closing it."""
        return self._client.lost is not None

    @property
    def error(self) -> GatewayError:
        """Why a dead link died, naming the first hop that was lost."""
        lost = self._client.lost
        if self.fell_silent:
            cause = f"it did not answer {self._patience} keepalives, sent {self.hop.keepalive:g} s apart"
        elif isinstance(self._beneath, Link) and self._beneath.was_lost:
            return self._beneath.error
        elif self._bug is not None:
            cause = f"a bug in tunnelkit closed it ({type(lost).__name__}). Please report this"
        elif lost is None or isinstance(lost, asyncssh.ConnectionLost):
            cause = "the other side closed the connection"
        else:
            said = printable(getattr(lost, "strerror", None) or str(lost))
            cause = said[:1].lower() + said[1:]
        return GatewayError(f"The link to {self.hop} was lost: {cause}.")

    def status(self) -> LinkStatus:
        """Return the link's entry in a tunnel's status."""
        state: LinkState = "draining" if self.is_retired else "silent" if self.is_silent else "up"
        milliseconds = round(self._shortest * 1000, 2)
        return LinkStatus(self.hop.label, state, milliseconds, self.channels + self.count_shared())

    @property
    def round_trip(self) -> float:
        """The shortest round trip seen, in seconds. It measures the path, not the queues that our traffic builds."""
        return min(self._shortest, _LONGEST_TRIP)

    def note_round_trip(self, seconds: float) -> None:
        """Record how long some request took to be answered."""
        self._shortest = min(self._shortest, seconds)
        self.wire.incoming.horizon.round_trip = self.wire.throttle.gauge.horizon.round_trip = self.round_trip

    async def ping(self) -> None:
        """Return once the gateway has shown that it is answering, or the link is dead."""
        started, received = time.monotonic(), self.wire.received
        await asyncssh_compat.ping(self.connection)
        if self.is_dead:
            return
        self.answered_at = started
        now = time.monotonic()
        self.note_round_trip(now - started)
        self.wire.incoming.note_ping(self.wire.received - received, now - started, now)
        # sshd leaves Nagle's algorithm on, so it holds back what comes next until its answer is acknowledged.
        if sock := self.wire.get_extra_info("socket"):
            sockets.acknowledge_now(sock)

    async def keep_alive(self) -> None:
        """Return when the link is dead, which it also is once too many keepalives go unanswered."""
        await self._send_keepalives()
        await self.wire.ended.wait()
        if self._bug is not None:
            log.error("A bug in tunnelkit closed the link: please report it.", exc_info=self._bug)

    def close(self) -> None:
        """Hang up, on the jump hosts too. This never waits for the other side."""
        self.connection.close()
        if isinstance(self._beneath, Link):
            self._beneath.close()

    async def aclose(self) -> None:
        """Hang up, and wait until all that the link held is released."""
        on_close, self.on_close = self.on_close, None
        if on_close is not None:
            on_close(self)
        self.close()
        with anyio.move_on_after(_CLOSE_PATIENCE, shield=True):
            if self._beneath is not None:
                await self._beneath.aclose()
            await self.wire.ended.wait()

    @property
    def _bug(self) -> Exception | None:
        """The exception that ended the connection, if neither the network nor the server can have caused it."""
        lost = self._client.lost
        return None if isinstance(lost, (TunnelError, *NETWORK_ERRORS)) else lost

    async def _send_keepalives(self) -> None:
        unanswered = 0
        while not self.is_dead:
            heard = self.wire.received
            with anyio.move_on_after(self.hop.keepalive or None):
                await self.ping()
                await self.wire.ended.wait()
            # Silence is counted, not timed, so that a suspended laptop or a blocked loop does not look like it.
            unanswered = unanswered + 1 if self.wire.received == heard else 0
            if unanswered >= self._patience and not self.is_dead:
                self.fell_silent = True
                self.connection.abort()
                return
