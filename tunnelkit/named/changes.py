"""Changing a running tunnel from outside: `add`, `remove`, `reload` and `restart`. Each raises TunnelError."""

import contextlib
import os
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from tunnelkit.config.plan import Plan
from tunnelkit.config.project import find_file
from tunnelkit.config.sources import make_plan
from tunnelkit.control.handle import TunnelHandle
from tunnelkit.control.worker import answer_tunnel
from tunnelkit.errors import SettingsError
from tunnelkit.model.addresses import ForwardSpec
from tunnelkit.model.events import PromptHandler
from tunnelkit.model.names import suggestion
from tunnelkit.model.secrets import shown
from tunnelkit.model.status import ForwardStatus, Reloaded, Status
from tunnelkit.named.acquire import borrowed
from tunnelkit.named.derived import derived_name
from tunnelkit.named.detach import detach, start_in_background
from tunnelkit.named.holders import naming_holder
from tunnelkit.named.match import variables_for, with_start_arguments
from tunnelkit.named.records import claim_name
from tunnelkit.named.registry import NotRunning, check_known
from tunnelkit.named.request import Request, resolved
from tunnelkit.named.state import Identity


async def add(identity: Identity, specs: Sequence[ForwardSpec]) -> tuple[list[ForwardStatus], Status]:
    """Add all of the forwards, or none. Return them, and the tunnel's status afterwards."""
    async with borrowed(identity) as tunnel, naming_holder():
        return await tunnel.add(specs, keep=True), await tunnel.status()


async def remove(identity: Identity, names: Sequence[str]) -> Status:
    """Remove all of the forwards or, if one is not there, none. Return the tunnel's status afterwards."""
    async with borrowed(identity) as tunnel:
        known = [each.name for each in (await tunnel.status()).forwards]
        for name in names:
            if name not in known:
                raise SettingsError(
                    f"The tunnel {identity.name} has no forward named {shown(name)}.{suggestion(name, known)} "
                    f"It has: {', '.join(known) or 'none'}. Nothing was removed."
                )
        await tunnel.remove(names)
        return await tunnel.status()


async def plan_to_reload(identity: Identity, file: str | None) -> Plan:
    """Return the plan that a running tunnel's entry gives now. `file` is what `-f` gave."""
    async with borrowed(identity) as tunnel:
        if tunnel.plan.entry is None:
            raise SettingsError(
                f"The tunnel {identity.name} was opened without a file. Change it with `add` and `remove`."
            )
        return await _entry_now(tunnel, file)


async def reload(identity: Identity, plan: Plan, on_prompt: PromptHandler | None) -> tuple[Reloaded, Status]:
    """Give a running tunnel a new plan. Return what changed, and the tunnel's status afterwards."""
    async with borrowed(identity, partial(answer_tunnel, None, on_prompt)) as tunnel, naming_holder():
        return await tunnel.reload(plan, on_prompt is not None), await tunnel.status()


async def plan_to_restart(identity: Identity, file: str | None) -> Plan:
    """Return the plan to start a tunnel again with: an entry's from its file, and otherwise the one that it has.

    An entry that is not running can still be started, but only a running tunnel of the user's own knows its settings.
    """
    check_known(identity, file, or_entry=True)
    with contextlib.suppress(*[NotRunning] if identity.project else []):
        async with borrowed(identity) as tunnel:
            plan = await _entry_now(tunnel, file) if identity.project else tunnel.plan
        # ssh_config is read now, so that a mistake in it is found while the tunnel still runs. A derived name is
        # derived again, because its ports must not follow the same words to another destination.
        is_derived = not identity.project and identity.name.startswith(derived_name(plan))
        return await resolved(replace(plan, resolved=None, name=None if is_derived else identity.name))
    return Request(f"@{identity.name}", file=file if find_file(file) else identity.project).plan()


async def start_again(plan: Plan, on_prompt: PromptHandler | None) -> Status:
    """Start a tunnel that has been closed in the background, from its `plan_to_restart`, and return its status."""
    if plan.name is None:
        return await detach(Request(plan.gateways, prepared=plan), on_prompt)
    with await claim_name(Identity.of(plan.name, plan.project)) as claim:
        return await start_in_background(plan, claim, on_prompt)


async def _entry_now(tunnel: TunnelHandle, file: str | None) -> Plan:
    running = tunnel.plan
    environ = variables_for(running, (await tunnel.status()).forwards, os.environ)
    source = file if running.project and find_file(file) else running.file
    return with_start_arguments(make_plan(f"@{running.entry}", file=source, environ=environ), running)
