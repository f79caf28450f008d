"""A command on the gateway, once it has started."""

import contextlib
from abc import abstractmethod
from collections.abc import AsyncIterator

import anyio

from tunnelkit.errors import GatewayError, SettingsError, TunnelError
from tunnelkit.model.status import RemoteResult
from tunnelkit.relay.stream import Stream, StreamSet
from tunnelkit.relay.upstream import Stderr, Upstream

KEPT_STDERR = 64 * 1024
STDOUT = 1
STDERR = 2

_NO_STATUS = 255
_SIGNALLED = 128


class Session(Upstream):
    """The upstream of a remote command. What the command wrote to stderr is in the backlog as `Stderr` chunks."""

    @property
    @abstractmethod
    def returncode(self) -> int | None:
        """The command's exit status, or -N if signal N killed it. It is None until the server has said."""

    @abstractmethod
    def send_signal(self, name: str) -> None:
        """Send the command the signal of this name, such as "TERM"."""


class RemoteStream(Stream):
    """A command that runs on the gateway, as a `Stream`: `send` writes to its stdin and `receive` reads its stdout."""

    def __init__(self, channel: Session, streams: StreamSet) -> None:
        super().__init__(channel, streams)
        self._channel = channel
        self.stderr = b""
        """The last 64 KiB of stderr that came before the stdout received so far."""

    async def wait(self) -> int:
        """Wait for the command to exit, and return its status: 128 + N after signal N, or 255 if the server gave none.

        Receive to the end first, because a command whose output is not read may never exit.
        """
        while not self._channel.closed:
            self._check_open()
            await self._changes.wait()
        code = self._channel.returncode
        if code is None:
            self._check_open()
            return _NO_STATUS
        return code if code >= 0 else _SIGNALLED - code

    async def _next_data(self) -> bytes:
        while isinstance(chunk := await self._next_chunk(), Stderr):
            self.stderr = (self.stderr + chunk)[-KEPT_STDERR:]
        return chunk


class RemoteCommand(RemoteStream):
    """A RemoteStream that also gives all of the command's stderr, and can signal it. It is not public."""

    async def output(self) -> AsyncIterator[tuple[int, bytes]]:
        """Yield the chunks of both outputs in the order that they came, each with its descriptor: STDOUT or STDERR."""
        with contextlib.suppress(anyio.EndOfStream):
            while True:
                yield await self.next_output()

    async def next_output(self) -> tuple[int, bytes]:
        """Return the next item of `output`. Raises anyio.EndOfStream after the last."""
        chunk = await self._next_chunk()
        return (STDERR if isinstance(chunk, Stderr) else STDOUT), chunk

    def signal(self, name: str) -> None:
        """Send the command the signal of this name, such as "TERM"."""
        self._channel.send_signal(name)

    async def run_to_end(self, stdin: bytes, max_output: int) -> RemoteResult:
        """Feed the command, collect its output, and close the stream. A command that is given up is sent SIGTERM."""
        outcome: RemoteResult | TunnelError | None = None
        try:
            async with anyio.create_task_group() as feeding:
                feeding.start_soon(self._feed, stdin)
                try:
                    outcome = await self._collect(max_output)
                except TunnelError as error:  # The task group would wrap the error in an ExceptionGroup.
                    outcome = error
                feeding.cancel_scope.cancel()
        finally:
            if not isinstance(outcome, RemoteResult) and not self._closed:
                self.signal("TERM")
            self.abort()
        if isinstance(outcome, TunnelError):
            raise outcome
        assert outcome is not None
        return outcome

    async def _feed(self, stdin: bytes) -> None:
        with contextlib.suppress(anyio.BrokenResourceError, anyio.ClosedResourceError):  # Input may go unread.
            await self.send(stdin)
            await self.send_eof()

    async def _collect(self, max_output: int) -> RemoteResult:
        collected = {STDOUT: bytearray(), STDERR: bytearray()}
        try:
            async for descriptor, chunk in self.output():
                collected[descriptor] += chunk
                if sum(map(len, collected.values())) > max_output:
                    raise SettingsError(
                        f"The command wrote more than max_output ({max_output} bytes). Raise that, or use open_remote."
                    )
            return RemoteResult(await self.wait(), bytes(collected[STDOUT]), bytes(collected[STDERR]))
        except anyio.ClosedResourceError:
            raise GatewayError("The tunnel was closed while the command was running.") from None
