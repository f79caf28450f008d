"""The files of a named tunnel, in $XDG_STATE_HOME/tunnelkit. They hold no secret.

A tunnel that belongs to a project (one tunnelkit.toml) has NAME@KEY as the STEM of its files, where KEY is a digest of
the project's path. A tunnel of no project, called one of the user's own, has just NAME.

STEM.lock   locked for as long as the tunnel runs; the kernel unlocks it however the process ends
STEM.run    has a shared lock from each passing tunnel, which is one that a command such as `tunnelkit run` has
            opened on the remembered ports for its own duration, with no control socket
STEM.sock   the control socket. A tunnel is running if this answers; no pid is ever signalled
STEM.json   the tunnel's `Record`
STEM.end    why the tunnel last ended, as a line of text; the file's modification time says when
STEM.log    the tunnel's log; older lines are in STEM.log.1
"""

import contextlib
import hashlib
import json
import logging
import os
import re
import socket
import sys
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, replace
from typing import Self

from tunnelkit.config.state_folder import MAX_RECORD, state_folder
from tunnelkit.errors import SettingsError
from tunnelkit.model.account import home
from tunnelkit.model.names import TUNNEL_NAME
from tunnelkit.model.ports import KnownPort
from tunnelkit.runtime.files import replace_file

if sys.platform != "win32":
    import fcntl

log = logging.getLogger(__name__)

FORMAT_VERSION = 2

_KEY_LENGTH = 16
_STATE_FILE = re.compile(rf"({TUNNEL_NAME.pattern})(?:@([0-9a-f]{{{_KEY_LENGTH}}}))?\.(?:json|sock)")
_MAX_SOCKET_PATH = 100
"""The longest path that is used directly as a socket's address, which holds only 104 bytes on some systems."""
_BACKLOG = 128
_DIAL_TIMEOUT = 1.0


class NoStateFolder(SettingsError):
    """The folder for named tunnels' files cannot be used: it is not writable or not ours, or the system is Windows."""


@dataclass(frozen=True, order=True)
class Identity:
    """Which named tunnel is meant: a name within a project or, with no `key`, one of the user's own."""

    name: str
    key: str = ""
    """A digest of the project's path."""
    project: str | None = field(default=None, compare=False)
    """The project's real path, or None. `known_identities` leaves it None even for a project: see `Record.file`."""

    @classmethod
    def of(cls, name: str, project: str | None) -> Self:
        """Return the identity of `name` in the project with this real path, or among the user's own if that is None."""
        return cls(name, hashlib.sha256(os.fsencode(project)).hexdigest()[:_KEY_LENGTH] if project else "", project)


@dataclass
class Record:
    """What a named tunnel keeps from one start to the next. Its fields are the keys of STEM.json."""

    gateway: str = ""
    pid: int | None = None
    """Set while the tunnel runs. If it is set and the socket does not answer, the process was killed."""
    ports: dict[str, int] = field(default_factory=dict)
    """The port that was last chosen for each forward that has no fixed one, by the forward's name.

    If a more recent forward has taken the same name, the older one's key is NAME@PORT.
    """
    version: int = FORMAT_VERSION
    """The record's format. Version 1 has only the fields above, so it names no project. Only a start upgrades it."""
    file: str | None = None
    """The path of the tunnel's project."""
    destination: str | None = None
    """A digest of where the tunnel led when it last started."""
    exit_code: int = 0
    """The exit code of the failure that last ended the tunnel, or 0."""
    targets: dict[str, tuple[str | None, bool]] = field(default_factory=dict)
    """For each key of `ports`, a digest of the forward's target and whether the user chose the forward's name."""

    @property
    def known_ports(self) -> list[KnownPort]:
        """`ports` and `targets` together, the most recently used first."""
        return [KnownPort(port, key.split("@")[0], *self.targets.get(key, ())) for key, port in self.ports.items()]

    @known_ports.setter
    def known_ports(self, known: list[KnownPort]) -> None:
        self.ports, self.targets = {}, {}
        for port, name, target, name_given in known:
            key = f"{name}@{port}" if name in self.ports else name
            self.ports[key], self.targets[key] = port, (target, name_given)


def has_place() -> bool:
    """Return whether the state folder has a place to go: XDG_STATE_HOME is absolute, or the home folder exists."""
    return os.path.isabs(os.environ.get("XDG_STATE_HOME", "")) or os.path.isdir(home() or "")


def known_identities() -> list[Identity]:
    """Return every tunnel that has been started, of any project and running or not, sorted by name."""
    with contextlib.suppress(OSError):
        matches = filter(None, map(_STATE_FILE.fullmatch, os.listdir(state_folder())))
        return sorted({Identity(match[1], match[2] or "") for match in matches})
    return []


def of_project(project: str | None) -> list[Identity]:
    """Return every tunnel that has been started in the project with this real path, or with None the user's own."""
    key = Identity.of("", project).key
    return [replace(each, project=project) for each in known_identities() if each.key == key]


def is_running(identity: Identity) -> bool:
    """Return whether a process listens on the tunnel's control socket."""
    with contextlib.suppress(NoStateFolder), StateFiles(identity).dial() or contextlib.nullcontext() as sock:
        return sock is not None
    return False


class StateFiles:
    """The files of one named tunnel. Reading them needs no lock, but changing them takes a `Claim`.

    On Windows, making one raises NoStateFolder.
    """

    def __init__(self, identity: Identity) -> None:
        if sys.platform == "win32":
            raise NoStateFolder("Named tunnels need a Unix system.")
        self.identity = identity
        self.name = identity.name
        self.folder = state_folder()
        self._stem = f"{identity.name}@{identity.key}" if identity.key else identity.name

    def path(self, suffix: str) -> str:
        """Return the path of one of the files, such as `log`."""
        return os.path.join(self.folder, f"{self._stem}.{suffix}")

    def claim(self) -> "Claim | None":
        """Lock the name and return the claim, which the caller closes, or return None if the name is already locked.

        This creates the state folder if it is missing. Raises NoStateFolder.
        """
        with self.writing(), contextlib.ExitStack() as undo:
            os.makedirs(self.folder, mode=0o700, exist_ok=True)
            self._check_owner()
            os.chmod(self.folder, 0o700)
            descriptor = os.open(self.path("lock"), os.O_RDWR | os.O_CREAT, 0o600)
            undo.callback(os.close, descriptor)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return None
            undo.pop_all()
        return Claim(self, descriptor)

    def read(self, *, warns: bool = False) -> Record:
        """Return the record, or an empty one if it is missing or damaged. With `warns`, damage is logged.

        Raises SettingsError if the record is in a later format than FORMAT_VERSION.
        """
        path = self.path("json")
        try:
            with open(path, "rb") as file:
                data = json.loads(file.read(MAX_RECORD))
            if data["version"] > FORMAT_VERSION:
                raise SettingsError(f"{path} was written by a later tunnelkit. Upgrade, or use another name.")
            ports = {name: port for name, port in data["ports"].items() if type(port) is int and 0 < port < 65536}
            later = (data["file"], data["destination"], int(data["exit_code"])) if data["version"] > 1 else ()
            record = Record(data["gateway"], data["pid"], ports, data["version"], *later)
            record.targets = {key: (target, given) for key, (target, given) in (data.get("targets") or {}).items()}
            return record
        except (FileNotFoundError, NotADirectoryError):
            pass
        except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
            if warns:
                log.warning("%s cannot be read, so the ports that it remembered are forgotten.", path)
        return Record()

    def ending(self) -> tuple[str, float] | None:
        """Return why the tunnel last ended and when, if that was noted."""
        with contextlib.suppress(OSError), open(self.path("end"), encoding="utf-8", errors="replace") as file:
            return file.read(MAX_RECORD).strip(), os.fstat(file.fileno()).st_mtime
        return None

    def dial(self) -> socket.socket | None:
        """Return a connection to the control socket, which the caller closes, or None if nothing listens there."""
        with contextlib.suppress(OSError), contextlib.ExitStack() as undo, self.socket_address() as address:
            self._check_owner()
            sock = undo.enter_context(socket.socket(socket.AF_UNIX))
            sock.settimeout(_DIAL_TIMEOUT)
            sock.connect(address)
            undo.pop_all()
            return sock
        return None

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        """Turn an OSError into NoStateFolder."""
        try:
            yield
        except OSError as error:
            raise NoStateFolder(
                f"Cannot keep the state of {self.name} in {self.folder}: {error.strerror or error}. "
                "Set XDG_STATE_HOME to a writable folder."
            ) from error

    @contextlib.contextmanager
    def socket_address(self) -> Iterator[str]:
        """Yield an address for binding or connecting to the control socket, which is valid within the block.

        If the socket's path is too long for an address, this gives a short path to it through /proc/self/fd.
        """
        if len(os.fsencode(self.path("sock"))) <= _MAX_SOCKET_PATH or not os.path.isdir("/proc/self/fd"):
            yield self.path("sock")
            return
        descriptor = os.open(self.folder, os.O_RDONLY)
        try:
            yield f"/proc/self/fd/{descriptor}/{self._stem}.sock"
        finally:
            os.close(descriptor)

    def _check_owner(self) -> None:
        if os.stat(self.folder).st_uid != os.geteuid():
            raise NoStateFolder(f"{self.folder} belongs to another user. Set XDG_STATE_HOME to a folder of your own.")


class Claim:
    """The lock on a tunnel's name, which gives the right to change its files. Leaving a `with` block on it closes it.

    If the state folder is deleted meanwhile, another process can take the name. From then on this claim writes nothing.
    """

    def __init__(self, files: StateFiles, descriptor: int) -> None:
        self.files = files
        self.descriptor = descriptor

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        if self.descriptor >= 0:
            os.close(self.descriptor)
        self.descriptor = -1

    @property
    def holds(self) -> bool:
        """Whether the claim is open, and the file that it locked has not been deleted or replaced."""
        try:
            return os.path.samestat(os.fstat(self.descriptor), os.stat(self.files.path("lock")))
        except OSError:
            return False

    @contextlib.contextmanager
    def changing(self) -> Iterator[Record]:
        """Yield the record, and write it back unless the block raises or the claim no longer `holds`.

        Raises NoStateFolder if it cannot be written, and SettingsError if it is in a later format.
        """
        record = self.files.read(warns=True)
        yield record
        if self.holds:
            with self.files.writing():
                replace_file(self.files.path("json"), json.dumps(asdict(record)))

    def note_start(self) -> None:
        """Record that this process runs the tunnel, and forget how it last ended. Raises NoStateFolder."""
        with self.changing() as record:
            record.pid = os.getpid()
            record.exit_code = 0
        self._remove("end")

    def note_end(self, why: str, exit_code: int = 0) -> None:
        """Record that the tunnel has ended, and why. A failure to write is ignored, so as not to hide the tunnel's."""
        with contextlib.suppress(SettingsError), self.changing() as record:
            record.pid = None
            record.exit_code = exit_code
            record.file = self.files.identity.project or record.file
            with contextlib.suppress(OSError, UnicodeError):
                if self.holds:
                    replace_file(self.files.path("end"), why + "\n")

    @contextlib.contextmanager
    def passing(self) -> Iterator[None]:
        """Hold a shared lock on STEM.run during the block, to show that a passing tunnel may have the name's ports.

        The block may outlast the claim. Raises NoStateFolder.
        """
        with self.files.writing():
            descriptor = os.open(self.files.path("run"), os.O_RDONLY | os.O_CREAT, 0o600)
        with open(descriptor) as file:
            # This never waits: only `has_passing_tunnel` takes the exclusive lock, and it needs the claim.
            fcntl.flock(file, fcntl.LOCK_SH)
            yield

    def has_passing_tunnel(self) -> bool:
        """Return whether any process is within `passing` for this name."""
        with contextlib.suppress(OSError), open(self.files.path("run"), "r+b") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return True
        return False

    def listen(self) -> socket.socket:
        """Bind the control socket, and return it for the caller to close. Raises NoStateFolder."""
        self.remove_socket()
        with contextlib.ExitStack() as undo, self.files.writing(), self.files.socket_address() as address:
            sock = undo.enter_context(socket.socket(socket.AF_UNIX))
            sock.bind(address)
            os.chmod(self.files.path("sock"), 0o600)
            sock.listen(_BACKLOG)
            undo.pop_all()
        return sock

    def remove_socket(self) -> None:
        """Remove the control socket's file, so that the tunnel no longer counts as running."""
        self._remove("sock")

    def _remove(self, suffix: str) -> None:
        if self.holds:
            with contextlib.suppress(OSError):
                os.unlink(self.files.path(suffix))
