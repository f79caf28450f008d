"""Asking a running named tunnel something, over its control socket. It may be of another release than ours."""

import contextlib
import logging
from collections.abc import AsyncIterator
from dataclasses import dataclass, replace

import anyio

from tunnelkit.control import commands
from tunnelkit.control.commands import Description
from tunnelkit.control.peer import Handler, Peer, PeerLost, answer_nothing
from tunnelkit.errors import SettingsError, TunnelError
from tunnelkit.model.names import check_tunnel_name, suggestion
from tunnelkit.model.status import Status
from tunnelkit.service.state import StateFiles, known_names

log = logging.getLogger(__name__)

ANSWER_TIMEOUT = 10.0


class NotRunning(TunnelError):
    """No tunnel answers for that name."""


@dataclass(frozen=True)
class Ended:
    """A named tunnel that is not running."""

    name: str
    gateway: str
    reason: str
    time: float | None
    """When it ended or, if it was killed, when that was noticed."""


def check_known(name: str) -> None:
    """Raise SettingsError for a name that was never used: that is a typo, not a tunnel that has ended."""
    names = known_names()
    if check_tunnel_name(name) not in names:
        from tunnelkit.config.file import entry_names

        entries = entry_names()
        if name in entries:
            raise SettingsError(f"The tunnel {name} has not been started yet. Run `tunnelkit up {name} --detach`.")
        raise SettingsError(f"No tunnel is named {name!r}.{suggestion(name, [*names, *entries])} See `tunnelkit ls`.")


async def status(name: str) -> Status:
    async with connected(name) as (_, found):
        return found


async def statuses() -> list[Status]:
    """Those of every running tunnel, by name. One that was killed is told of once."""
    found: dict[str, Status] = {}

    async def look(name: str) -> None:
        try:
            found[name] = await status(name)
        except NotRunning:
            pass
        except TunnelError as error:
            log.warning("%s", error)

    async with anyio.create_task_group() as group:
        for name in known_names():
            group.start_soon(look, name)
    return [found[name] for name in sorted(found)]


def ended(running: list[Status]) -> list[Ended]:
    """Every other tunnel that has run, by name."""
    found = []
    for name in sorted(set(known_names()) - {status.name for status in running}):
        files = StateFiles(name)
        with contextlib.suppress(SettingsError):  # A later release's record is not ours to read.
            record = files.read()
            if record.pid is None:
                reason, time = files.ending() or ("No reason was noted.", None)
                found.append(Ended(name, record.gateway, reason, time))
    return found


async def describe(peer: Peer) -> Description | None:
    try:
        return await peer.call(commands.describe)
    except PeerLost:
        raise
    except TunnelError:  # The first release does not know the command.
        return None


async def close(name: str) -> None:
    """Close a tunnel, draining it. Returns once its ports and its name are free."""
    async with connected(name) as (peer, _):
        with contextlib.suppress(PeerLost):
            await peer.call(commands.close)
        await peer.wait_closed()


@contextlib.asynccontextmanager
async def connected(name: str, handler: Handler = answer_nothing) -> AsyncIterator[tuple[Peer, Status]]:
    """A tunnel that has just given its status. Other calls have no fixed time, so this shows that it answers at all."""
    files = StateFiles(name)
    sock = files.dial()
    if sock is None:
        _clear_stale(files)
        past = f"`tunnelkit logs {name}` shows how it ended." if name in known_names() else "It was never started."
        raise NotRunning(f"The tunnel {name} is not running. {past}")
    with contextlib.closing(await Peer.over(sock, handler)) as peer:
        try:
            with anyio.fail_after(ANSWER_TIMEOUT):
                found = await peer.call(commands.status)
        except PeerLost:
            raise NotRunning(f"The tunnel {name} has just ended.") from None
        except TimeoutError:
            advice = f"See whether its process ({files.read().pid}) is stopped."
            raise TunnelError(f"The tunnel {name} does not answer. {advice}") from None
        yield peer, replace(found, name=name)  # That of the environment has no name of its own.


def _clear_stale(files: StateFiles) -> None:
    with contextlib.suppress(TunnelError):
        if files.read().pid is not None and (claim := files.claim()) is not None:
            with claim, claim.changing() as record:
                if record.pid is not None:
                    log.warning("The tunnel %s is gone: it was killed, or the machine restarted.", files.name)
                    claim.note_ending("It was killed, or the machine restarted.")
                record.pid = None
                claim.remove_socket()
