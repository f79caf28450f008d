"""Changing a running tunnel from outside: `add`, `remove` and `reload`."""

import contextlib
import logging
from collections.abc import AsyncIterator, Sequence

from tunnelkit.config.file import check_file, entry_names
from tunnelkit.config.finding import find_file, real_path
from tunnelkit.config.plan import Plan, forward_to_json
from tunnelkit.config.sources import make_plan
from tunnelkit.control import commands
from tunnelkit.control.attachment import lends_link
from tunnelkit.control.commands import Description
from tunnelkit.control.peer import Handler, Peer, answer_nothing
from tunnelkit.errors import SettingsError, TunnelError
from tunnelkit.model.addresses import ForwardSpec
from tunnelkit.model.events import Notice, Prompt, PromptHandler, ask, log_notice
from tunnelkit.model.names import suggestion
from tunnelkit.model.secrets import shown
from tunnelkit.model.status import ForwardStatus, Reloaded, Status
from tunnelkit.service import running

log = logging.getLogger(__name__)


async def add(name: str, specs: Sequence[ForwardSpec]) -> tuple[list[ForwardStatus], Status]:
    """Add all of the forwards, or none. Gives them, and the status afterwards."""
    async with _changeable(name) as (peer, _, description):
        _warn_if_foreign(name, description)
        added = await peer.call(commands.add, [forward_to_json(spec) for spec in specs], False)
    return added, await running.status(name)


async def remove(name: str, forwards: Sequence[str]) -> Status:
    """Remove all of the forwards or, if one is not there, none."""
    async with _changeable(name) as (peer, status, description):
        known = [each.name for each in status.forwards]
        for forward in forwards:
            if forward not in known:
                raise SettingsError(
                    f"The tunnel {name} has no forward named {shown(forward)}.{suggestion(forward, known)} "
                    f"It has: {', '.join(known) or 'none'}. Nothing was removed."
                )
        _warn_if_foreign(name, description)
        for forward in forwards:
            await peer.call(commands.remove, forward)
    return await running.status(name)


async def plans_to_reload(names: Sequence[str], file: str | None) -> dict[str, Plan]:
    """The new plan of each tunnel named or, with no names, of each that runs from the file. Raises if any is bad."""
    plans = {}
    for name in names or await _running_from(file):
        async with _changeable(name) as (_, _, description):
            source = description["file"]
        if source is None:
            raise SettingsError(f"The tunnel {name} was opened without a file. Change it with `add` and `remove`.")
        if find_file(file) is None:
            log.warning("There is no tunnelkit.toml here. Reloading %s from its own, %s.", name, source)
        elif source != real_path(file):
            raise SettingsError(f"The tunnel {name} is not from this file. To reload it, write -f {source}.")
        plans[name] = make_plan(f"@{description['entry']}", file=find_file(file) or source)
    return plans


async def reload(name: str, plan: Plan, on_prompt: PromptHandler | None) -> tuple[Reloaded, Status]:
    async def answer(call: str, arguments: Sequence[object]) -> str | None:
        match call, arguments:
            case "prompt", [Prompt() as prompt]:
                return await ask(on_prompt, prompt)
            case "notice", [str(speaker), str(text), bool(was_prompted), *_]:
                log_notice(Notice(speaker, text, was_prompted))
        return None

    async with _changeable(name, answer) as (peer, _, _):
        done = await peer.call(commands.reload, plan.to_json(), on_prompt is not None)
    return done, await running.status(name)


async def _running_from(file: str | None) -> list[str]:
    check_file(file)
    entries = entry_names(file)
    ours = []
    for name in [status.name for status in await running.statuses() if status.name]:
        with contextlib.suppress(running.NotRunning):
            async with running.connected(name) as (peer, _):
                description = await running.describe(peer)
            if description is None and name in entries:
                log.warning("%s", _too_old(name))
            elif description is not None and description["file"] == real_path(file):
                if description.get("entry", name) in entries:
                    ours.append(name)
                else:
                    log.warning("%s is no longer in the file. It runs on until `tunnelkit close %s`.", name, name)
    if not ours:
        raise TunnelError(f"No tunnel of {find_file(file)} is running. Start them with `tunnelkit up --detach`.")
    return ours


@contextlib.asynccontextmanager
async def _changeable(name: str, handler: Handler = answer_nothing) -> AsyncIterator[tuple[Peer, Status, Description]]:
    running.check_known(name)
    async with running.connected(name, handler) as (peer, status):
        description = await running.describe(peer)
        if description is None or not lends_link(description):
            raise TunnelError(_too_old(name))
        yield peer, status, description


def _too_old(name: str) -> str:
    return f"The tunnel {name} is of an older release, and cannot be changed as it runs. Close it, and open it again."


def _warn_if_foreign(name: str, description: Description) -> None:
    source = description["file"]
    with contextlib.suppress(SettingsError):  # Another user's file is not ours either, but it is not read here.
        if source is None or source == real_path(None):
            return
    log.warning("The tunnel %s is from %s.", name, source)
