"""A command on the gateway, joined to this process's standard streams: `tunnelkit remote`."""

import contextlib
import os
import select
import signal
import sys
from collections.abc import Sequence

import anyio

from tunnelkit.engine.engine import Engine
from tunnelkit.errors import TunnelError
from tunnelkit.relay.remote import RemoteCommand
from tunnelkit.relay.upstream import READ_SIZE
from tunnelkit.runtime.threads import in_thread
from tunnelkit.service import signals

_SIGPIPE = 13


async def run_remote(engine: Engine, command: str | Sequence[str]) -> int:
    """Start the tunnel, run the command, and close. Returns the command's exit status.

    A signal is sent on to the command, and ends the wait with 128 + N.
    """
    interruption = anyio.CancelScope()
    remote: RemoteCommand | None = None
    status = 0

    def on_signal(number: int) -> None:
        nonlocal status
        status = signals.exit_code(number)
        if remote is not None:
            remote.signal(signal.Signals(number).name.removeprefix("SIG"))
        interruption.cancel()

    with signals.handling(signals.STOP_SIGNALS, on_signal):
        try:
            with interruption:
                await engine.start()
                remote = await engine.open_remote(command, RemoteCommand)
                status = await join_standard_streams(engine, remote)
        finally:
            await engine.close()
    return status


async def join_standard_streams(engine: Engine, remote: RemoteCommand) -> int:
    """Feed a command and print its output until it ends. Returns its exit status."""
    engine.tasks.spawn(_feed, remote)
    try:
        async for descriptor, chunk in remote.output():
            await in_thread(_write, descriptor, chunk)  # A stalled reader must not stall the keepalives.
    except BrokenPipeError:
        return signals.exit_code(_SIGPIPE)
    return await remote.wait()


async def _feed(remote: RemoteCommand) -> None:
    with contextlib.suppress(anyio.BrokenResourceError, anyio.ClosedResourceError):  # It need not read it all.
        while sys.stdin and (chunk := await in_thread(_read)):  # If stdin was closed, descriptor 0 is another file.
            await remote.send(chunk)
        await remote.send_eof()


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
