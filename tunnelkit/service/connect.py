"""A target, joined to this process's standard streams: `tunnelkit connect`."""

import contextlib
import math
import os

import anyio

from tunnelkit.model.addresses import Target
from tunnelkit.model.events import PromptHandler
from tunnelkit.relay.stream import PeerGone, Stream
from tunnelkit.service import signals, stdio
from tunnelkit.service.link import linked
from tunnelkit.service.wanted import TunnelChoice

QUIET_STDIN = 1.0
"""SSH does not say whether a target has closed or only half-closed. So after its EOF, stdin is passed on until it
ends or has been quiet for this long."""

_STDOUT = 1


async def run_connect(choice: TunnelChoice, target: Target, on_prompt: PromptHandler | None) -> int:
    """Returns the exit status. Raises TunnelError if the target cannot be reached, or the stream is cut."""
    interruption = anyio.CancelScope()
    status = 0

    def on_signal(number: int) -> None:
        nonlocal status
        status = signals.exit_code(number)
        interruption.cancel()

    with signals.handling(signals.STOP_SIGNALS, on_signal), interruption:
        async with linked(choice, on_prompt) as tunnel:
            try:
                await _Pipe(await tunnel.connect(target)).run()
            except BrokenPipeError:
                return signals.exit_code(stdio.SIGPIPE)
    return status


class _Pipe:
    """Owns the two directions, each of which ends by itself."""

    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self._printed_all = anyio.Event()
        self._reading = anyio.CancelScope()

    async def run(self) -> None:
        try:
            async with anyio.create_task_group() as group:
                group.start_soon(self._feed)
                await self._print()
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None

    async def _print(self) -> None:
        async for chunk in self._stream:
            await stdio.write(_STDOUT, chunk)
        with open(os.devnull, "wb") as nothing:  # This is how our reader gets the EOF while we go on.
            os.dup2(nothing.fileno(), _STDOUT)
        self._printed_all.set()
        self._reading.deadline = anyio.current_time() + QUIET_STDIN

    async def _feed(self) -> None:
        try:
            with contextlib.suppress(PeerGone):  # It need not read it all.
                while chunk := await self._read():
                    await self._stream.send(chunk)
                await self._stream.send_eof()
        except anyio.BrokenResourceError:
            await self._printed_all.wait()  # What arrived before the cut is printed first.
            raise

    async def _read(self) -> bytes:
        deadline = anyio.current_time() + QUIET_STDIN if self._printed_all.is_set() else math.inf
        with anyio.CancelScope(deadline=deadline) as self._reading:
            return await stdio.read_stdin()
        return b""
