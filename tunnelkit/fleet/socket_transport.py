"""The two ways to fleet's socket on the gateway: socket forwarding or, failing that, `fleetctl fd-forward`."""

import asyncio
import logging

import httpx2

from tunnelkit.api.tunnel import Tunnel
from tunnelkit.errors import TargetError, our_bug
from tunnelkit.http import Transport
from tunnelkit.http.backend import PooledStream
from tunnelkit.http.transport import PooledTransport
from tunnelkit.model.secrets import printable
from tunnelkit.relay.remote import RemoteStream
from tunnelkit.runtime.tasks import TaskScope

log = logging.getLogger("tunnelkit.fleet")

IDLE_SESSION = 1.0
"""Seconds for which an unused SSH session is kept. sshd allows few (MaxSessions), and others may be waiting."""

_CANNOT_RUN = (126, 127)
"""A shell exits with these for a command that is not executable, and for one that it cannot find."""

_NOT_HTTP = "The account may have a forced command, or a shell that prints something as it starts."


class SocketTransport(PooledTransport):
    """A transport that reaches fleet's socket by SSH forwarding or, if that is refused, through `fleetctl fd-forward`.

    Once the command has worked, it is always used. Requests then take turns in one SSH session, which is closed when it
    is idle, because sshd allows few sessions and an idle one would keep others waiting.
    """

    def __init__(self, tunnel: Tunnel, path: str) -> None:
        super().__init__(self._start_command, max_connections=1, idle_expiry=IDLE_SESSION)
        self._tunnel = tunnel
        self._path = path
        self._forwarded = Transport(tunnel, path)
        self._by_command = False
        self._crashes: list[Exception] = []
        self._closer = TaskScope(self._crashes.append)

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        """Send a request by whichever way works. If neither does, the error gives both causes."""
        refusal = ""
        if not self._by_command:
            try:
                return await self._forwarded.handle_async_request(request)
            except httpx2.ConnectError as error:
                if not isinstance(error.__cause__, TargetError):
                    raise
                # Nothing was sent, so even a write may take the other way.
                log.debug("%s Trying fleetctl fd-forward.", error.__cause__)
                refusal = f"{error.__cause__}\n"
        try:
            reply = await super().handle_async_request(request)
        except httpx2.TransportError as error:
            if isinstance(error.__cause__, _NeverConnected):
                # The pool saw a read fail, which leaves a write in doubt. We know that fleet never got the request.
                raise httpx2.ConnectError(f"{refusal}{error.__cause__}") from error.__cause__
            if refusal and isinstance(error, httpx2.RemoteProtocolError):
                problem = TargetError(f"{refusal}`fleetctl fd-forward` gave no HTTP reply: {error} {_NOT_HTTP}")
                raise httpx2.ConnectError(str(problem)) from problem
            error.args = (f"{refusal}{error}",)
            raise
        self._by_command = True
        return reply

    async def aclose(self) -> None:
        """Close the connections and the session. Raises TunnelError if the task that closes idle sessions crashed."""
        self._closer.cancel()
        await self._forwarded.aclose()
        await super().aclose()
        if self._crashes:
            raise our_bug(self._crashes.pop())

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

    _plain: RemoteStream

    async def check_end(self) -> None:
        """Wait for the command to exit, and raise TargetError if it failed."""
        status = await self._plain.wait()
        said = printable(self._plain.stderr.decode(errors="replace"))
        if status in _CANNOT_RUN:
            raise _NeverConnected(
                f"`fleetctl fd-forward` cannot run there: {said}. Put fleetctl on the gateway's PATH."
            )
        # fleetctl exits with 0 when it cannot reach the socket, so only its words tell.
        if "Failed dialing" in said:
            raise _NeverConnected(f"`fleetctl fd-forward` says: {said}. Check the endpoint, and that fleet is running.")
        if status:
            raise TargetError(f"`fleetctl fd-forward` exited with {status}: {said or 'it gave no reason'}.")
