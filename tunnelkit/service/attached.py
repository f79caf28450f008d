"""A command on the gateway, joined to this process's standard streams: `tunnelkit remote`."""

import asyncio
import contextlib
import os
import select
import signal
import sys
from collections.abc import Sequence

import anyio

from tunnelkit.config.request import Request
from tunnelkit.errors import TunnelError
from tunnelkit.events import PromptHandler
from tunnelkit.forward.hub import READ_SIZE
from tunnelkit.forward.remote import RemoteStream
from tunnelkit.offload import in_thread
from tunnelkit.service import signals
from tunnelkit.tunnel import Tunnel


async def run_attached(request: Request, command: str | Sequence[str], on_prompt: PromptHandler | None) -> int:
    """Returns the command's exit status. A signal is sent on to the command, and ends the wait with 128 + N."""
    tunnel, task = Tunnel(request, on_prompt=on_prompt), asyncio.current_task()
    stream: RemoteStream | None = None
    status = 0

    def on_signal(number: int) -> None:
        nonlocal status
        status = 128 + number
        if stream is not None:
            stream._signal(signal.Signals(number).name.removeprefix("SIG"))
        if task is not None:
            task.cancel()

    with signals.handling(signals.STOP_SIGNALS, on_signal), contextlib.suppress(asyncio.CancelledError):
        await tunnel._start()
        try:
            stream = await tunnel.open_remote(command)
            tunnel._hub.spawn(_feed(stream))
            async for descriptor, chunk in stream._output():
                await in_thread(_write, descriptor, chunk)  # a stalled reader must not stall the keepalives
            status = await stream.wait()
        except BrokenPipeError:
            status = 128 + 13
        finally:
            await tunnel.aclose()
    return status


async def _feed(stream: RemoteStream) -> None:
    with contextlib.suppress(anyio.BrokenResourceError, anyio.ClosedResourceError):  # it need not read it all
        while sys.stdin and (chunk := await in_thread(_read)):  # if it was closed, descriptor 0 is now another file
            await stream.send(chunk)
        await stream.send_eof()


def _read() -> bytes:
    while True:
        try:
            return os.read(0, READ_SIZE)
        except BlockingIOError:  # whoever shares the descriptor has made it non-blocking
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
            raise TunnelError(f"Cannot write the command's output: {error.strerror}.") from None
