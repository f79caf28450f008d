"""Connections that the proxy of `run --proxy` makes from this machine, because they are not meant for the gateway."""

import asyncio
import socket
from typing import cast

from tunnelkit.errors import GatewayError, TargetError
from tunnelkit.model.addresses import Endpoint
from tunnelkit.model.routes import address_of, is_loopback, normal_name
from tunnelkit.relay.counters import Counters
from tunnelkit.relay.upstream import READ_SIZE, Upstream
from tunnelkit.runtime import sockets
from tunnelkit.runtime.hosts import read_hosts
from tunnelkit.runtime.threads import in_thread


class Bypass:
    """The hosts that a command's proxy reaches without the gateway: this machine's own loopback."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._own_names = {name for name, text in read_hosts() if (address := address_of(text)) and address.is_loopback}

    def covers(self, host: str) -> bool:
        """Whether connections to this host are made from this machine."""
        return is_loopback(host) or normal_name(host) in self._own_names

    async def open(self, target: Endpoint) -> Upstream:
        """Connect from this machine. Raises TargetError, which is not counted, as the tunnel has no part in it."""
        # Not every resolver knows that the names under `localhost` are loopback.
        host = str(address_of(target.host) or ("localhost" if is_loopback(target.host) else target.host))
        try:
            sock = await in_thread(socket.create_connection, (host, target.port), self._timeout)
        except TimeoutError:
            raise TargetError(f"Connecting to {target} from this machine timed out.", "timeout") from None
        except OSError as error:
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
        self._transport.close()

    def _let_go(self, flush: bool) -> None:
        if flush:
            self._transport.close()
        elif not self._transport.is_closing():
            sockets.reset_on_close(self._sock)
            self._transport.abort()

    # The loop calls these.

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
