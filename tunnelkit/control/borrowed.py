"""Upstreams whose channel is in another process's tunnel. lending.py is the other side."""

import contextlib

from tunnelkit.control import commands
from tunnelkit.control.commands import Controller
from tunnelkit.errors import GatewayError, TargetError, TunnelError
from tunnelkit.relay.counters import Counters
from tunnelkit.relay.remote import Session
from tunnelkit.relay.upstream import READ_SIZE, Stderr, Upstream
from tunnelkit.runtime.tasks import Changes, TaskScope


class BorrowedUpstream(Upstream):
    """Owns a task for each direction. Each holds at most one chunk ahead of its reader."""

    def __init__(self, tunnel: Controller, number: int, tasks: TaskScope) -> None:
        super().__init__(Counters())  # They stay empty, as the running tunnel does the counting.
        self._error = GatewayError("The running tunnel was closed.")
        self._target_has_gone = False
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

    @property
    def accepts_data(self) -> bool:
        return not (self.closed or self._target_has_gone)

    @property
    def error(self) -> GatewayError:
        return self._error

    def delivered(self, size: int) -> None:
        self._changes.notify()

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
        self._receiving.cancel()
        self._changed()

    def _let_go(self, flush: bool) -> None:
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
            self._target_has_gone = True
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
            self._error = GatewayError(str(error))
            self.cut = True
            self.close()

    def _changed(self) -> None:
        self._changes.notify()
        self.on_change()


class BorrowedSession(BorrowedUpstream, Session):
    """That of a remote command."""

    _returncode: int | None = None

    @property
    def returncode(self) -> int | None:
        return self._returncode

    def send_signal(self, name: str) -> None:
        async def send() -> None:
            with contextlib.suppress(TunnelError):
                await self._tunnel.call(commands.signal, self._number, name)

        self._tasks.spawn(send)

    async def _receive(self) -> bytes:
        is_stderr, chunk = await self._tunnel.call(commands.receive_output, self._number)
        return Stderr(chunk) if is_stderr else chunk

    async def _after_eof(self) -> None:
        self._returncode = await self._tunnel.call(commands.exit_status, self._number)
        self.close()
