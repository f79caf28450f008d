"""Reverse forwards: the gateway listens, and the target is on this side."""

import asyncio
import logging
import socket
import sys
from dataclasses import replace
from typing import cast

import anyio
import asyncssh

from tunnelkit.errors import ListenError, TargetError, TargetReason, TunnelError
from tunnelkit.forward.admission import Shortage
from tunnelkit.forward.base import BaseForward, Resources
from tunnelkit.forward.gateway_listener import listen_on_gateway, listen_refused
from tunnelkit.model.addresses import Endpoint, ForwardSpec
from tunnelkit.model.routes import is_loopback
from tunnelkit.relay.budget import FLOOR
from tunnelkit.relay.channel import Channel
from tunnelkit.relay.opener import TARGET_CAUSES, LinkDied
from tunnelkit.runtime import network, sockets
from tunnelkit.ssh.link import Link

log = logging.getLogger(__name__)

_RELEASE_PATIENCE = 1.5


class ReverseForward(BaseForward):
    """A forward whose listener is on the gateway. That goes with its link, and is asked for again on the next."""

    def __init__(self, spec: ForwardSpec, resources: Resources) -> None:
        super().__init__(spec, resources)
        self._servers: list[asyncssh.SSHListener] = []
        self._is_stopped = False

    @property
    def needs_set_up(self) -> bool:
        return True

    async def bind(self, remembered_port: int) -> None:
        """Warn of a port that is open to the gateway's network. There is nothing to bind on this machine."""
        where, target = self.spec.listen, self.spec.target
        if sys.platform == "win32" and isinstance(target, Endpoint) and target.path:
            raise ListenError(f"Cannot forward to {target}: a socket on this machine needs a Unix system.")
        if where.host and (where.diallable != where or not is_loopback(where.host)):
            log.warning(
                "%s listens beyond the gateway's loopback, on %s, open to anyone who can reach it "
                "(if GatewayPorts in sshd_config allows that).",
                self.name,
                where,
            )

    def stop_listening(self, serve_waiting: bool = False) -> None:
        if not self._is_stopped:
            self._close_servers()
        self._is_stopped = True

    async def listen_again(self) -> None:
        self._is_stopped = False
        self._link = None  # The engine then sets the forward up anew.

    async def wait_until_free(self) -> None:
        with anyio.move_on_after(_RELEASE_PATIENCE):
            for server in self._servers:
                await server.wait_closed()

    async def _set_up_on(self, link: Link) -> None:
        # The request has a task of its own, because cancelling it would leave the gateway listening for nobody.
        answered = asyncio.Event()
        failures: list[TunnelError] = []

        async def request() -> None:
            try:
                await self._listen_on(link)
            except TunnelError as error:
                failures.append(error)
            answered.set()

        self._resources.tasks.spawn(request)
        await answered.wait()
        if failures:
            raise failures.pop()

    async def _listen_on(self, link: Link) -> None:
        self._close_servers()  # Their link may have been replaced, and yet be alive.
        # A free port that the gateway picked on the first link is asked for by number on later ones.
        where = replace(self.spec.listen, port=self.listening_on.port)

        def accept(*origin: object) -> asyncssh.SSHTCPSession[bytes]:
            return cast(asyncssh.SSHTCPSession[bytes], self._accept(link))  # asyncssh awaits it.

        servers = await listen_on_gateway(link, where, accept, self._resources.opener.sizes(FLOOR, for_many=True))
        if link.is_dead or link.is_retired:
            for server in servers:
                server.close()
            raise LinkDied(f"The link to {link.hop} has been lost or replaced.")
        if not servers:
            raise listen_refused(link, where, had_it=bool(self._servers))
        self._servers = servers
        self.listening_on = replace(where, port=servers[0].get_port())
        if self._is_stopped:
            self._close_servers()

    def _close_servers(self) -> None:
        for server in self._servers:
            server.close()

    async def _accept(self, link: Link) -> Channel:
        """Take a client from the gateway. The target is reached first, so that the client is refused if that fails."""
        resources = self._resources
        self._admit()
        try:
            target = await self._reach_target()
            if self._is_stopped or link.is_dead:
                target.close()
                self.counters.failed("closed" if self._is_stopped else "link_lost")
                raise asyncssh.ChannelOpenError(asyncssh.OPEN_CONNECT_FAILED, "The forward has closed")
        except BaseException:
            resources.admission.release()
            raise
        channel = self._new_channel(link)
        self._relay(target, channel)
        return channel

    def _new_channel(self, link: Link) -> Channel:
        opener = self._resources.opener
        channel = Channel(link, opener.budget, self.counters, opener.channels)
        channel.first_window = FLOOR
        return channel

    def _relay(self, target: socket.socket, channel: Channel) -> None:
        async def hand_over(_: socket.socket) -> Channel:
            return channel  # asyncssh confirms the channel as soon as `_accept` returns, so before this runs.

        self._serve(target, hand_over)

    def _admit(self) -> None:
        """Take a slot, or turn the client away. The gateway has accepted it already, so it cannot wait in a backlog."""
        admission = self._resources.admission
        shortage = admission.shortage()
        if shortage is None:
            return admission.take()
        if shortage is Shortage.CONNECTIONS:
            self.counters.failed("limit", f"{self.name} turned a client away: max_connections are open.")
        else:
            self.counters.failed("descriptors", f"{self.name} turned a client away: raise `ulimit -n`.")
        raise asyncssh.ChannelOpenError(asyncssh.OPEN_RESOURCE_SHORTAGE, "Too many connections")

    async def _reach_target(self) -> socket.socket:
        assert isinstance(self.spec.target, Endpoint)
        try:
            return await self._reach(self.spec.target)
        except TargetError as error:
            raise asyncssh.ChannelOpenError(asyncssh.OPEN_CONNECT_FAILED, str(error)) from None

    async def _reach(self, target: Endpoint) -> socket.socket:
        """Connect to a target on this side. A failure is counted, and raised as TargetError."""
        try:
            return await connect_here(target, self._resources.settings.target_timeout)
        except TargetError as error:
            self.counters.failed(
                TARGET_CAUSES[error.reason],
                f"Cannot reach {target}, the target of {self.name}: {error}.",
            )
            raise


async def connect_here(target: Endpoint, timeout: float) -> socket.socket:
    """Return a socket to a target on this side. Raises TargetError, whose text is only the cause."""
    reason: TargetReason
    try:
        with anyio.fail_after(timeout):
            if sys.platform != "win32" and target.path:
                sock = await network.connect([network.Address(socket.AF_UNIX, target.path)])
            else:
                sock = await network.connect(await network.look_up(target.host, target.port))
    except TimeoutError:
        raise TargetError("timed out", "timeout") from None
    except OSError as error:
        reason = "refused" if isinstance(error, ConnectionRefusedError) else "unreachable"
        raise TargetError(error.strerror or str(error), reason) from None
    sockets.limit_unsent(sock)
    return sock
