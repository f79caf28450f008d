"""The two ways to fleet's socket on the gateway: socket forwarding or, failing that, `fleetctl fd-forward`."""

import asyncio
import logging
from typing import TYPE_CHECKING

import httpx2

from tunnelkit.config.secrets import printable
from tunnelkit.errors import TargetError
from tunnelkit.http import Transport
from tunnelkit.http.network import Connection
from tunnelkit.http.transport import UNKNOWN_OUTCOME

if TYPE_CHECKING:
    from tunnelkit import RemoteStream, Tunnel

log = logging.getLogger("tunnelkit.fleet")

IDLE_SESSION = 1.0
"""How long an unused session is kept. Sessions are few (MaxSessions), and others may be waiting for one."""


class SocketRoute(httpx2.AsyncBaseTransport):
    """Once the command has worked, it is used from then on."""

    def __init__(self, tunnel: "Tunnel", path: str) -> None:
        self._forwarded, self._command = Transport(tunnel, path), _CommandTransport(tunnel, path, max_connections=1)
        self._by_command = False

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        if self._by_command:
            return await self._command.handle_async_request(request)
        try:
            return await self._forwarded.handle_async_request(request)
        except httpx2.ConnectError as error:  # nothing was sent, so even a write may take the other way
            if not isinstance(refusal := error.__cause__, TargetError):
                raise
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

    async def aclose(self) -> None:
        await self._forwarded.aclose()
        await self._command.aclose()


class _CommandTransport(Transport):
    """One session, which requests take in turn. With more, idle ones would hold the places that others wait for."""

    _closer: asyncio.Task[None] | None = None

    async def _connect(self, origin: str) -> Connection:
        stream = await self._tunnel.open_remote(["fleetctl", "fd-forward", str(self._target)], forward_agent=False)
        return _CommandConnection(stream)

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        try:
            return await super().handle_async_request(request)
        except httpx2.TransportError as error:
            if isinstance(error.__cause__, _NeverConnected):
                raise httpx2.ConnectError(str(error).replace(UNKNOWN_OUTCOME, "").strip()) from error.__cause__
            raise
        finally:
            if self._closer is not None:
                self._closer.cancel()
            self._closer = asyncio.create_task(self._close_when_idle())

    async def aclose(self) -> None:
        if self._closer is not None:
            self._closer.cancel()
        await super().aclose()

    async def _close_when_idle(self) -> None:
        while any(not connection.is_closed() for connection in self._pool.connections):
            await asyncio.sleep(IDLE_SESSION)
            for connection in self._pool.connections:
                if connection.is_idle():
                    await connection.aclose()


class _NeverConnected(TargetError):
    """The command did not get as far as the socket."""


class _CommandConnection(Connection):
    def __init__(self, stream: "RemoteStream") -> None:
        super().__init__(stream)
        self._remote = stream

    async def _at_end(self) -> bytes:
        status, said = await self._remote.wait(), printable(self._remote.stderr.decode(errors="replace"))
        if status in (126, 127):
            raise _NeverConnected(
                f"`fleetctl fd-forward` cannot run there: {said}. Put fleetctl on the gateway's PATH."
            )
        if "Failed dialing" in said:  # and yet it exits with 0
            raise _NeverConnected(f"`fleetctl fd-forward` says: {said}. Check the endpoint, and that fleet is running.")
        if status:
            raise TargetError(f"`fleetctl fd-forward` exited with {status}: {said or 'it gave no reason'}.")
        return b""
