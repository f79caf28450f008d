"""Reverse forwards: the gateway listens, and the target is on this side."""

import asyncio
import ipaddress
import logging
import socket
from dataclasses import replace
from typing import cast

import anyio
import asyncssh

from tunnelkit.errors import ListenError, TargetError, TargetReason, TunnelError
from tunnelkit.forward.admission import Shortage
from tunnelkit.forward.base import Forward, Resources
from tunnelkit.model.addresses import EVERY_ADDRESS, Endpoint, ForwardSpec, is_ip_address
from tunnelkit.relay.budget import FLOOR
from tunnelkit.relay.channel import Channel
from tunnelkit.relay.opener import TARGET_CAUSES, LinkDied
from tunnelkit.runtime import network, sockets
from tunnelkit.ssh.link import Link

log = logging.getLogger(__name__)

_RELEASE_PATIENCE = 1.5


class ReverseForward(Forward):
    """Owns a listener on the gateway, which goes with its link and is asked for again on the next."""

    def __init__(self, spec: ForwardSpec, resources: Resources) -> None:
        super().__init__(spec, resources)
        self._server: asyncssh.SSHListener | None = None
        self._is_stopped = False

    @property
    def needs_set_up(self) -> bool:
        return True

    async def bind(self, remembered_port: int) -> None:
        """Warn of a port that is open to the gateway's network. There is nothing to bind on this machine."""
        where = self.spec.listen
        if where.host and not _is_loopback(where.host):
            log.warning(
                "%s listens beyond the gateway's loopback, on %s, open to anyone who can reach it "
                "(if GatewayPorts in sshd_config allows that).",
                self.name,
                where,
            )

    def stop_listening(self, serve_waiting: bool = False) -> None:
        if self._server is not None and not self._is_stopped:
            self._server.close()
        self._is_stopped = True

    async def listen_again(self) -> None:
        self._is_stopped = False
        self._link = None  # The engine sets it up anew.

    async def wait_until_free(self) -> None:
        if self._server is not None:
            with anyio.move_on_after(_RELEASE_PATIENCE):
                await self._server.wait_closed()

    async def _set_up_on(self, link: Link) -> None:
        # The request has a task of its own. Cancelled, it would leave the gateway listening, with nobody to stop it.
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
        if self._server is not None:  # Its link may have been replaced, and yet be alive.
            self._server.close()
        # A free port that the gateway picked on the first link is asked for by number on later ones.
        where = replace(self.spec.listen, port=self.listening_on.port)
        sizes = self._resources.opener.sizes(FLOOR)

        def accept(*origin: object) -> asyncssh.SSHTCPSession[bytes]:
            return cast(asyncssh.SSHTCPSession[bytes], self._accept(link))  # asyncssh awaits it.

        try:
            if where.path:
                server = await link.connection.create_unix_server(accept, where.path, **sizes)  # type: ignore[arg-type]
            else:
                host = "" if where.host == EVERY_ADDRESS else where.host or "localhost"
                server = await link.connection.create_server(accept, host, where.port, **sizes)
                self.listening_on = Endpoint(where.host, server.get_port())
        except asyncssh.ChannelListenError as error:
            if link.is_dead:
                raise LinkDied(str(link.error)) from None
            shown = where if where.host or where.path else f"port {where.port}"
            stale = "StreamLocalBindUnlink" if where.path else "ClientAliveInterval"
            raise ListenError(
                f"The {link.hop} will not listen on {shown}. It is in use, perhaps by a lost session "
                f"({stale} in sshd_config frees it), or prohibited (AllowTcpForwarding, PermitListen)."
            ) from error
        if link.is_retired:
            server.close()
            raise LinkDied(f"The link to {link.hop} has been replaced.")
        self._server = server
        if self._is_stopped:
            server.close()

    async def _accept(self, link: Link) -> Channel:
        """Runs in a task of asyncssh's. The target is reached first, so that the client is refused if that fails."""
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
        """The backlog is the gateway's, so a client cannot wait there for a slot."""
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
        """Raises TargetError, and counts it."""
        try:
            return await connect_here(target, self._resources.settings.target_timeout)
        except TargetError as error:
            self.counters.failed(
                TARGET_CAUSES[error.reason],
                f"Cannot reach {target}, the target of {self.name}: {error}.",
            )
            raise


def _is_loopback(host: str) -> bool:
    return ipaddress.ip_address(host).is_loopback if is_ip_address(host) else host.lower() == "localhost"


async def connect_here(target: Endpoint, timeout: float) -> socket.socket:
    """A socket to a target on this side. Raises TargetError, whose text is only the cause."""
    reason: TargetReason
    try:
        with anyio.fail_after(timeout):
            if target.path:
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
