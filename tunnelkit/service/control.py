"""Asking a running named tunnel something, over its control socket."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Sequence
from typing import Any

from tunnelkit.config.request import Request
from tunnelkit.config.settings import suggestion
from tunnelkit.errors import SettingsError, TunnelError
from tunnelkit.service.slot import Slot, known_names
from tunnelkit.status import Status
from tunnelkit.worker.peer import Peer, PeerLost

log = logging.getLogger(__name__)

ANSWER_TIMEOUT = 10.0
START_PATIENCE = 60.0
"""How long a process may hold a name without answering for it."""

_POLL = 0.05


class NotRunning(TunnelError):
    pass


def check_known(name: str) -> None:
    """Raise SettingsError for a name that was never used: that is a typo, not a tunnel that has ended."""
    if name not in (names := known_names()):
        raise SettingsError(f"No tunnel is named {Slot(name).name!r}.{suggestion(name, names)} See `tunnelkit ls`.")


async def status(name: str) -> Status:
    async with _connected(name) as peer:
        result: Status = await _ask(name, peer, "status")
        return result


async def describe(name: str) -> dict[str, Any] | None:
    """Its `file`, and the names of the `settings` that it knows. None for a tunnel of the first release."""
    async with _connected(name) as peer:
        await _ask(name, peer, "status")
        with contextlib.suppress(TunnelError):
            found: dict[str, Any] = await peer.call("describe")
            return found
        return None


async def running() -> list[Status]:
    """Every running tunnel. One that was killed is told of once."""

    async def look(name: str) -> Status | None:
        try:
            return await status(name)
        except NotRunning:
            pass
        except TunnelError as error:
            log.warning("%s", error)
        return None

    return [found for found in await asyncio.gather(*map(look, known_names())) if found]


async def close(name: str) -> None:
    """Close a tunnel, draining it. Returns once its ports and its name are free."""
    async with _connected(name) as peer:
        await _ask(name, peer, "status")  # closing has no fixed time, so first see that it answers at all
        with contextlib.suppress(PeerLost):
            await peer.call("close")
        await peer.wait_closed()


async def borrow_or_lock(
    held: contextlib.AsyncExitStack, slot: Slot, request: Request | None, ignored: Sequence[str] = ()
) -> Status | int:
    """The running tunnel, borrowed until `held` closes; or else the name's lock, which the caller closes.

    Of many racing callers one gets the lock, and the others wait for its tunnel.
    """
    for _ in range(int(START_PATIENCE / _POLL)):
        if (lock := slot.lock()) is not None:
            return lock
        with contextlib.suppress(NotRunning):
            return await held.enter_async_context(_borrowed(slot.name, request, ignored))
        await asyncio.sleep(_POLL)
    raise TunnelError(
        f"Another process holds the name {slot.name} but does not answer. It may be waiting at a prompt, "
        f"or be on another machine that shares {slot.folder}."
    )


@contextlib.asynccontextmanager
async def _borrowed(name: str, request: Request | None, ignored: Sequence[str]) -> AsyncIterator[Status]:
    """Use a running tunnel once it is ready; meanwhile it does not count as idle. It must match `request`, if given."""
    async with _connected(name) as peer:
        await _ask(name, peer, "status")
        try:
            found = await peer.call("borrow", request and request.to_json(), ignored)
        except PeerLost:
            found = None
        if found is None:  # it was closing, or has just failed
            await peer.wait_closed()
            raise NotRunning(f"The tunnel {name} has just ended.")
        yield found


@contextlib.asynccontextmanager
async def _connected(name: str) -> AsyncIterator[Peer]:
    async def nothing(*call: object) -> None:
        pass

    sock = Slot(name).dial()
    if sock is None:
        _clear_stale(name)
        raise NotRunning(f"The tunnel {name} is not running. `tunnelkit logs {name}` shows how it ended.")
    with contextlib.closing(await Peer.over(sock, nothing)) as peer:
        yield peer


async def _ask(name: str, peer: Peer, call: str) -> Any:
    try:
        async with asyncio.timeout(ANSWER_TIMEOUT):
            return await peer.call(call)
    except PeerLost:
        raise NotRunning(f"The tunnel {name} has just ended.") from None
    except TimeoutError:
        pid = Slot(name).read().pid
        raise TunnelError(f"The tunnel {name} does not answer. See whether its process ({pid}) is stopped.") from None


def _clear_stale(name: str) -> None:
    with contextlib.suppress(TunnelError):
        slot = Slot(name)
        if slot.read().pid is not None and (lock := slot.lock()) is not None:
            with open(lock), slot.changing() as record:
                if record.pid is not None:
                    log.warning("The tunnel %s is gone: it was killed, or the machine restarted.", name)
                record.pid = None
                slot.unlink_socket()
