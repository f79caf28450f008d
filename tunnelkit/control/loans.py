"""The tunnel's side of the streams that it carries for another process, the caller. borrowed.py is the caller's side.

Each such stream is a `Loan`. The caller passes both ends of a socket pair. The tunnel relays one end. The other is a
copy of the caller's own end, which the tunnel only holds open. That way the caller's death closes nothing, and the
relay sees an EOF only if the caller has really sent one.
"""

import contextlib
import socket
from abc import ABC, abstractmethod

import anyio
import anyio.abc

from tunnelkit.control.borrowed import OUTPUT_HEADER, StreamEnd
from tunnelkit.engine.engine import Engine
from tunnelkit.errors import GatewayError
from tunnelkit.forward.base import BaseForward
from tunnelkit.model.addresses import Endpoint, ForwardSpec
from tunnelkit.relay.relay import Relay
from tunnelkit.relay.remote import RemoteCommand
from tunnelkit.relay.stream import LinkLost
from tunnelkit.relay.upstream import READ_SIZE, Upstream
from tunnelkit.ssh.link import Link

_CLOSED = "The running tunnel was closed."
_TICK = 0.05


class PassedSockets(BaseForward):
    """A forward with no listener, whose clients are the sockets that one caller has passed to the tunnel.

    Being a forward gets those sockets counted, drained and closed like any other client. No status lists it.
    """

    is_listed = False

    def __init__(self, engine: Engine) -> None:
        super().__init__(ForwardSpec("local", Endpoint(), None, f"stream {id(self):x}"), engine.resources)
        self.counters.name = None
        self.is_lent = True

    def relay(self, sock: socket.socket, upstream: Upstream) -> Relay:
        """Join a socket to an upstream that is already open. The relay takes over both."""

        async def opened(_: socket.socket) -> Upstream:
            return upstream

        self._resources.admission.take()
        return self._serve(sock, opened)

    @property
    def needs_set_up(self) -> bool:
        return False

    async def bind(self, remembered_port: int) -> None:
        """Do nothing, as there is no listener. Neither do the methods below."""

    def stop_listening(self, serve_waiting: bool = False) -> None: ...

    async def listen_again(self) -> None: ...

    async def wait_until_free(self) -> None: ...

    async def _set_up_on(self, link: Link) -> None: ...


class Loan(ABC):
    """One stream that the tunnel carries for a caller. It holds `callers_end`, the copy, open until `close`."""

    def __init__(self, callers_end: socket.socket) -> None:
        self._callers_end = callers_end

    @property
    @abstractmethod
    def has_taken_all(self) -> bool:
        """Whether the caller's EOF has been read, or nothing more will be."""

    @abstractmethod
    def ending(self) -> StreamEnd:
        """Return how the stream ended. The caller asks this when it reads an end of file from its socket."""

    async def release(self) -> None:
        """Wait until the caller's EOF has been read, and then close.

        Closing sooner would make the tunnel's next write to the socket fail, and lose the input that is still unread.
        """
        while not self.has_taken_all:
            await anyio.sleep(_TICK)
        self.close()

    @abstractmethod
    async def abort(self) -> None:
        """Close at once, and give up what the caller has sent."""

    def close(self) -> None:
        """Close the tunnel's copy of the caller's end."""
        self._callers_end.close()


class ConnectionLoan(Loan):
    """A connection to a target, which an ordinary relay serves."""

    def __init__(self, relay: Relay, upstream: Upstream, callers_end: socket.socket) -> None:
        super().__init__(callers_end)
        self._relay = relay
        self._upstream = upstream

    @property
    def has_taken_all(self) -> bool:
        return self._relay.client_eof or self._relay.is_ending

    def ending(self) -> StreamEnd:
        upstream = self._upstream
        is_whole = self._relay.eof_passed
        cut_by = str(upstream.error) if upstream.cut else None if is_whole or upstream.was_reset else _CLOSED
        return StreamEnd(is_whole=is_whole, was_reset=upstream.was_reset, cut_by=cut_by)

    async def abort(self) -> None:
        with contextlib.closing(self):
            while not (self._relay.is_joined or self._relay.is_ending):  # The caller gave up as the stream opened.
                await anyio.sleep(_TICK)
            self._relay.abandon()


class CommandLoan(Loan):
    """A remote command. A `Relay` carries only one output, so a task copies stdout and stderr to the socket instead.

    Each chunk follows an OUTPUT_HEADER that says which of the two it belongs to.
    """

    def __init__(self, engine: Engine, command: RemoteCommand, sock: socket.socket, callers_end: socket.socket) -> None:
        super().__init__(callers_end)
        self.command = command
        self._sock = sock
        self._has_fed_all = False
        self._has_sent_all = False
        self._outcome: int | GatewayError = GatewayError(_CLOSED)
        self._ended = anyio.Event()
        self._job = engine.tasks.spawn(self._serve)

    @property
    def has_taken_all(self) -> bool:
        return self._has_fed_all or self._ended.is_set()

    def ending(self) -> StreamEnd:
        is_whole = self._has_sent_all
        return StreamEnd(is_whole=is_whole, was_reset=False, cut_by=None if is_whole else str(self._outcome))

    async def exit_status(self) -> int:
        """Wait for the command to end, and return its status. Raises GatewayError if it was cut off."""
        await self._ended.wait()
        if isinstance(self._outcome, GatewayError):
            raise self._outcome
        return self._outcome

    async def abort(self) -> None:
        self.command.abort()
        self.close()

    def close(self) -> None:
        self._job.cancel()
        super().close()

    async def _serve(self) -> None:
        try:
            async with self.command, await anyio.abc.UNIXSocketStream.from_socket(self._sock) as caller:
                async with anyio.create_task_group() as group:
                    group.start_soon(self._feed, caller)
                    await self._copy_output(caller)
                    group.cancel_scope.cancel()
        finally:
            self._sock.close()
            self._ended.set()

    async def _copy_output(self, caller: anyio.abc.ByteStream) -> None:
        try:
            async for descriptor, chunk in self.command.output():
                await caller.send(OUTPUT_HEADER.pack(descriptor, len(chunk)) + chunk)
            self._has_sent_all = True
            await caller.send_eof()
            self._outcome = await self.command.wait()
        except LinkLost as error:  # Send only the cause, because the caller's stream wraps it in a LinkLost of its own.
            self._outcome = GatewayError(str(error.__cause__))
        except (anyio.ClosedResourceError, anyio.BrokenResourceError, OSError):
            pass  # The tunnel is closing, or the caller has gone.

    async def _feed(self, caller: anyio.abc.ByteStream) -> None:
        """Copy the caller's input to the command. A command need not read all of it, so a failed send is no error."""
        with contextlib.suppress(anyio.BrokenResourceError, anyio.ClosedResourceError):
            with contextlib.suppress(anyio.EndOfStream):
                while True:
                    await self.command.send(await caller.receive(READ_SIZE))
            await self.command.send_eof()
        self._has_fed_all = True
