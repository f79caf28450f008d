"""Finding and listing named tunnels, asking a running one for its status, and closing it.

Status and close are the two calls that every release of tunnelkit answers, so they work on a tunnel that was started
before an upgrade. A tunnel's record is the JSON file that it keeps between starts (see state.py).
"""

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
"""How many seconds a running tunnel has to send its status before it counts as stuck."""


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
    """When the tunnel ended, as a Unix time, or None if that is unknown. If it was killed, when that was noticed."""
    exit_code: int
    """The exit code of the failure that ended the tunnel, or 0."""


def find(typed: str, file: str | None, *, or_entry: bool = False) -> Identity:
    """Return the identity of the tunnel that a typed name means. `file` is the value of `-f`.

    Raises as `identify` and `check_known` do, so the tunnel must have been started at some time. With `or_entry`, an
    entry of the project's file that has never been started is accepted too.
    """
    identity = identify(typed, file)
    check_known(identity, file, or_entry=or_entry)
    return identity


def check_known(identity: Identity, file: str | None, *, or_entry: bool = False) -> None:
    """Raise SettingsError if the tunnel has never been started, as its name may be a typo. One that has ended passes.

    With `or_entry`, any tunnel of a project passes. `file` is the value of `-f`, and is read to suggest a name. Raises
    TunnelError if an earlier release is running a tunnel of this name in its place.
    """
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
    """Return the identity of a tunnel of the same name that an earlier release is running, or None if there is none.

    Such a tunnel has a version 1 record, which names no project, so it may be the tunnel that `identity` means.
    """
    own = Identity(identity.name)
    return own if is_running(own) and StateFiles(own).read().version == 1 else None


def check_none_earlier(names: Iterable[str]) -> None:
    """Raise TunnelError if an earlier release is running a tunnel under one of these names."""
    for name in filter(TUNNEL_NAME.fullmatch, names):
        if earlier_namesake(Identity(name)):
            raise of_another_release(name)


def of_another_release(name: str) -> TunnelError:
    """Return the error for a tunnel that another release is running. Such a tunnel can only be listed and closed."""
    return TunnelError(
        f"The running tunnel {name} is of another release of tunnelkit, and needs a restart: "
        "run `tunnelkit close --all`, and start it again."
    )


async def status(identity: Identity) -> Status:
    """Return a running tunnel's status. Raises NotRunning, or TunnelError if it does not answer."""
    async with connected(identity) as (_, found):
        return found


async def statuses(identities: Iterable[Identity] | None = None) -> list[Status]:
    """Return the statuses of those of `identities` that are running, or by default of all running tunnels.

    A tunnel that does not answer is left out, with a warning in the log.
    """

    async def look(identity: Identity) -> Status | None:
        try:
            return await status(identity)
        except TunnelError as error:
            log.log(logging.DEBUG if isinstance(error, NotRunning) else logging.WARNING, "%s", error)
        return None

    found = await asyncio.gather(*map(look, known_identities() if identities is None else identities))
    return [each for each in found if each]


def ended(identities: Iterable[Identity]) -> list[Ended]:
    """Return those of `identities` that have run and ended.

    Call `statuses` first. It corrects the record of a tunnel that was killed, which would otherwise be left out here.
    """
    found = []
    for identity in identities:
        files = StateFiles(identity)
        with contextlib.suppress(SettingsError):  # A record in a later format cannot be read, so it is left out.
            record = files.read()
            if record.pid is None and not is_running(identity):
                reason, time = files.ending() or ("No reason was noted.", None)
                found.append(Ended(identity.name, record.file, record.gateway, reason, time, record.exit_code))
    return found


async def close(identity: Identity, on_loss: Callable[[UndeliveredError], object]) -> bool:
    """Close a tunnel, letting its connections drain, and return True once its ports and its name are free.

    Return False if it was not running. If closing cuts off an upload, the tunnel still closes, and the UndeliveredError
    goes to `on_loss` instead of being raised. Raises TunnelError if the tunnel does not answer.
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
    """Yield a connection to a running tunnel's control socket, and the tunnel's status. Leaving closes the connection.

    `handler` answers the calls that the tunnel makes back. Raises NotRunning, or TunnelError if the status does not
    come within ANSWER_TIMEOUT. Other calls have no time limit, so this first one is what detects a stuck tunnel.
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
        # A tunnel configured by TUNNELKIT_* variables is listed under a derived name, which its status lacks.
        yield peer, replace(found, name=name)


def _clear_stale(files: StateFiles) -> None:
    """Clean up after a killed tunnel, which is one whose socket does not answer although its record has a pid."""
    with contextlib.suppress(TunnelError):
        if files.read().pid is not None and (claim := files.claim()) is not None:
            with claim:
                if files.read().pid is not None:  # Another command may have corrected it before we had the lock.
                    log.warning("The tunnel %s is gone: it was killed, or the machine restarted.", files.name)
                    claim.note_end("It was killed, or the machine restarted.")
                claim.remove_socket()
