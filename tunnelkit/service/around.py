"""A tunnel for the life of a local command: `tunnelkit run`."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Callable, Mapping, Sequence

from tunnelkit.config.request import Request
from tunnelkit.config.secrets import public_environ
from tunnelkit.events import Event, Prompt, PromptHandler, ask
from tunnelkit.service import control, signals
from tunnelkit.service.command import PASSED_SIGNALS, Command, fill_in, variables
from tunnelkit.service.slot import Slot
from tunnelkit.status import Status

log = logging.getLogger(__name__)


async def run_around(
    request: Callable[[], Request],
    name: str | None,
    as_it_is: bool,
    words: Sequence[str],
    extra_variables: Mapping[str, str],
    on_prompt: PromptHandler | None,
) -> int:
    """Run a command with the running tunnel `name`, or else with one opened for `request`. Returns its status.

    A running tunnel must match the request, unless it is wanted `as_it_is`.
    """
    command, environment, task = Command(), public_environ(), asyncio.current_task()
    stopped_by: list[int] = []
    status_code: int | None = None

    def on_signal(number: int) -> None:
        if command.process is not None and status_code is None:
            command.signal(number)
        elif task is not None:
            stopped_by.append(number)
            task.cancel()

    async def ask_until_started(prompt: Prompt) -> str | None:
        return await ask(on_prompt, prompt) if command.process is None else None  # then the terminal is the command's

    with signals.handling(PASSED_SIGNALS, on_signal), contextlib.suppress(asyncio.CancelledError):
        async with _tunnel(request, name, as_it_is, ask_until_started) as status:
            environment |= variables(status) | {key: fill_in(value, status) for key, value in extra_variables.items()}
            status_code = await command.run([fill_in(word, status) for word in words], environment)
    return status_code if status_code is not None else 128 + stopped_by[0]


@contextlib.asynccontextmanager
async def _tunnel(
    request: Callable[[], Request], name: str | None, as_it_is: bool, on_prompt: PromptHandler
) -> AsyncIterator[Status]:
    async with contextlib.AsyncExitStack() as stack:
        status = None
        if name is not None:
            with contextlib.suppress(control.NotRunning):
                status = await stack.enter_async_context(control.borrowed(name, None if as_it_is else request()))
        if status is None:
            from tunnelkit.service.named import start_remembering
            from tunnelkit.tunnel import Tunnel

            def on_event(event: Event) -> None:
                if event.kind == "failed" and status is not None:  # before that, it is raised
                    log.error("%s", event.message)

            tunnel = Tunnel(request(), on_event, on_prompt)
            stack.push_async_callback(tunnel.aclose)
            stack.enter_context(tunnel._borrowed())
            await (tunnel._start() if name is None else start_remembering(tunnel, Slot(name)))
            status = tunnel.status()
        yield status
