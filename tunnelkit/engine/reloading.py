"""Bringing a running tunnel in line with a new plan from its file."""

import contextlib
import logging
from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import replace
from typing import get_args

from tunnelkit.config.layers import Source
from tunnelkit.config.plan import Plan
from tunnelkit.config.settings import CHAIN_SETTINGS, LOGIN_SETTINGS, SETTINGS, TRUST_SETTINGS
from tunnelkit.engine.change import ForwardChange
from tunnelkit.engine.engine import Engine
from tunnelkit.engine.lifecycle import Phase
from tunnelkit.errors import TunnelError
from tunnelkit.links.dialler import Dialler
from tunnelkit.model.addresses import ForwardKind, named
from tunnelkit.model.events import Audience, Notice, Prompt, ask
from tunnelkit.model.status import Reloaded
from tunnelkit.runtime.threads import in_thread
from tunnelkit.ssh.chain import Hop, plan_chains
from tunnelkit.ssh.configured import forwards_of
from tunnelkit.ssh.dial import log_step
from tunnelkit.ssh.link import Link

log = logging.getLogger(__name__)

_OF_A_LINK = (*CHAIN_SETTINGS, *LOGIN_SETTINGS, *TRUST_SETTINGS, "keepalive", "connect_timeout", "login_timeout")
"""The settings that a new link takes over."""
_OF_FORWARDS = ("reverse", "socks")
_LIVE = (*_OF_A_LINK, *_OF_FORWARDS, "drain", "connect_retries")
"""Every other setting is built into the engine as it starts."""


async def reload(engine: Engine, wanted: Plan, remembered: Mapping[str, int], caller: Audience) -> Reloaded:
    """If this raises, nothing has changed. The `caller` attends a new login, and no later one."""
    if engine.lifecycle.phase is not Phase.RUNNING:
        raise TunnelError(f"The tunnel {engine.plan.name} is still starting, or is ending. See `tunnelkit ls`.")
    async with engine.reloading:
        old = engine.plan
        wanted = _keeping(_given_at_start(old, wanted), old, _with_typed_targets(old, wanted))
        changed = [name for name in SETTINGS if getattr(old.settings, name) != getattr(wanted.settings, name)]
        fixed = [name for name in changed if name not in _LIVE]
        plan = replace(_keeping(fixed, old, wanted), name=old.name)
        needs_link = plan.gateways != old.gateways or any(name in _OF_A_LINK for name in changed)

        chains = await in_thread(plan_chains, plan)
        specs = forwards_of(plan, chains[0][-1].config)
        running = [each for each in engine.forwards if not each.is_lent]
        kept = [each.name for each in running if each.spec in specs]
        leaving = [each for each in running if each.name not in kept]
        with ForwardChange(
            engine.forwards, leaving, [each for each in specs if each.name not in kept], remembered
        ) as change:
            if needs_link:
                await change.try_ports()
            moving = _moving(engine, plan, chains, caller) if needs_link else contextlib.nullcontext()
            async with moving as link:
                await change.prepare(link)
                engine.plan = plan
            come = [each.name for each in await change.commit(plan.settings.drain)]

    gone = [each.name for each in leaving]
    log.info("Reloaded from %s.", plan.file)
    return Reloaded(
        added=[name for name in come if name not in gone],
        changed=[name for name in come if name in gone],
        removed=[name for name in gone if name not in come],
        kept=kept,
        new_link=needs_link,
        settings=[name for name in changed if name in _LIVE and name not in _OF_FORWARDS],
        needs_restart=fixed,
    )


def _given_at_start(old: Plan, new: Plan) -> list[str]:
    """The settings whose flag or variable still beats what the file has."""

    def still_wins(name: str) -> bool:
        is_from_variable = old.origins[name].source is Source.ENVIRONMENT
        return not is_from_variable or name not in new.origins or new.origins[name].source is Source.DEFAULTS

    return [name for name in old.overridden if still_wins(name)]


def _with_typed_targets(old: Plan, new: Plan) -> Plan:
    """They stay, as flags do, until the file has a forward of the same name."""
    in_file = [spec.name for spec in new.forwards]
    typed = [spec for spec in old.forwards if spec.name in old.typed and spec.name not in in_file]
    return replace(new, forwards=(*new.forwards, *typed), typed=tuple(spec.name for spec in typed))


def _keeping(names: Sequence[str], old: Plan, new: Plan) -> Plan:
    """The new plan, with these settings as the old one has them."""
    origins = {name: origin for name, origin in new.origins.items() if name not in names}
    origins |= {name: origin for name, origin in old.origins.items() if name in names}
    # The settings `reverse` and `socks` are named after the kind of forward that they give.
    forwards = [spec for spec in new.forwards if spec.kind not in names]
    forwards += [spec for spec in old.forwards if spec.kind in names]
    forwards.sort(key=lambda spec: get_args(ForwardKind).index(spec.kind))  # Plans are compared in this order.
    plan = new.with_settings(**{name: getattr(old.settings, name) for name in names})
    return replace(plan, origins=origins, forwards=tuple(named(forwards)))


@contextlib.asynccontextmanager
async def _moving(engine: Engine, plan: Plan, chains: Sequence[Sequence[Hop]], caller: Audience) -> AsyncIterator[Link]:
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
