"""One live SSH connection to a hop, with the jump hosts' links that carry it."""

import asyncio
import time

import asyncssh

from tunnelkit.config.secrets import printable
from tunnelkit.errors import GatewayError
from tunnelkit.ssh import internals
from tunnelkit.ssh.algorithms import transport_options
from tunnelkit.ssh.login import Login
from tunnelkit.ssh.proxy import Proxy
from tunnelkit.ssh.route import Hop
from tunnelkit.ssh.wire import Wire

DEFAULT_KEEPALIVE_COUNT = 3


class Link:
    def __init__(
        self,
        hop: Hop,
        connection: asyncssh.SSHClientConnection,
        wire: Wire,
        login: Login,
        carrier: "Link | Proxy | None",
    ) -> None:
        self.hop, self.connection, self.wire = hop, connection, wire
        self.round_trip = 1.0
        """The shortest seen, in seconds: that of the path itself, without the queues that our own traffic builds."""
        self.writes = 0
        """How often any channel has written. Windows tell from it whether they have the link to themselves."""
        self._login, self._carrier = login, carrier
        self._cause = ""
        internals.streamline(connection, any("cbc" in name for name in transport_options(hop)["encryption_algs"]))

    @property
    def is_dead(self) -> bool:
        return self.wire.closed

    @property
    def error(self) -> GatewayError:
        """Why a dead link died, naming the first hop that was lost."""
        if isinstance(self._carrier, Link) and self._carrier._login.lost and not self._cause:
            return self._carrier.error
        lost = self._login.lost
        said = "" if isinstance(lost, asyncssh.ConnectionLost) else getattr(lost, "strerror", None) or str(lost or "")
        cause = self._cause or printable(said) or "the other side closed the connection"
        return GatewayError(f"The link to {self.hop} was lost: {cause[:1].lower()}{cause[1:]}.")

    def note_round_trip(self, seconds: float) -> None:
        self.round_trip = min(self.round_trip, seconds)

    async def ping(self) -> None:
        """Return once the gateway has shown that it is answering, or the link is dead."""
        started, heard = time.monotonic(), self.wire.received
        if internals.can_ping(self.connection):
            await internals.ping(self.connection)
            self.note_round_trip(time.monotonic() - started)
        else:
            while self.wire.received == heard and not self.is_dead:
                await asyncio.sleep(0.1)

    async def keep_alive(self) -> None:
        """Return when the link is dead, which it also is once too many keepalives go unanswered."""
        interval, limit = self.hop.keepalive, self.hop.config.server_alive_count_max or DEFAULT_KEEPALIVE_COUNT
        if not internals.can_ping(self.connection):
            self.connection.set_keepalive(interval, limit)
            interval = 0
        pings = {asyncio.create_task(self.ping())}  # the first measures the round trip
        unanswered = 0
        try:
            while not self.is_dead:
                heard = self.wire.received
                try:
                    async with asyncio.timeout(interval or None):
                        await self.wire.ended.wait()
                except TimeoutError:
                    # Counted, not timed, so that a suspended laptop or a blocked loop does not look like silence.
                    unanswered = 0 if self.wire.received != heard else unanswered + 1
                    if unanswered >= limit:
                        self._cause = f"it did not answer {limit} keepalives, sent {interval:g} s apart"
                        self.connection.abort()
                        break
                    pings = {ping for ping in pings if not ping.done()}
                    if len(pings) < limit:
                        pings.add(asyncio.create_task(self.ping()))
            await self.wire.ended.wait()
        finally:
            for ping in pings:
                ping.cancel()

    async def aclose(self) -> None:
        """Close this link and all beneath it. It never waits for the other side."""
        link: Link | Proxy | None = self
        wires = []
        while isinstance(link, Link):  # all at once, so that a cancelled close still releases
            link.connection.close()
            wires.append(link.wire)
            link = link._carrier
        if link is not None:
            await link.aclose()
        for wire in wires:
            await wire.ended.wait()
