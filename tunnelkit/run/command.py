"""A tunnel for the life of a local command: `tunnelkit run`."""

import contextlib
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import anyio

from tunnelkit.config.plan import Plan
from tunnelkit.config.settings import ROUTING_SETTINGS
from tunnelkit.control.handle import TunnelHandle
from tunnelkit.model.events import Prompt, PromptHandler
from tunnelkit.model.questions import ask
from tunnelkit.model.routes import routes_of
from tunnelkit.model.secrets import public_environ
from tunnelkit.model.status import ForwardStatus
from tunnelkit.named.acquire import acquire
from tunnelkit.named.request import Need, Request
from tunnelkit.run.local_command import PASSED_SIGNALS, ChildProcess, LocalCommand
from tunnelkit.run.proxy import CommandProxy, past_other_proxies
from tunnelkit.run.routing.launcher import RoutedProcess
from tunnelkit.run.variables import fill_in, inherited, shared, variables
from tunnelkit.runtime import signals

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Surroundings:
    """The options of `tunnelkit run` that shape the command's environment, apart from the forwards' addresses."""

    given: Mapping[str, str]
    """The variables from `--env`. They override the `env` table in tunnelkit.toml, which overrides the proxy's."""
    has_proxy: bool
    """Whether `--proxy` was given, so that the command gets a proxy port and the variables that point at it."""


async def run_with_tunnel(
    request: Request, words: Sequence[str], surroundings: Surroundings, on_prompt: PromptHandler | None
) -> int:
    """Run the command `words` with the requested tunnel, and return its exit status.

    While the command runs, signals are passed on to it. Signal N before it starts, or while the tunnel closes, ends the
    wait with status 128 + N, unless the command has already failed. Raises TunnelError if the tunnel cannot be opened
    or borrowed, and UndeliveredError if the command's upload was cut off.
    """
    command = LocalCommand()
    interruption = anyio.CancelScope()
    exit_code: int | None = None
    routed: RoutedProcess | None = None
    held = contextlib.ExitStack()

    def on_signal(number: int) -> None:
        nonlocal exit_code
        if command.process is not None and exit_code is None:
            return command.signal(number)
        # Interrupting the tunnel's close may cut off an upload, so the command's status of 0 is not kept.
        exit_code = exit_code or signals.exit_code(number)
        interruption.cancel()

    async def ask_until_started(prompt: Prompt) -> str | None:
        # Once the command has started, the terminal belongs to it, so prompts go unanswered.
        return await ask(on_prompt, prompt) if command.process is None else None

    def prepare_routing(plan: Plan) -> Plan:
        """Start the process that routes the command's connections, if it is needed and not yet started.

        This is called before any login, so that a machine that cannot route fails before the user is prompted.
        """
        nonlocal routed
        if routed is None and plan.settings.route and not surroundings.has_proxy:
            routed = RoutedProcess(plan.settings)
            held.callback(routed.close)
        return plan

    request = replace(request, own_settings=ROUTING_SETTINGS, for_login=prepare_routing)
    with signals.handling(PASSED_SIGNALS, on_signal), held, interruption:
        async with acquire(request, Need.PORTS, ask_until_started) as tunnel:
            prepare_routing(tunnel.asked)
            forwards, added = await _prepare(tunnel, surroundings)
            process = routed.through(tunnel) if routed else ChildProcess()
            filled_in = [fill_in(word, forwards, tunnel.plan.removed) for word in words]
            stale = inherited(tunnel.plan, forwards)
            kept = {name: value for name, value in public_environ().items() if name not in stale}
            exit_code = await command.run(filled_in, kept | added, process)
    assert exit_code is not None
    return exit_code


async def _prepare(tunnel: TunnelHandle, surroundings: Surroundings) -> tuple[list[ForwardStatus], dict[str, str]]:
    """Return the forwards as the command is to see them, and its variables."""
    forwards = shared((await tunnel.status()).forwards)
    proxy = await CommandProxy.add_to(tunnel) if surroundings.has_proxy else None
    routes = routes_of(tunnel.asked.settings.route)
    if "dns" in tunnel.asked.origins and not routes.names:
        log.warning("`dns` is asked only for routed names, and no route is a name, such as '*.internal'.")
    result = past_other_proxies(routes)
    if proxy is not None:
        is_free = all(each.name != "socks" for each in forwards)
        forwards.append(replace(proxy.forward, name="socks") if is_free else proxy.forward)
        result = proxy.variables(forwards)
    result |= variables(tunnel.plan, forwards)
    result |= {key: fill_in(value, forwards, tunnel.plan.removed) for key, value in surroundings.given.items()}
    return forwards, proxy.with_password(result) if proxy else result
