"""Joining a stream or a remote command to this process's stdin and stdout.

Those are read and written in threads, because they may be files, which no event loop can watch.
"""

import contextlib
import math
import os
import select
import sys

import anyio

from tunnelkit.errors import TunnelError
from tunnelkit.relay.remote import STDOUT, RemoteCommand
from tunnelkit.relay.stream import PeerGone, Stream
from tunnelkit.relay.upstream import READ_SIZE
from tunnelkit.runtime.tasks import alongside
from tunnelkit.runtime.threads import in_thread

QUIET_STDIN = 1.0
"""SSH does not say whether a target has closed or only half-closed. So after a reply and its EOF, stdin is passed on
until it ends or has been quiet for this long. A target that sent only an EOF is taking an upload, and gets it all.
"""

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
        async with alongside(feed):
            async for descriptor, chunk in command.output():
                await in_thread(_write, descriptor, chunk)
            return await command.wait()
    return _BROKEN_PIPE


async def join_stream(stream: Stream) -> int:
    """Copy stdin to a stream and the stream to stdout, until both have ended. Return 0, or 141 if our reader left."""
    pipe = _StdioPipe(stream)
    with contextlib.suppress(BrokenPipeError):
        async with alongside(pipe.print):
            await pipe.feed()
        return 0
    return _BROKEN_PIPE


class _StdioPipe:
    """The two directions of `join_stream`, each of which ends by itself."""

    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self._printed_all = anyio.Event()
        self._reading = anyio.CancelScope()
        self._patience = math.inf
        """How long stdin may stay quiet before it is given up."""

    async def print(self) -> None:
        has_replied = False
        async for chunk in self._stream:
            has_replied = True
            await in_thread(_write, STDOUT, chunk)
        with open(os.devnull, "wb") as nothing:  # This gives our reader its EOF while this process goes on.
            os.dup2(nothing.fileno(), STDOUT)
        self._printed_all.set()
        if has_replied or os.isatty(0):
            self._patience = QUIET_STDIN
            self._reading.deadline = anyio.current_time() + QUIET_STDIN

    async def feed(self) -> None:
        """Pass stdin on, and return once the other direction has ended too."""
        try:
            with contextlib.suppress(PeerGone):  # The target need not read it all.
                while chunk := await self._read():
                    await self._stream.send(chunk)
                if chunk is not None:  # Input that was given up must not end as if it were whole.
                    await self._stream.send_eof()
        except anyio.BrokenResourceError:
            await self._printed_all.wait()  # What arrived before the cut is printed first.
            raise
        await self._printed_all.wait()

    async def _read(self) -> bytes | None:
        with anyio.move_on_after(self._patience) as self._reading:
            return await _read_stdin()
        return None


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
