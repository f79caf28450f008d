"""Finding and listing named tunnels, and asking a running one for its status.

Every release of tunnelkit answers the status call, so it works on a tunnel that was started before an upgrade. A
tunnel's record is the JSON file that it keeps between starts (see state.py). Nothing here loads asyncio.
"""

import contextlib
import logging
import socket
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from tunnelkit.config.document import entry_names
from tunnelkit.control.query import StatusQuery
from tunnelkit.errors import SettingsError, TunnelError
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


def just_ended(identity: Identity) -> NotRunning:
    """Return the error for a tunnel that ended while it was being asked."""
    return NotRunning(f"The tunnel {identity.name} has just ended.")


def not_answering(identity: Identity) -> TunnelError:
    """Return the error for a running tunnel that has not sent its status within ANSWER_TIMEOUT."""
    advice = f"See whether its process ({StateFiles(identity).read().pid}) is stopped."
    return TunnelError(f"The tunnel {identity.name} does not answer. {advice}")


def dial(identity: Identity) -> socket.socket:
    """Return a connection to a running tunnel's control socket, which the caller closes. Raises NotRunning."""
    files = StateFiles(identity)
    if (sock := files.dial()) is None:
        _clear_stale(files)
        past = f"`tunnelkit logs {as_typed(identity.name, identity.project)}` shows how it ended."
        raise NotRunning(f"The tunnel {identity.name} is not running. {past if files.ending() else ''}".strip())
    return sock


def status(identity: Identity) -> Status:
    """Return a running tunnel's status. Blocks. Raises NotRunning, or TunnelError if the tunnel does not answer."""
    with dial(identity) as sock:
        return _answer(identity, StatusQuery(sock, ANSWER_TIMEOUT))


def statuses(identities: Iterable[Identity] | None = None) -> list[Status]:
    """Return the statuses of those of `identities` that are running, or by default of all running tunnels. Blocks.

    A tunnel that does not answer is left out, with a warning in the log. All are asked before any is waited for, so
    several such tunnels take hardly longer than one.
    """
    queries = []
    found = []
    with contextlib.ExitStack() as sockets:
        for identity in known_identities() if identities is None else identities:
            with _failure_logged():
                queries.append((identity, StatusQuery(sockets.enter_context(dial(identity)), ANSWER_TIMEOUT)))
        for identity, query in queries:
            with _failure_logged():
                found.append(_answer(identity, query))
    return found


def as_listed(found: Status, identity: Identity) -> Status:
    """Return a tunnel's status with its name. A tunnel configured by TUNNELKIT_* variables does not know its own."""
    return replace(found, name=identity.name)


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


def _answer(identity: Identity, query: StatusQuery) -> Status:
    try:
        found = query.answer()
    except TimeoutError:
        raise not_answering(identity) from None
    if found is None:
        raise just_ended(identity)
    return as_listed(found, identity)


@contextlib.contextmanager
def _failure_logged() -> Iterator[None]:
    """Log a TunnelError that ends the block: as a warning, unless it says only that the tunnel is not running."""
    try:
        yield
    except TunnelError as error:
        log.log(logging.DEBUG if isinstance(error, NotRunning) else logging.WARNING, "%s", error)


def _clear_stale(files: StateFiles) -> None:
    """Clean up after a killed tunnel, which is one whose socket does not answer although its record has a pid."""
    with contextlib.suppress(TunnelError):
        if files.read().pid is not None and (claim := files.claim()) is not None:
            with claim:
                if files.read().pid is not None:  # Another command may have corrected it before we had the lock.
                    log.warning("The tunnel %s is gone: it was killed, or the machine restarted.", files.name)
                    claim.note_end("It was killed, or the machine restarted.")
                claim.remove_socket()
