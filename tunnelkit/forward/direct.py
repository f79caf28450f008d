"""Connections that the proxy of `run --proxy` makes from this machine, because they are not meant for the gateway."""

import asyncio
import socket
from collections.abc import Sequence
from typing import cast

from tunnelkit.errors import GatewayError, TargetError
from tunnelkit.model.addresses import Endpoint
from tunnelkit.model.routes import Routes, address_of, is_loopback, normal_name
from tunnelkit.relay.counters import Counters
from tunnelkit.relay.upstream import READ_SIZE, Upstream
from tunnelkit.runtime import sockets
from tunnelkit.runtime.hosts import read_hosts
from tunnelkit.runtime.threads import in_thread


class ThisMachine:
    """The names and addresses that mean this machine's own loopback, among them those that its hosts file gives."""

    def __init__(self, routes: Routes) -> None:
        named = Routes(routes.names - {"*"})  # A route that names a host beats a line that was written for a forward.
        own = {name for name, text in read_hosts() if (address := address_of(text)) and address.is_loopback}
        self._names = {name for name in own if not named.covers_name(name)}

    def loopback_for(self, host: str) -> str | None:
        """Return what to connect to for a host that is this machine, or None for any other."""
        if is_loopback(host):
            return str(address_of(host) or "localhost")  # Not every resolver knows the names under `localhost`.
        return host if normal_name(host) in self._names else None


async def connect(target: Endpoint, hosts: Sequence[str], timeout: float) -> Upstream:
    """Connect from this machine to the target's port, at the first of these `hosts` that answers.

    Raises TargetError, which is not counted, as the tunnel has no part in it.
    """
    try:
        sock = await in_thread(socket.create_connection, (hosts[0], target.port), timeout)
    except OSError as error:
        if hosts[1:]:
            return await connect(target, hosts[1:], timeout)
        if isinstance(error, TimeoutError):
            raise TargetError(f"Connecting to {target} from this machine timed out.", "timeout") from None
        message = f"This machine cannot connect to {target}: {error.strerror}."
        raise TargetError(message, "refused" if isinstance(error, ConnectionError) else "unreachable") from None
    _, upstream = await asyncio.get_running_loop().create_connection(lambda: DirectUpstream(sock), sock=sock)
    return upstream


class DirectUpstream(Upstream, asyncio.Protocol):
    """An upstream that is a plain socket, which it owns. It reads only while less than READ_SIZE is undelivered."""

    _transport: asyncio.Transport

    def __init__(self, sock: socket.socket) -> None:
        super().__init__(Counters())  # Its bytes do not pass the gateway, so they are left out of the tunnel's counts.
        self._sock = sock
        self._buffered = 0
        self._has_room = True
        self._has_sent_eof = False

    @property
    def unsent(self) -> int:
        return 0 if self.closed else self._transport.get_write_buffer_size()

    @property
    def is_delivered(self) -> bool:
        return not self.unsent

    @property
    def buffered(self) -> int:
        return self._buffered

    @property
    def accepts_data(self) -> bool:
        return not self._has_sent_eof and not self._transport.is_closing()

    @property
    def error(self) -> GatewayError:
        return GatewayError("A connection from this machine was lost.")

    def delivered(self, size: int) -> None:
        self._buffered -= size
        if self._buffered < READ_SIZE and not self.eof and not self._transport.is_closing():
            self._transport.resume_reading()

    def has_room(self) -> bool:
        return self._has_room or self.closed

    def write(self, data: bytes | memoryview) -> None:
        self._transport.write(bytes(data))

    def write_eof(self) -> None:
        if self.accepts_data:
            self._has_sent_eof = True
            try:
                self._transport.write_eof()
            except OSError:
                self._transport.abort()

    def close(self) -> None:
        if not self._transport.is_closing():
            sockets.reset_on_close(self._sock, not self._has_sent_eof)  # A plain close would pass for an EOF.
            self._transport.close()

    def _let_go(self, flush: bool) -> None:
        if flush:
            self.close()
        elif not self._transport.is_closing():
            sockets.reset_on_close(self._sock)
            self._transport.abort()

    # The event loop calls these.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._transport.set_write_buffer_limits(0)  # The relay then reads no EOF until the kernel has all before it.

    def data_received(self, data: bytes) -> None:
        self.backlog.append(data)
        self._buffered += len(data)
        if self._buffered >= READ_SIZE:
            self._transport.pause_reading()
        self._tell_owner()

    def eof_received(self) -> bool:
        self.eof = True
        self._tell_owner()
        return True  # The other direction stays open.

    def pause_writing(self) -> None:
        self._has_room = False

    def resume_writing(self) -> None:
        self._has_room = True
        asyncio.get_running_loop().call_soon(self._tell_owner)  # asyncio is in the midst of its own write.

    def connection_lost(self, exc: Exception | None) -> None:
        self.closed = True
        self.was_reset = exc is not None
        self._tell_owner()
