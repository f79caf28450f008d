"""A command on the gateway, joined to this process's standard streams: `tunnelkit remote`."""

import contextlib
import signal
from collections.abc import Sequence

import anyio

from tunnelkit.model.events import PromptHandler
from tunnelkit.relay.remote import RemoteCommand
from tunnelkit.service import signals, stdio
from tunnelkit.service.link import Linked, linked
from tunnelkit.service.wanted import TunnelChoice


async def run_remote(choice: TunnelChoice, command: str | Sequence[str], on_prompt: PromptHandler | None) -> int:
    """Get the tunnel, run the command, and close. Returns the command's exit status.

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
        async with contextlib.AsyncExitStack() as held:
            with interruption:  # Closing is outside it, so that the signal is still sent.
                tunnel = await held.enter_async_context(linked(choice, on_prompt, for_command=True))
                remote = await tunnel.open_remote(command, RemoteCommand)
                status = await join_standard_streams(tunnel, remote)
    return status


async def join_standard_streams(tunnel: Linked, remote: RemoteCommand) -> int:
    """Feed a command and print its output until it ends. Returns its exit status."""
    tunnel.tasks.spawn(_feed, remote)
    try:
        async for descriptor, chunk in remote.output():
            await stdio.write(descriptor, chunk)
    except BrokenPipeError:
        return signals.exit_code(stdio.SIGPIPE)
    return await remote.wait()


async def _feed(remote: RemoteCommand) -> None:
    with contextlib.suppress(anyio.BrokenResourceError, anyio.ClosedResourceError):  # It need not read it all.
        while chunk := await stdio.read_stdin():
            await remote.send(chunk)
        await remote.send_eof()
