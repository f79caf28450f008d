"""A tunnel for the life of a local command: `tunnelkit run`."""

import contextlib
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import anyio

from tunnelkit.config.plan import Plan
from tunnelkit.model.events import Event, Prompt, PromptHandler, ask
from tunnelkit.model.secrets import public_environ
from tunnelkit.model.status import Status
from tunnelkit.service import signals
from tunnelkit.service.borrowing import Wanted, borrow_or_claim
from tunnelkit.service.local_command import PASSED_SIGNALS, LocalCommand
from tunnelkit.service.placeholders import fill_in, variables
from tunnelkit.service.state import Claim, NoStateFolder

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TunnelChoice:
    """The running tunnel `name`, if there is one and it is as `wanted`; or else one that is opened for `plan`."""

    name: str | None
    wanted: Wanted
    plan: Callable[[], Plan]
    """It is called only if a tunnel must be opened, as it may fail where borrowing does not."""


async def run_with_tunnel(
    choice: TunnelChoice, words: Sequence[str], extra_variables: Mapping[str, str], on_prompt: PromptHandler | None
) -> int:
    """Run a command, and return its status. A signal before it has started ends the wait with 128 + N."""
    command = LocalCommand()
    interruption = anyio.CancelScope()
    exit_code: int | None = None

    def on_signal(number: int) -> None:
        nonlocal exit_code
        if command.process is not None and exit_code is None:
            return command.signal(number)
        if exit_code is None:
            exit_code = signals.exit_code(number)
        interruption.cancel()

    async def ask_until_started(prompt: Prompt) -> str | None:
        return await ask(on_prompt, prompt) if command.process is None else None  # Then the terminal is the command's.

    with signals.handling(PASSED_SIGNALS, on_signal), interruption:
        async with contextlib.AsyncExitStack() as held:
            status = await _tunnel(held, choice, ask_until_started)
            given = {key: fill_in(value, status) for key, value in extra_variables.items()}
            environment = public_environ() | variables(status) | given
            exit_code = await command.run([fill_in(word, status) for word in words], environment)
    assert exit_code is not None
    return exit_code


async def _tunnel(held: contextlib.AsyncExitStack, choice: TunnelChoice, on_prompt: PromptHandler) -> Status:
    found = None
    if choice.name is not None:
        try:
            found = await borrow_or_claim(held, choice.name, choice.wanted)
        except NoStateFolder as error:
            log.warning("%s Until then, its ports are not remembered.", error)
    if isinstance(found, Status):
        return found
    # The name is held only while the ports are chosen. Nobody may borrow a tunnel that ends with our command.
    with found or contextlib.nullcontext():
        return await _open(held, choice.plan(), found, on_prompt)


async def _open(held: contextlib.AsyncExitStack, plan: Plan, claim: Claim | None, on_prompt: PromptHandler) -> Status:
    from tunnelkit.engine.engine import Engine  # A borrower never needs it, nor asyncssh.
    from tunnelkit.service.named import start_remembering

    has_started = False

    def on_event(event: Event) -> None:
        if event.kind == "failed" and has_started:  # Before that, it is raised.
            log.error("%s", event.message)

    engine = Engine(plan, on_event, on_prompt)
    held.push_async_callback(engine.close)
    held.enter_context(engine.borrow())
    await (engine.start() if claim is None else start_remembering(engine, claim))
    has_started = True
    return engine.status()
