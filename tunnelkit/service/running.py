"""Asking a running named tunnel something, over its control socket. It may be of another release than ours."""

import contextlib
import logging
from collections.abc import AsyncIterator

import anyio

from tunnelkit.control import commands
from tunnelkit.control.peer import Peer, PeerLost
from tunnelkit.errors import SettingsError, TunnelError
from tunnelkit.model.names import check_tunnel_name, suggestion
from tunnelkit.model.status import Status
from tunnelkit.service.state import StateFiles, known_names

log = logging.getLogger(__name__)

ANSWER_TIMEOUT = 10.0


class NotRunning(TunnelError):
    """No tunnel answers for that name."""


def check_known(name: str) -> None:
    """Raise SettingsError for a name that was never used: that is a typo, not a tunnel that has ended."""
    names = known_names()
    if check_tunnel_name(name) not in names:
        raise SettingsError(f"No tunnel is named {name!r}.{suggestion(name, names)} See `tunnelkit ls`.")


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


async def close(name: str) -> None:
    """Close a tunnel, draining it. Returns once its ports and its name are free."""
    async with connected(name) as (peer, _):
        with contextlib.suppress(PeerLost):
            await peer.call(commands.close)
        await peer.wait_closed()


@contextlib.asynccontextmanager
async def connected(name: str) -> AsyncIterator[tuple[Peer, Status]]:
    """A tunnel that has just given its status. Other calls have no fixed time, so this shows that it answers at all."""
    files = StateFiles(name)
    sock = files.dial()
    if sock is None:
        _clear_stale(files)
        raise NotRunning(f"The tunnel {name} is not running. `tunnelkit logs {name}` shows how it ended.")
    with contextlib.closing(await Peer.over(sock)) as peer:
        try:
            with anyio.fail_after(ANSWER_TIMEOUT):
                found = await peer.call(commands.status)
        except PeerLost:
            raise NotRunning(f"The tunnel {name} has just ended.") from None
        except TimeoutError:
            advice = f"See whether its process ({files.read().pid}) is stopped."
            raise TunnelError(f"The tunnel {name} does not answer. {advice}") from None
        yield peer, found


def _clear_stale(files: StateFiles) -> None:
    with contextlib.suppress(TunnelError):
        if files.read().pid is not None and (claim := files.claim()) is not None:
            with claim, claim.changing() as record:
                if record.pid is not None:
                    log.warning("The tunnel %s is gone: it was killed, or the machine restarted.", files.name)
                record.pid = None
                claim.remove_socket()
