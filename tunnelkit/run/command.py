"""A tunnel for the life of a local command: `tunnelkit run`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import anyio

from tunnelkit.control.handle import TunnelHandle
from tunnelkit.model.events import Prompt, PromptHandler, ask
from tunnelkit.model.secrets import public_environ
from tunnelkit.model.status import ForwardStatus
from tunnelkit.named.acquire import acquire
from tunnelkit.named.request import Need, Request
from tunnelkit.run.local_command import PASSED_SIGNALS, LocalCommand
from tunnelkit.run.proxy import CommandProxy
from tunnelkit.run.variables import fill_in, shared, variables
from tunnelkit.runtime import signals


@dataclass(frozen=True)
class Surroundings:
    """What the command is to find around it, beside the addresses of the forwards."""

    given: Mapping[str, str]
    """The variables of `--env`. They beat the entry's `env` table, which beats the proxy's variables."""
    has_proxy: bool


async def run_with_tunnel(
    request: Request, words: Sequence[str], surroundings: Surroundings, on_prompt: PromptHandler | None
) -> int:
    """Run a command, and return its status. A signal before it has started ends the wait with 128 + N.

    Raises TunnelError if there is no tunnel to be had, and UndeliveredError if the command's upload was cut off.
    """
    command = LocalCommand()
    interruption = anyio.CancelScope()
    exit_code: int | None = None

    def on_signal(number: int) -> None:
        nonlocal exit_code
        if command.process is not None and exit_code is None:
            return command.signal(number)
        exit_code = exit_code or signals.exit_code(number)  # An upload may be cut off now, so 0 would not be true.
        interruption.cancel()

    async def ask_until_started(prompt: Prompt) -> str | None:
        return await ask(on_prompt, prompt) if command.process is None else None  # Then the terminal is the command's.

    with signals.handling(PASSED_SIGNALS, on_signal), interruption:
        async with acquire(request, Need.PORTS, ask_until_started) as tunnel:
            forwards, added = await _prepare(tunnel, surroundings)
            exit_code = await command.run([fill_in(word, forwards) for word in words], public_environ() | added)
    assert exit_code is not None
    return exit_code


async def _prepare(tunnel: TunnelHandle, surroundings: Surroundings) -> tuple[list[ForwardStatus], dict[str, str]]:
    """Return the forwards as the command is to see them, and its variables."""
    forwards = shared((await tunnel.status()).forwards)
    proxy = await CommandProxy.add_to(tunnel) if surroundings.has_proxy else None
    result = {}
    if proxy is not None:
        is_free = all(each.name != "socks" for each in forwards)
        forwards.append(replace(proxy.forward, name="socks") if is_free else proxy.forward)
        result = proxy.variables(forwards)
    result |= variables(tunnel.plan, forwards)
    result |= {key: fill_in(value, forwards) for key, value in surroundings.given.items()}
    return forwards, proxy.with_password(result) if proxy else result
