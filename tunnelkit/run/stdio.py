"""`tunnelkit remote` and `tunnelkit connect`: a remote command or a target, joined to our standard streams."""

import contextlib
import signal
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace

import anyio

from tunnelkit.control.handle import TunnelHandle
from tunnelkit.model.addresses import Service, Target
from tunnelkit.model.events import PromptHandler
from tunnelkit.named.acquire import acquire
from tunnelkit.named.request import Need, Request
from tunnelkit.relay.remote import RemoteCommand
from tunnelkit.relay.stdio import join_command, join_stream
from tunnelkit.runtime import signals


async def run_remote(request: Request, command: str | Sequence[str], on_prompt: PromptHandler | None) -> int:
    """Run a command on the gateway with our standard streams, and return its exit status. Raises TunnelError.

    A stop signal N is sent on to the command, and ends the wait with status 128 + N.
    """
    remote: RemoteCommand | None = None

    async def work(tunnel: TunnelHandle) -> int:
        nonlocal remote
        remote = await tunnel.open_remote(command, RemoteCommand)
        return await join_command(remote)

    def pass_on(number: int) -> None:
        if remote is not None:
            remote.signal(signal.Signals(number).name.removeprefix("SIG"))

    # A remote command uses one SSH connection, and cannot be resumed on another. So a tunnel that is opened only for it
    # needs neither `resume` nor further links.
    request = replace(request, for_login=lambda plan: plan.with_settings(resume=False, links=1))
    return await _until_signalled(request, on_prompt, work, pass_on)


async def run_connect(request: Request, target: Target, on_prompt: PromptHandler | None) -> int:
    """Join a target to stdin and stdout, and return the exit status.

    Raises TunnelError if the target cannot be reached, the stream is cut, or the upload is not delivered.
    """

    async def work(tunnel: TunnelHandle) -> int:
        return await join_stream(await tunnel.connect(target))

    return await _until_signalled(replace(request, asks_consul=isinstance(target, Service)), on_prompt, work)


async def _until_signalled(
    request: Request,
    on_prompt: PromptHandler | None,
    work: Callable[[TunnelHandle], Awaitable[int]],
    on_signal: Callable[[int], None] = lambda number: None,
) -> int:
    """Return the status of `work` on the requested tunnel, or 128 + N if signal N interrupts it."""
    interruption = anyio.CancelScope()
    status = 0

    def interrupt(number: int) -> None:
        nonlocal status
        status = signals.exit_code(number)
        on_signal(number)
        interruption.cancel()

    with signals.handling(signals.STOP_SIGNALS, interrupt):
        async with contextlib.AsyncExitStack() as held:
            # The tunnel is closed outside this cancel scope, so that a signal for the remote command is still sent.
            with interruption:
                status = await work(await held.enter_async_context(acquire(request, Need.LINK, on_prompt)))
    return status
