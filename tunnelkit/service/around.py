"""A tunnel for the life of a local command: `tunnelkit run`."""

import asyncio
import contextlib
import logging
import os
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from typing import Literal

from tunnelkit.config.file import DEFAULT_FILE, NoSuchEntry, real_path
from tunnelkit.config.request import Request
from tunnelkit.config.secrets import public_environ
from tunnelkit.errors import SettingsError
from tunnelkit.events import Event, Prompt, PromptHandler, ask
from tunnelkit.service import control, signals
from tunnelkit.service.command import PASSED_SIGNALS, Command, fill_in, variables
from tunnelkit.service.slot import NoStateFolder, Slot
from tunnelkit.status import Status

log = logging.getLogger(__name__)

Borrowing = Literal["same", "entry", "any"]
"""What a running tunnel must be to be borrowed: the same as the request, leading where its entry does, or anything."""


async def run_around(
    request: Callable[[], Request],
    name: str | None,
    borrowing: Borrowing,
    file: str | None,
    words: Sequence[str],
    extra_variables: Mapping[str, str],
    on_prompt: PromptHandler | None,
) -> int:
    """Run a command with the running tunnel `name`, or else with one opened for `request`. Returns its status."""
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
        async with _tunnel(request, name, borrowing, file, ask_until_started) as status:
            environment |= variables(status) | {key: fill_in(value, status) for key, value in extra_variables.items()}
            status_code = await command.run([fill_in(word, status) for word in words], environment)
    return status_code if status_code is not None else 128 + stopped_by[0]


@contextlib.asynccontextmanager
async def _tunnel(
    request: Callable[[], Request], name: str | None, borrowing: Borrowing, file: str | None, on_prompt: PromptHandler
) -> AsyncIterator[Status]:
    async with contextlib.AsyncExitStack() as held:
        wanted, slot, found = request() if borrowing == "same" else None, None, None
        if name is not None:
            try:
                # A borrower keeps the tunnel from being idle, so it need not repeat the timeout.
                found = await control.borrow_or_lock(held, Slot(name), wanted, ["idle_timeout"])
                slot = Slot(name)
            except NoStateFolder as error:
                log.warning("%s Until then, its ports are not remembered.", error)
        if isinstance(found, Status):
            if borrowing == "entry":
                await _check_against_entry(found, request, file)
        else:
            # The name is held only while the ports are chosen. Nobody may borrow a tunnel that ends with our command.
            with contextlib.nullcontext() if found is None else open(found):
                found = await _open(held, wanted or request(), slot, on_prompt)
        yield found


async def _open(
    held: contextlib.AsyncExitStack, request: Request, slot: Slot | None, on_prompt: PromptHandler
) -> Status:
    from tunnelkit.service.named import start_remembering
    from tunnelkit.tunnel import Tunnel

    started = False

    def on_event(event: Event) -> None:
        if event.kind == "failed" and started:  # before that, it is raised
            log.error("%s", event.message)

    tunnel = Tunnel(request, on_event, on_prompt)
    held.push_async_callback(tunnel.aclose)
    held.enter_context(tunnel._borrowed())
    await (tunnel._start() if slot is None else start_remembering(tunnel, slot))
    started = True
    return tunnel.status()


async def _check_against_entry(running: Status, request: Callable[[], Request], file: str | None) -> None:
    """Names are shared by all of a user's projects: one's `db` must not be taken for another's."""
    try:
        entry = request()
    except SettingsError as problem:  # its variables may be set only where the tunnel was started
        if file is None and not os.path.lexists(DEFAULT_FILE):
            return
        description = await control.describe(running.name or "")
        if description is None:
            log.warning(
                "%s Using the running %s all the same: it is too old to say where it is from.", problem, running.name
            )
        elif description["file"] != real_path(file) and (description["file"] or not isinstance(problem, NoSuchEntry)):
            raise SettingsError(
                f"{problem}\nThe running tunnel {running.name} is not from this file, so it is not used."
            ) from None
        return
    offered = {(forward.name, forward.target) for forward in running.forwards}
    wanted = {(spec.name, spec.target and str(spec.target)) for spec in entry.forwards}
    if running.gateway != entry.gateway or not wanted <= offered:
        raise SettingsError(
            f"The tunnel {running.name} is running through {running.gateway}, but not with the gateway and targets "
            f"that the file gives it. End it with `tunnelkit close {running.name}`, "
            f"or use it as it is with `tunnelkit run --name {running.name}`."
        )
