"""Bringing a running tunnel in line with a new plan from its file."""

import contextlib
import logging
from collections.abc import AsyncIterator, Sequence
from dataclasses import replace
from typing import get_args

from tunnelkit.config.plan import CONSUL_PREFIX, Plan
from tunnelkit.config.setting import Reload
from tunnelkit.config.settings import SETTINGS
from tunnelkit.engine.change import ForwardChange
from tunnelkit.engine.destination import with_destination
from tunnelkit.engine.engine import Engine
from tunnelkit.engine.lifecycle import Phase
from tunnelkit.errors import TunnelError
from tunnelkit.links.dialler import Dialler
from tunnelkit.model.addresses import ForwardKind
from tunnelkit.model.events import Audience, Notice, Prompt
from tunnelkit.model.ports import KnownPort
from tunnelkit.model.questions import ask
from tunnelkit.model.status import Reloaded
from tunnelkit.runtime.threads import in_thread
from tunnelkit.ssh.chain import Hop, plan_chains
from tunnelkit.ssh.config_forwards import forwards_of
from tunnelkit.ssh.dial import log_step
from tunnelkit.ssh.link import Link

log = logging.getLogger(__name__)


async def reload(engine: Engine, wanted: Plan, remembered: Sequence[KnownPort], caller: Audience) -> Reloaded:
    """Give a running tunnel the `wanted` plan, but for the settings that need a restart, and return what changed.

    Raises UndeliveredError after the change, and any other TunnelError with nothing changed. The `caller` is asked the
    questions of a login that the change takes, and those of no later one.
    """
    if engine.lifecycle.phase is not Phase.RUNNING:
        raise TunnelError(f"The tunnel {engine.plan.name} is still starting, or is ending. See `tunnelkit ls`.")
    async with engine.reloading:
        old = engine.plan
        changed = [name for name in SETTINGS if getattr(old.settings, name) != getattr(wanted.settings, name)]
        fixed = [name for name in changed if SETTINGS[name].reload is Reload.NEVER]
        plan = replace(wanted.taking(fixed, old), name=old.name, variables=_variables(old, wanted))
        chains = await in_thread(plan_chains, plan)
        plan = with_destination(plan, chains)
        needs_link = (
            plan.gateways != old.gateways
            or (plan.resolved and plan.resolved.hops) != (old.resolved and old.resolved.hops)
            or any(SETTINGS[name].reload is Reload.WITH_NEW_LINK for name in changed)
        )
        specs = forwards_of(plan, chains[0][-1].config)
        running = [each for each in engine.forwards if not each.is_lent]
        kept = [each.name for each in running if each.spec in specs]
        leaving = [each for each in running if each.name not in kept]
        coming = [spec for spec in specs if spec.name not in kept]
        with ForwardChange(engine.forwards, leaving, coming, remembered) as change:
            if needs_link:
                await change.try_ports()
            moving = _moving(engine, plan, chains, caller) if needs_link else contextlib.nullcontext()
            async with moving as link:
                await change.prepare(link)
                engine.plan = plan
                for forward in (each for each in running if each.name in kept):
                    forward.spec = specs[specs.index(forward.spec)]  # The user may just have typed its generated name.
            come = [each.name for each in await change.commit(plan.settings.drain)]

    gone = [each.name for each in leaving]
    log.info("Reloaded from %s.", plan.file)
    return Reloaded(
        added=[name for name in come if name not in gone],
        changed=[name for name in come if name in gone],
        removed=[name for name in gone if name not in come],
        kept=kept,
        new_link=needs_link,
        settings=[name for name in changed if name not in fixed and name not in get_args(ForwardKind)],
        needs_restart=fixed + (old.other_consul_place(wanted) if wanted.follows_consul else []),
    )


def _variables(old: Plan, wanted: Plan) -> dict[str, str]:
    """Return the new plan's variables, but with Consul's as they were: the process has read those for good."""
    new = {name: value for name, value in wanted.variables.items() if not name.startswith(CONSUL_PREFIX)}
    return new | {name: value for name, value in old.variables.items() if name.startswith(CONSUL_PREFIX)}


@contextlib.asynccontextmanager
async def _moving(engine: Engine, plan: Plan, chains: Sequence[Sequence[Hop]], caller: Audience) -> AsyncIterator[Link]:
    """Log in to the plan's gateways, and give the new link. The tunnel moves to it only if the block succeeds."""
    own = engine.gateways.audience
    is_there = True

    async def on_prompt(prompt: Prompt) -> str | None:
        return await ask(caller.on_prompt if is_there else own.on_prompt, prompt)

    def on_notice(notice: Notice) -> None:
        own.on_notice(notice)
        if is_there:
            caller.on_notice(notice)

    audience = Audience(on_prompt if caller.on_prompt else own.on_prompt, on_notice)
    gateways = await engine.gateways.prepare(plan, chains, log_step, audience)
    try:
        async with engine.pool.keeper.moving_to([Dialler(gateway, engine.pool) for gateway in gateways]) as link:
            yield link
    finally:
        is_there = False
