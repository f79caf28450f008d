"""The entry point of `tunnelkit doctor`, which uses the running tunnel if it is connected, and otherwise logs in."""

import contextlib
import logging
from collections.abc import Callable, Sequence
from dataclasses import replace

from tunnelkit.config.settings import ROUTING_SETTINGS
from tunnelkit.control.handle import TunnelHandle
from tunnelkit.doctor.hops import Doctor
from tunnelkit.doctor.routes import RouteChecks, sort_arguments
from tunnelkit.doctor.steps import Step
from tunnelkit.errors import ListenError, TunnelError
from tunnelkit.model.addresses import named, parse_forward
from tunnelkit.model.events import PromptHandler
from tunnelkit.model.status import Status
from tunnelkit.named.acquire import borrow_or_plan
from tunnelkit.named.request import Need, Request

log = logging.getLogger(__name__)


async def examine(
    request: Request, on_step: Callable[[Step], None], on_prompt: PromptHandler | None
) -> TunnelError | None:
    """Check the requested tunnel, pass each step to `on_step` as it ends, and return the first failure or None.

    Raises SettingsError if the request does not describe a tunnel. This calls `borrow_or_plan` and not `acquire`,
    because it has to do the login itself to report the login's steps.
    """
    async with contextlib.AsyncExitStack() as held:
        # The typed targets are left out of the comparison with the running tunnel. They are checked in addition to the
        # tunnel's own forwards.
        found = await borrow_or_plan(held, replace(request, targets=(), own_settings=ROUTING_SETTINGS), Need.LINK)
        if isinstance(found, TunnelHandle):
            status = await found.status()
            if status.state in ("up", "idle"):
                return await _examine_running(found, status, request.targets, on_step)
            # Only a connection attempt of our own can show at which step the running tunnel's attempts fail.
            log.warning("%s is running, but has no link. %s\nLogging in separately.", status.name, status.reason)
    plan = found.asked if isinstance(found, TunnelHandle) else found[0]
    hosts, forwards = sort_arguments(request.targets, plan.settings)
    specs = named([*plan.forwards, *map(parse_forward, forwards)])
    return await Doctor(replace(plan, forwards=tuple(specs)), on_step, on_prompt, hosts).examine()


async def _examine_running(
    tunnel: TunnelHandle, status: Status, more: Sequence[str], on_step: Callable[[Step], None]
) -> TunnelError | None:
    hop = f"gateway {status.gateway}"
    on_step(Step("login", hop, True, 0.0, f"the running tunnel {status.name} is {status.state}"))
    hosts, forwards = sort_arguments(more, tunnel.asked.settings)
    checks = RouteChecks(tunnel, hop, on_step)
    await checks.examine_routes(tunnel.asked.settings, hosts)
    for forward in status.forwards:
        await checks.examine_held(forward)
    failure = await checks.examine([*map(parse_forward, forwards)])
    if failure is None and status.reason is not None:  # A reverse forward is still waiting for its port.
        failure = ListenError(status.reason)
        on_step(Step("listen", hop, False, 0.0, status.reason))
    return failure
