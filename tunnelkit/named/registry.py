"""Listing named tunnels, and the two calls that a running one of any release answers: its status, and closing it."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Callable, Iterable
from dataclasses import dataclass, replace

import anyio

from tunnelkit.config.document import entry_names
from tunnelkit.control.peer import Handler, Peer, PeerLost, answer_nothing
from tunnelkit.errors import SettingsError, TunnelError, UndeliveredError, reworded
from tunnelkit.model.names import TUNNEL_NAME, suggestion
from tunnelkit.model.status import Status
from tunnelkit.named.identity import as_typed, identify
from tunnelkit.named.state import Identity, StateFiles, is_running, known_identities

log = logging.getLogger(__name__)

ANSWER_TIMEOUT = 10.0


class NotRunning(TunnelError):
    """No tunnel answers for that name."""


@dataclass(frozen=True)
class Ended:
    """A named tunnel that is not running."""

    name: str
    file: str | None
    gateway: str
    reason: str
    time: float | None
    """When it ended or, if it was killed, when that was noticed."""
    exit_code: int
    """That of the failure that ended it, or 0."""


def find(typed: str, file: str | None, *, or_entry: bool = False) -> Identity:
    """Return the tunnel that a typed name means. Raises SettingsError unless it has been started at some time.

    With `or_entry`, an entry of the project that has never been started will do too.
    """
    identity = identify(typed, file)
    check_known(identity, file, or_entry=or_entry)
    return identity


def check_known(identity: Identity, file: str | None, *, or_entry: bool = False) -> None:
    """Raise SettingsError for a tunnel that was never started: that may be a typo, unlike one that has ended."""
    known = known_identities()
    name = identity.name
    check_none_earlier([] if is_running(identity) else [name])
    if identity in known or (or_entry and identity.project):
        return
    if identity.project:
        words = as_typed(name, identity.project)
        raise SettingsError(f"The tunnel {name} has not been started yet. Run `tunnelkit up {words} --detach`.")
    if any(each.name == name for each in known):
        raise SettingsError(f"The tunnel {name} is another project's. Name its file with -f: see `tunnelkit ls --all`.")
    names = [*(each.name for each in known if not each.key), *entry_names(file)]
    raise SettingsError(f"No tunnel is named {name!r}.{suggestion(name, names)} See `tunnelkit ls`.")


def earlier_namesake(identity: Identity) -> Identity | None:
    """Return the tunnel of this name that runs from a version 1 record, which cannot say whether it is a project's."""
    own = Identity(identity.name)
    return own if is_running(own) and StateFiles(own).read().version == 1 else None


def check_none_earlier(names: Iterable[str]) -> None:
    """Raise TunnelError if an earlier release is running a tunnel under one of these names."""
    for name in filter(TUNNEL_NAME.fullmatch, names):
        if earlier_namesake(Identity(name)):
            raise of_another_release(name)


def of_another_release(name: str) -> TunnelError:
    """Return the error for a running tunnel that can only be listed and closed."""
    return TunnelError(
        f"The running tunnel {name} is of another release of tunnelkit, and needs a restart: "
        "run `tunnelkit close --all`, and start it again."
    )


async def status(identity: Identity) -> Status:
    """Return a running tunnel's status. Raises NotRunning, or TunnelError if it does not answer."""
    async with connected(identity) as (_, found):
        return found


async def statuses(identities: Iterable[Identity] | None = None) -> list[Status]:
    """Return the status of each of these tunnels that is running, by default of all. One that is stuck is logged."""

    async def look(identity: Identity) -> Status | None:
        try:
            return await status(identity)
        except TunnelError as error:
            log.log(logging.DEBUG if isinstance(error, NotRunning) else logging.WARNING, "%s", error)
        return None

    found = await asyncio.gather(*map(look, known_identities() if identities is None else identities))
    return [each for each in found if each]


def ended(identities: Iterable[Identity]) -> list[Ended]:
    """Return those of these tunnels that have run and ended. Ask for their statuses first, to notice any killed."""
    found = []
    for identity in identities:
        files = StateFiles(identity)
        with contextlib.suppress(SettingsError):  # A later release's record is not ours to read.
            record = files.read()
            if record.pid is None and not is_running(identity):
                reason, time = files.ending() or ("No reason was noted.", None)
                found.append(Ended(identity.name, record.file, record.gateway, reason, time, record.exit_code))
    return found


async def close(identity: Identity, on_loss: Callable[[UndeliveredError], object]) -> bool:
    """Close a tunnel, draining it, and return once its ports and its name are free: False if it was not running.

    An upload that is cut off does not keep the tunnel from closing, so that error goes to `on_loss`.
    """
    with contextlib.suppress(NotRunning):
        async with connected(identity) as (peer, _):
            try:
                await peer.ask("close")
            except UndeliveredError as error:
                on_loss(reworded(error, f"Closing {identity.name} lost data. {error}"))
            except PeerLost:
                pass
            await peer.wait_closed()
            return True
    return False


@contextlib.asynccontextmanager
async def connected(identity: Identity, handler: Handler = answer_nothing) -> AsyncIterator[tuple[Peer, Status]]:
    """Give a connection to a running tunnel, and its status. Raises NotRunning, or TunnelError if it does not answer.

    Other calls may take any time, so the status is what shows that the tunnel answers at all.
    """
    files = StateFiles(identity)
    name = identity.name
    sock = files.dial()
    if sock is None:
        _clear_stale(files)
        past = f"`tunnelkit logs {as_typed(name, identity.project)}` shows how it ended."
        raise NotRunning(f"The tunnel {name} is not running. {past if files.ending() else ''}".strip())
    with contextlib.closing(Peer(sock, handler)) as peer:
        try:
            with anyio.fail_after(ANSWER_TIMEOUT):
                found = await peer.ask("status")
        except PeerLost:
            raise NotRunning(f"The tunnel {name} has just ended.") from None
        except TimeoutError:
            advice = f"See whether its process ({files.read().pid}) is stopped."
            raise TunnelError(f"The tunnel {name} does not answer. {advice}") from None
        yield peer, replace(found, name=name)  # The tunnel of the environment does not know its derived name.


def _clear_stale(files: StateFiles) -> None:
    """If the record says that the tunnel runs, its process was killed: say so once, and correct the record."""
    with contextlib.suppress(TunnelError):
        if files.read().pid is not None and (claim := files.claim()) is not None:
            with claim:
                if files.read().pid is not None:  # Another command may have corrected it before we had the lock.
                    log.warning("The tunnel %s is gone: it was killed, or the machine restarted.", files.name)
                    claim.note_end("It was killed, or the machine restarted.")
                claim.remove_socket()
