"""A tunnel for the life of a local command: `tunnelkit run`."""

import contextlib
import logging
import re
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import anyio

from tunnelkit.config.plan import Plan
from tunnelkit.control.attachment import Attachment
from tunnelkit.model.events import Event, Prompt, PromptHandler, ask
from tunnelkit.model.secrets import public_environ
from tunnelkit.model.status import Status
from tunnelkit.service import signals, variables
from tunnelkit.service.borrowing import borrow_or_claim, own_plan
from tunnelkit.service.link import Linked
from tunnelkit.service.local_command import PASSED_SIGNALS, LocalCommand
from tunnelkit.service.placeholders import fill_in
from tunnelkit.service.state import Claim, NoStateFolder
from tunnelkit.service.wanted import AnyTunnel, NeedsOwnLogin, TunnelChoice

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Surroundings:
    """What the command's environment is to hold, beside the addresses of the forwards."""

    given: Mapping[str, str]
    """These beat the entry's `env` table, which beats the proxy's variables."""
    has_proxy: bool
    entry: str | None
    """The name in `file` that the command was asked for."""
    file: str | None


async def run_with_tunnel(
    choice: TunnelChoice, words: Sequence[str], surroundings: Surroundings, on_prompt: PromptHandler | None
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
            tunnel = await _tunnel(held, choice, surroundings.has_proxy, ask_until_started)
            if isinstance(tunnel, Attachment) and isinstance(choice.wanted, AnyTunnel):
                surroundings = replace(surroundings, entry=None)  # Our entry of that name may have no bearing on it.
            status, added = await _prepare(tunnel, surroundings)
            environment = public_environ() | added
            exit_code = await command.run([fill_in(word, status) for word in words], environment)
    assert exit_code is not None
    return exit_code


async def _add_proxy(tunnel: Linked, status: Status, password: str) -> tuple[Status, str]:
    """Add the command's own proxy. Return its address, and a status in which it is `socks` unless that is taken."""
    spec = variables.own_proxy(password)
    await tunnel.add(spec)
    (added,) = (each for each in tunnel.status().forwards if each.name == spec.name)
    if all(each.name != "socks" for each in status.forwards):
        added = replace(added, name="socks")
    return replace(status, forwards=[*status.forwards, added]), added.address


async def _prepare(tunnel: Linked, surroundings: Surroundings) -> tuple[Status, dict[str, str]]:
    """Return the tunnel as the command is to see it, and the command's variables."""
    status = variables.without_own_proxies(tunnel.status())
    result = {}
    if surroundings.has_proxy:
        password = secrets.token_hex(16)
        status, address = await _add_proxy(tunnel, status, password)
        result = variables.proxy_variables(f"http://{address}", status)
    description = tunnel.description if isinstance(tunnel, Attachment) else None
    table = variables.entry_table(surroundings.entry, surroundings.file, description)
    result |= variables.tunnel_variables(status, table)
    result |= {key: fill_in(value, status) for key, value in surroundings.given.items()}
    if surroundings.has_proxy:  # Only variables get the password, because any user can read a command's arguments.
        url = re.compile(rf"(?<=://){re.escape(address)}\b")
        result = {key: url.sub(f"tunnelkit:{password}@{address}", value) for key, value in result.items()}
    return status, result


async def _tunnel(
    held: contextlib.AsyncExitStack, choice: TunnelChoice, needs_link: bool, on_prompt: PromptHandler
) -> Linked:
    found = None
    if choice.name is not None:
        try:
            found = await borrow_or_claim(held, choice.name, choice.wanted, needs_link)
        except NoStateFolder as error:
            log.warning("%s Until then, its ports are not remembered.", error)
        except NeedsOwnLogin as why:
            return await _open(held, own_plan(choice, why), None, on_prompt)
    if isinstance(found, Attachment):
        return found
    # The name is held only while the ports are chosen. Nobody may borrow a tunnel that ends with our command.
    with found or contextlib.nullcontext():
        return await _open(held, choice.plan(), found, on_prompt)


async def _open(held: contextlib.AsyncExitStack, plan: Plan, claim: Claim | None, on_prompt: PromptHandler) -> Linked:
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
    return engine
