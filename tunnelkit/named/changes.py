"""Changing a running tunnel from another process: the work of `tunnelkit add`, `remove`, `reload` and `restart`.

Every public function raises TunnelError on failure. A project's tunnel is started from an entry, which is its table in
tunnelkit.toml. A tunnel that belongs to no project is called one of the user's own.
"""

import contextlib
import os
import shlex
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from tunnelkit.config.plan import Plan
from tunnelkit.config.project import find_file, working_folder
from tunnelkit.config.sources import make_plan
from tunnelkit.control.handle import TunnelHandle
from tunnelkit.control.worker import answer_tunnel
from tunnelkit.errors import SettingsError, TunnelError, UndeliveredError, reworded
from tunnelkit.model.addresses import ForwardSpec
from tunnelkit.model.events import PromptHandler
from tunnelkit.model.names import suggestion
from tunnelkit.model.secrets import shown
from tunnelkit.model.status import ForwardStatus, Reloaded, Status
from tunnelkit.named.acquire import acquire, borrowed
from tunnelkit.named.connection import close
from tunnelkit.named.derived import derived_name
from tunnelkit.named.detach import detach, start_in_background
from tunnelkit.named.holders import naming_holder
from tunnelkit.named.identity import as_typed
from tunnelkit.named.match import variables_for, with_start_arguments
from tunnelkit.named.records import claim_name
from tunnelkit.named.registry import NotRunning, check_known
from tunnelkit.named.request import Need, Request, resolved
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
    """Read a running tunnel's entry again, and return the plan that it gives now. `file` is the value of `-f`.

    Raises SettingsError if the tunnel was not started from an entry.
    """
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
    """Return the plan with which to start a tunnel again. `file` is the value of `-f`.

    A project's tunnel gets its plan from its entry, so it need not be running. One of the user's own keeps its settings
    only in its process, so this raises NotRunning if it has ended. The plan has no name if the tunnel's name was
    derived from its settings.
    """
    check_known(identity, file, or_entry=True)
    with contextlib.suppress(*[NotRunning] if identity.project else []):
        async with borrowed(identity) as tunnel:
            plan = await _entry_now(tunnel, file) if identity.project else tunnel.plan
        # ssh_config is read now, so that a mistake in it is found while the tunnel still runs. A derived name is
        # dropped, to be derived again: if ssh_config now sends the same command line to another destination, that
        # destination must not get the old one's ports.
        is_derived = not identity.project and identity.name.startswith(derived_name(plan))
        with _in_folder_of(plan):
            return await resolved(replace(plan, resolved=None, name=None if is_derived else identity.name))
    return Request(f"@{identity.name}", file=file if find_file(file) else identity.project).plan()


async def restart(
    identity: Identity, plan: Plan, on_prompt: PromptHandler | None, on_loss: Callable[[UndeliveredError], object]
) -> Status:
    """Close a tunnel, start it in the background with the plan from `plan_to_restart`, and return its new status.

    One of the user's own tunnels keeps its settings nowhere but in its process, so it is closed only after a trial
    login has succeeded, unless it is `on_demand`. If closing cuts off an upload, `on_loss` gets the error and the
    restart goes on. A TunnelError that is raised says whether the tunnel was left running or is closed.

    This changes the process's working folder until it returns.
    """
    outcome = f"The tunnel {identity.name} was not restarted, and is left as it was."
    way_back = _way_to_start(identity, plan)
    try:
        with _in_folder_of(plan):
            if not identity.project and not plan.settings.on_demand:  # An `on_demand` start needs no gateway.
                async with acquire(Request(plan.gateways, prepared=plan), Need.LINK, on_prompt):
                    pass
            await close(identity, on_loss)
            outcome = f"The tunnel {identity.name} is closed. Start it again with {way_back}."
            if plan.name is None:
                return await detach(Request(plan.gateways, prepared=plan), on_prompt)
            with await claim_name(Identity.of(plan.name, plan.project)) as claim:
                return await start_in_background(plan, claim, on_prompt)
    except TunnelError as error:
        raise reworded(error, f"{error}\n{outcome}") from None


def _in_folder_of(plan: Plan) -> contextlib.AbstractContextManager[None]:
    """Return a context manager that changes to the folder where the tunnel was started, unless that is gone."""
    if not (plan.folder and os.access(plan.folder, os.X_OK)):
        return contextlib.nullcontext()
    if working_folder() is None:  # Our own folder has been deleted, and `contextlib.chdir` needs one to return to.
        os.chdir(plan.folder)
    return contextlib.chdir(plan.folder)


def _way_to_start(identity: Identity, plan: Plan) -> str:
    """Return advice on the command that starts the tunnel. It omits the values of settings, which may hold secrets."""
    if identity.project:
        return f"`tunnelkit up {as_typed(identity.name, identity.project)} --detach`"
    specs = plan.with_changes(plan.forwards)
    targets = [_as_target(spec) for spec in specs if spec.kind == "local"]
    words = shlex.join(["open", plan.shown_gateway, *targets, "--detach", "--name", identity.name])
    settings = ", ".join(dict.fromkeys([*plan.origins, *(spec.kind for spec in specs if spec.kind != "local")]))
    return f"`tunnelkit {words}`" + (f", and what you gave it for: {settings}" if settings else "")


def _as_target(spec: ForwardSpec) -> str:
    listen = f"{str(spec.listen).removeprefix(':')}:" if spec.listen_given else ""
    return f"{spec.name}={listen}{spec.target}"


async def _entry_now(tunnel: TunnelHandle, file: str | None) -> Plan:
    """Read the tunnel's entry again, and add the flags, targets and variables that the tunnel was started with."""
    running = tunnel.plan
    environ = variables_for(running, (await tunnel.status()).forwards, os.environ)
    source = file if running.project and find_file(file) else running.file
    entry = make_plan(f"@{running.entry}", file=source, environ=environ)
    return with_start_arguments(replace(entry, folder=running.folder), running)
