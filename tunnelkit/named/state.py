"""The files of a named tunnel, in $XDG_STATE_HOME/tunnelkit. They hold no secret.

Their STEM is the NAME of one of the user's own tunnels, or NAME@KEY for a project's, with a digest of its path as KEY.

STEM.lock   locked for as long as the tunnel runs; the kernel unlocks it however the process ends
STEM.run    locked, shared, by each passing tunnel: one that `run` has opened on the remembered ports
STEM.sock   its control socket. A tunnel is running if this answers; no pid is ever signalled
STEM.json   its `Record`
STEM.end    why it last ended, as a line of text; the file's time says when
STEM.log    its log, and STEM.log.1 before it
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
"""A socket's address holds 104 bytes on some systems."""
_BACKLOG = 128
_DIAL_TIMEOUT = 1.0


class NoStateFolder(SettingsError):
    """Nothing can be kept for a named tunnel here."""


@dataclass(frozen=True, order=True)
class Identity:
    """Which named tunnel is meant: a name within a project or, with no `key`, one of the user's own."""

    name: str
    key: str = ""
    """A digest of the project's path."""
    project: str | None = field(default=None, compare=False)
    """That path. An identity from `known_identities` lacks it, and its record has it."""

    @classmethod
    def of(cls, name: str, project: str | None) -> Self:
        """Return the identity of a name in the project with this real path, or with None the user's own."""
        return cls(name, hashlib.sha256(os.fsencode(project)).hexdigest()[:_KEY_LENGTH] if project else "", project)


@dataclass
class Record:
    """What a named tunnel keeps from one start to the next. Its fields are the keys of STEM.json."""

    gateway: str = ""
    pid: int | None = None
    """Set while the tunnel runs. If it is set and the socket does not answer, the process was killed."""
    ports: dict[str, int] = field(default_factory=dict)
    """The free port that each forward last had, by the forward's name, or by NAME@PORT once another has that name."""
    version: int = FORMAT_VERSION
    """Version 1 has only the fields above, so it does not say whose it is. Only a start raises the version."""
    file: str | None = None
    """The path of the tunnel's project."""
    destination: str | None = None
    """A digest of where the tunnel led when it last started."""
    exit_code: int = 0
    """That of the failure that last ended the tunnel, or 0."""
    targets: dict[str, tuple[str | None, bool]] = field(default_factory=dict)
    """By the keys of `ports`, the digest of each forward's target and whether the user gave its name."""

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
    """Return whether the state folder can be had without making up a home for an account that has none."""
    return os.path.isabs(os.environ.get("XDG_STATE_HOME", "")) or os.path.isdir(home() or "")


def known_identities() -> list[Identity]:
    """Return every tunnel that has been started, of any project and running or not, sorted by name."""
    with contextlib.suppress(OSError):
        matches = filter(None, map(_STATE_FILE.fullmatch, os.listdir(state_folder())))
        return sorted({Identity(match[1], match[2] or "") for match in matches})
    return []


def of_project(project: str | None) -> list[Identity]:
    """Return the tunnels of the project with this real path that have been started, or with None the user's own."""
    key = Identity.of("", project).key
    return [replace(each, project=project) for each in known_identities() if each.key == key]


def is_running(identity: Identity) -> bool:
    """Return whether a process listens on the tunnel's control socket."""
    with contextlib.suppress(NoStateFolder), StateFiles(identity).dial() or contextlib.nullcontext() as sock:
        return sock is not None
    return False


class StateFiles:
    """The files of one named tunnel, which anyone may read. Changing them takes a `Claim`."""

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
        """Take the name, or return None if another process holds it. The caller closes the claim."""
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
        """Return the record, or an empty one if it is missing or damaged. Raises SettingsError for a later version."""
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
        """Give an address for the control socket. A path may be too long for that, but /proc has a short way to it."""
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
    """Owns the lock on a name until it is closed, and with it the right to change the name's files.

    If the folder is deleted meanwhile, another process can take the name. From then on this claim writes nothing.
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
        """Whether the file that we have locked is still the name's."""
        try:
            return os.path.samestat(os.fstat(self.descriptor), os.stat(self.files.path("lock")))
        except OSError:
            return False

    @contextlib.contextmanager
    def changing(self) -> Iterator[Record]:
        """Give the record, and write it back on leaving. Raises NoStateFolder."""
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
        """Record that the tunnel has ended. This raises nothing, as a failure to write must not hide the tunnel's."""
        with contextlib.suppress(SettingsError), self.changing() as record:
            record.pid = None
            record.exit_code = exit_code
            record.file = self.files.identity.project or record.file
            with contextlib.suppress(OSError, UnicodeError):
                if self.holds:
                    replace_file(self.files.path("end"), why + "\n")

    @contextlib.contextmanager
    def passing(self) -> Iterator[None]:
        """Count as a passing tunnel for the length of the block, which may outlast the claim. Raises NoStateFolder."""
        with self.files.writing():
            descriptor = os.open(self.files.path("run"), os.O_RDONLY | os.O_CREAT, 0o600)
        with open(descriptor) as file:
            fcntl.flock(file, fcntl.LOCK_SH)  # This never waits: only the holder of the claim takes the other kind.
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
