"""Joining a stream or a remote command to this process's stdin and stdout.

Those are read and written in threads, because they may be files, which no event loop can watch.
"""

import contextlib
import math
import os
import select
import sys
from collections.abc import AsyncIterator

import anyio
import anyio.abc

from tunnelkit.errors import TunnelError
from tunnelkit.relay.remote import STDOUT, RemoteCommand
from tunnelkit.relay.stream import PeerGone, Stream
from tunnelkit.relay.upstream import READ_SIZE
from tunnelkit.runtime.threads import in_thread

QUIET_STDIN = 1.0
"""SSH does not say whether a target has closed or only half-closed. So after its EOF, stdin is passed on until it
ends or has been quiet for this long."""

_BROKEN_PIPE = 141
"""What a shell reports for a process that SIGPIPE ended."""


async def join_command(command: RemoteCommand) -> int:
    """Feed a remote command and print its output until it ends. Return its exit status, or 141 if our reader left."""

    async def feed() -> None:
        with contextlib.suppress(anyio.BrokenResourceError, anyio.ClosedResourceError):  # It need not read it all.
            while chunk := await _read_stdin():
                await command.send(chunk)
            await command.send_eof()

    with contextlib.suppress(BrokenPipeError):
        async with _tasks() as group:
            group.start_soon(feed)
            async for descriptor, chunk in command.output():
                await in_thread(_write, descriptor, chunk)
            status = await command.wait()
            group.cancel_scope.cancel()
        return status
    return _BROKEN_PIPE


async def join_stream(stream: Stream) -> int:
    """Copy stdin to a stream and the stream to stdout, until both have ended. Return 0, or 141 if our reader left."""
    pipe = _StdioPipe(stream)
    with contextlib.suppress(BrokenPipeError):
        async with _tasks() as group:
            group.start_soon(pipe.feed)
            await pipe.print()
        return 0
    return _BROKEN_PIPE


class _StdioPipe:
    """The two directions of `join_stream`, each of which ends by itself."""

    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self._printed_all = anyio.Event()
        self._reading = anyio.CancelScope()

    async def print(self) -> None:
        async for chunk in self._stream:
            await in_thread(_write, STDOUT, chunk)
        with open(os.devnull, "wb") as nothing:  # This gives our reader its EOF while this process goes on.
            os.dup2(nothing.fileno(), STDOUT)
        self._printed_all.set()
        self._reading.deadline = anyio.current_time() + QUIET_STDIN

    async def feed(self) -> None:
        try:
            with contextlib.suppress(PeerGone):  # The target need not read it all.
                while chunk := await self._read():
                    await self._stream.send(chunk)
                await self._stream.send_eof()
        except anyio.BrokenResourceError:
            await self._printed_all.wait()  # What arrived before the cut is printed first.
            raise

    async def _read(self) -> bytes:
        deadline = anyio.current_time() + QUIET_STDIN if self._printed_all.is_set() else math.inf
        with anyio.CancelScope(deadline=deadline) as self._reading:
            return await _read_stdin()
        return b""


@contextlib.asynccontextmanager
async def _tasks() -> AsyncIterator[anyio.abc.TaskGroup]:
    """Give a task group that raises its first error as itself, and not inside an ExceptionGroup."""
    try:
        async with anyio.create_task_group() as group:
            yield group
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None


async def _read_stdin() -> bytes:
    return await in_thread(_read) if sys.stdin else b""  # If stdin was closed, descriptor 0 is another file.


def _read() -> bytes:
    while True:
        try:
            return os.read(0, READ_SIZE)
        except BlockingIOError:  # Whoever shares the descriptor has made it non-blocking.
            select.select([0], [], [])
        except OSError:
            return b""


def _write(descriptor: int, data: bytes) -> None:
    rest = memoryview(data)
    while rest:
        try:
            rest = rest[os.write(descriptor, rest) :]
        except BlockingIOError:
            select.select([], [descriptor], [])
        except BrokenPipeError:
            raise
        except OSError as error:
            raise TunnelError(f"Cannot write the output: {error.strerror}.") from None
