"""Reverse forwards: the gateway listens, and the target is on this side. They are set up anew on every link."""

import asyncio
import contextlib
import os
import socket
from dataclasses import replace
from typing import Any

import asyncssh

from tunnelkit.config.addresses import Endpoint
from tunnelkit.errors import ListenError
from tunnelkit.forward import sockets
from tunnelkit.forward.channel import Channel
from tunnelkit.forward.forwards import Forward
from tunnelkit.forward.hub import FLUSH_PATIENCE
from tunnelkit.forward.relay import Relay
from tunnelkit.forward.window import FLOOR
from tunnelkit.ssh.carrier import connect_to_any, look_up
from tunnelkit.ssh.link import Link

_CAUSES: dict[type, str] = {ConnectionRefusedError: "refused", TimeoutError: "timeout"}


class ReverseForward(Forward):
    _server: asyncssh.SSHListener | None = None
    _stopped = False

    async def aclose(self) -> None:
        server = self._server if self._settled_on and not self._settled_on.is_dead else None
        await super().aclose()
        if server is not None:  # so that the port is free when this returns
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(server.wait_closed(), FLUSH_PATIENCE)

    async def _set_up_on(self, link: Link) -> None:
        # A cancelled request would still get the gateway listening, with nobody left to stop it.
        await asyncio.shield(self._hub.spawn(self._listen_on(link)))

    async def _listen_on(self, link: Link) -> None:
        # A free port that the gateway picked on the first link is asked for by number on later ones.
        where = replace(self._spec.listen, port=self._listen.port)
        sizes = self._hub.opening_sizes(FLOOR)

        def accept(*origin: object) -> Any:
            return self._accept(link)

        try:
            if where.path:
                server = await link.connection.create_unix_server(accept, where.path, **sizes)
            else:
                server = await link.connection.create_server(accept, where.host or "localhost", where.port, **sizes)
                self._listen = Endpoint(where.host, server.get_port()).diallable
        except asyncssh.ChannelListenError as error:
            if link.is_dead:
                return
            shown = where if where.host or where.path else f"port {where.port}"
            stale = "StreamLocalBindUnlink" if where.path else "ClientAliveInterval"
            raise ListenError(
                f"The {link.hop} will not listen on {shown}. It is in use, perhaps by a lost session "
                f"({stale} in sshd_config frees it), or prohibited (AllowTcpForwarding, PermitListen)."
            ) from error
        self._server = server
        if self._stopped:
            server.close()

    def _stop_listening(self, serve_waiting: bool = False) -> None:
        self._stopped = True
        if self._server is not None and self._settled_on is not None and not self._settled_on.is_dead:
            self._server.close()
        self._server = None

    async def _accept(self, link: Link) -> Channel:
        """Reach the target first, so that the gateway's client is refused if that fails."""
        hub, target = self._hub, self._spec.target
        assert target is not None
        if len(hub.relays) >= hub.settings.max_connections:  # the backlog is the gateway's, so it cannot wait there
            hub.report(self._counters, "limit", f"{self.name} turned a client away: max_connections are open.", None)
            raise asyncssh.ChannelOpenError(asyncssh.OPEN_RESOURCE_SHORTAGE, "Too many connections")
        dialling = hub.spawn(_connect(target, hub.settings.target_timeout))
        await asyncio.wait([dialling])
        error = ConnectionAbortedError() if dialling.cancelled() else dialling.exception()
        if error is not None:
            cause = _CAUSES.get(type(error), "unreachable")
            number = getattr(error, "errno", None) or 0
            why = os.strerror(number) if number > 0 else str(error) or "timed out"
            hub.report(self._counters, f"target_{cause}", f"Cannot reach {target}, the target of {self.name}: {why}.")
            raise asyncssh.ChannelOpenError(asyncssh.OPEN_CONNECT_FAILED, why)

        sockets.limit_unsent(dialling.result())
        channel = Channel(link, hub.budget, self._counters, hub.channels)
        channel.first_window = FLOOR

        async def opened(relay: Relay) -> Channel:
            # asyncssh confirms the channel as soon as we return, so before this task first runs.
            if channel.ssh is None or link.is_dead:
                raise link.error
            return channel

        relay = hub.serve(dialling.result(), self._counters, opened)
        assert relay.opening is not None
        relay.opening.add_done_callback(lambda _: None if relay.is_joined else channel.discard())
        return channel


async def _connect(target: Endpoint, timeout: float) -> socket.socket:
    async with asyncio.timeout(timeout):
        if target.path:
            return await connect_to_any([(socket.AF_UNIX, socket.SOCK_STREAM, 0, "", target.path)], timeout)
        return await connect_to_any(await look_up(target.host, target.port), timeout)
