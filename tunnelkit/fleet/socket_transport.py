"""The two ways to fleet's socket on the gateway: socket forwarding or, failing that, `fleetctl fd-forward`."""

import asyncio
import logging
from typing import TYPE_CHECKING

import httpx2

from tunnelkit.errors import TargetError
from tunnelkit.http import Transport
from tunnelkit.http.backend import PooledStream
from tunnelkit.http.transport import PooledTransport
from tunnelkit.model.secrets import printable
from tunnelkit.runtime.tasks import TaskScope

if TYPE_CHECKING:
    from tunnelkit.api.tunnel import Tunnel
    from tunnelkit.relay.remote import RemoteStream

log = logging.getLogger("tunnelkit.fleet")

IDLE_SESSION = 1.0
"""Seconds for which an unused SSH session is kept. sshd allows few (MaxSessions), and others may be waiting."""

_CANNOT_RUN = (126, 127)
"""A shell exits with these for a command that is not executable, and for one that it cannot find."""


class SocketTransport(httpx2.AsyncBaseTransport):
    """A transport that forwards the socket or, if that is refused, runs the command, and from then on always does."""

    def __init__(self, tunnel: "Tunnel", path: str) -> None:
        self._forwarded = Transport(tunnel, path)
        self._command = _CommandTransport(tunnel, path)
        self._by_command = False

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        if self._by_command:
            return await self._command.handle_async_request(request)
        try:
            return await self._forwarded.handle_async_request(request)
        except httpx2.ConnectError as error:
            refusal = error.__cause__
            if not isinstance(refusal, TargetError):
                raise
        # Nothing was sent, so even a write may take the other way.
        return await self._fall_back(request, refusal)

    async def aclose(self) -> None:
        await self._forwarded.aclose()
        await self._command.aclose()

    async def _fall_back(self, request: httpx2.Request, refusal: TargetError) -> httpx2.Response:
        """Try the command after the socket was refused. If the command cannot serve either, give both causes."""
        log.debug("%s Trying fleetctl fd-forward.", refusal)
        try:
            reply = await self._command.handle_async_request(request)
        except httpx2.RemoteProtocolError as error:
            problem = TargetError(
                f"{refusal}\n`fleetctl fd-forward` gave no HTTP reply: {error} "
                "The account may have a forced command, or a shell that prints something as it starts."
            )
            raise httpx2.ConnectError(str(problem)) from problem
        except httpx2.TransportError as error:
            if not isinstance(error.__cause__, TargetError):
                raise
            raise httpx2.ConnectError(f"{refusal}\n{error}") from error.__cause__
        self._by_command = True
        return reply


class _CommandTransport(PooledTransport):
    """A transport over one SSH session of `fleetctl fd-forward`, which it closes when that is idle.

    Requests take the session in turn. With more sessions, idle ones would hold the places that others wait for.
    """

    def __init__(self, tunnel: "Tunnel", path: str) -> None:
        super().__init__(self._start_command, max_connections=1, idle_expiry=IDLE_SESSION)
        self._tunnel = tunnel
        self._path = path
        # This scope belongs to the fleet client, which only borrows the tunnel. So a crash in it is logged and fails
        # no tunnel; it would merely leave the session open until `aclose`.
        self._closer = TaskScope()

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        try:
            return await super().handle_async_request(request)
        except httpx2.TransportError as error:
            if isinstance(error.__cause__, _NeverConnected):
                # The pool saw a read fail, which leaves a write in doubt. We know that fleet never got the request.
                raise httpx2.ConnectError(str(error.__cause__)) from error.__cause__
            raise

    async def aclose(self) -> None:
        self._closer.cancel()
        await super().aclose()

    async def _start_command(self, origin: str) -> PooledStream:
        stream = await self._tunnel.open_remote(["fleetctl", "fd-forward", self._path], forward_agent=False)
        if not self._closer:
            self._closer.spawn(self._close_when_idle)
        return _CommandStream(stream)

    async def _close_when_idle(self) -> None:
        """Close the session once it has expired. The pool itself would do so only at its next request."""
        while any(not connection.is_closed() for connection in self.pool.connections):
            await asyncio.sleep(IDLE_SESSION / 4)
            for connection in self.pool.connections:
                if connection.has_expired():
                    await connection.aclose()


class _NeverConnected(TargetError):
    """`fleetctl fd-forward` did not get as far as the socket, so fleet has seen no request."""


class _CommandStream(PooledStream):
    """One run of `fleetctl fd-forward`, whose stdin and stdout stand in for the socket."""

    def __init__(self, stream: "RemoteStream") -> None:
        super().__init__(stream)
        self._remote = stream

    async def check_end(self) -> None:
        """Wait for the command to exit, and raise TargetError if it failed."""
        status = await self._remote.wait()
        said = printable(self._remote.stderr.decode(errors="replace"))
        if status in _CANNOT_RUN:
            raise _NeverConnected(
                f"`fleetctl fd-forward` cannot run there: {said}. Put fleetctl on the gateway's PATH."
            )
        # fleetctl exits with 0 when it cannot reach the socket, so only its words tell.
        if "Failed dialing" in said:
            raise _NeverConnected(f"`fleetctl fd-forward` says: {said}. Check the endpoint, and that fleet is running.")
        if status:
            raise TargetError(f"`fleetctl fd-forward` exited with {status}: {said or 'it gave no reason'}.")
