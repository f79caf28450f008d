"""Upstreams whose channel is in another process's tunnel. lending.py is the other side."""

import contextlib
from collections.abc import Callable

from tunnelkit.control import commands
from tunnelkit.control.commands import Controller
from tunnelkit.errors import GatewayError, TargetError, TunnelError
from tunnelkit.relay.counters import Counters
from tunnelkit.relay.upstream import READ_SIZE
from tunnelkit.runtime.tasks import Changes, TaskScope


class BorrowedUpstream:
    """An Upstream that owns a task for each direction. Each holds at most one chunk ahead of its reader."""

    def __init__(self, tunnel: Controller, number: int, tasks: TaskScope) -> None:
        self.on_change: Callable[[], None] = lambda: None
        self.backlog: list[bytes] = []
        self.eof = False
        self.closed = False
        self.cut = False
        self.was_reset = False
        self.counters = Counters()
        """It stays empty, as the running tunnel does the counting."""
        self.error = GatewayError("The running tunnel was closed.")
        self.accepts_data = True
        self._tunnel = tunnel
        self._number = number
        self._tasks = tasks
        self._unsent = bytearray()
        self._wants_eof = False
        self._changes = Changes()
        self._receiving = tasks.spawn(self._receive_all)
        self._sending = tasks.spawn(self._send_all)

    @property
    def buffered(self) -> int:
        return sum(map(len, self.backlog))

    @property
    def unsent(self) -> int:
        return len(self._unsent)

    def take(self) -> bytes:
        self._changes.notify()
        return self.backlog.pop(0)

    def take_batch(self) -> bytes:
        return self.take()

    def delivered(self, size: int) -> None:
        """Taking a chunk has already made room for the next."""

    def has_room(self) -> bool:
        return len(self._unsent) < READ_SIZE

    def write(self, data: bytes | memoryview) -> None:
        self._unsent += data
        self._changes.notify()

    def write_eof(self) -> None:
        self._wants_eof = True
        self._changes.notify()

    def close(self) -> None:
        self.closed = True
        self.accepts_data = False
        self._receiving.cancel()
        self._changed()

    def discard(self, flush: bool = False) -> None:
        self.on_change = lambda: None
        if not flush:
            self._sending.cancel()
        self.close()

    async def _receive_all(self) -> None:
        try:
            while chunk := await self._receive():
                self.backlog.append(chunk)
                self.on_change()
                await self._changes.until(lambda: not self.backlog)
            self.eof = True
            self._changed()
            await self._after_eof()
        except TargetError:
            self.was_reset = True
            self.close()
        except TunnelError as error:
            self._cut_by(error)

    async def _receive(self) -> bytes:
        return await self._tunnel.call(commands.receive, self._number)

    async def _after_eof(self) -> None:
        """A connection stays open for sending."""

    async def _send_all(self) -> None:
        try:
            await self._send_until_eof()
        except TargetError:  # The target has gone, and what it sent before is still to be received.
            self.accepts_data = False
            self._unsent.clear()
            self._changed()
        except TunnelError as error:
            await self._changes.until(lambda: self.eof or self.closed)  # What arrived before the cut comes first.
            self._cut_by(error)
        finally:
            self._tasks.spawn(self._give_back)

    async def _send_until_eof(self) -> None:
        while True:
            await self._changes.until(lambda: self._unsent or self._wants_eof or self.closed)
            if not self._unsent:
                break
            data = bytes(self._unsent)
            self._unsent.clear()
            self.on_change()
            await self._tunnel.call(commands.send, self._number, data)
        if self._wants_eof:
            await self._tunnel.call(commands.send_eof, self._number)

    async def _give_back(self) -> None:
        await self._changes.until(lambda: self.closed)
        with contextlib.suppress(TunnelError):
            await self._tunnel.call(commands.close_stream, self._number)

    def _cut_by(self, error: TunnelError) -> None:
        if not self.closed:
            self.error = GatewayError(str(error))
            self.cut = True
            self.close()

    def _changed(self) -> None:
        self._changes.notify()
        self.on_change()


class BorrowedSession(BorrowedUpstream):
    """The Session of a remote command."""

    returncode: int | None = None

    def send_signal(self, name: str) -> None:
        async def send() -> None:
            with contextlib.suppress(TunnelError):
                await self._tunnel.call(commands.signal, self._number, name)

        self._tasks.spawn(send)

    async def _receive(self) -> bytes:
        from tunnelkit.relay.channel import Stderr  # It loads asyncssh, which a borrower of connections does without.

        is_stderr, chunk = await self._tunnel.call(commands.receive_output, self._number)
        return Stderr(chunk) if is_stderr else chunk

    async def _after_eof(self) -> None:
        self.returncode = await self._tunnel.call(commands.exit_status, self._number)
        self.close()
