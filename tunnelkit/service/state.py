"""The files of a named tunnel, in $XDG_STATE_HOME/tunnelkit. They hold no secret.

NAME.lock   locked for as long as the tunnel runs; the kernel unlocks it however the process ends
NAME.sock   its control socket. A tunnel is running if this answers; no pid is ever signalled
NAME.json   the record: {"version": 1, "gateway": …, "pid": … or null, "ports": {FORWARD: PORT}}
NAME.end    why it last ended, as a line of text; the file's time says when
NAME.log    its log, and NAME.log.1 before it
"""

import contextlib
import json
import logging
import os
import socket
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Self

from tunnelkit.errors import SettingsError
from tunnelkit.model.account import home
from tunnelkit.model.names import TUNNEL_NAME, check_tunnel_name
from tunnelkit.runtime.files import replace_file

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
MAX_RECORD = 1024 * 1024

_MAX_SOCKET_PATH = 100
"""A socket's address holds 104 bytes on some systems."""
_BACKLOG = 128
_DIAL_TIMEOUT = 1.0


class NoStateFolder(SettingsError):
    """Nothing can be kept for a named tunnel here."""


@dataclass
class Record:
    """The content of NAME.json."""

    gateway: str = ""
    pid: int | None = None
    """Set while running. If the socket does not answer and this is set, the process was killed."""
    ports: dict[str, int] = field(default_factory=dict)


def state_folder() -> str:
    base = os.environ.get("XDG_STATE_HOME", "")
    if not os.path.isabs(base):
        base = os.path.join(home() or "/nonexistent", ".local", "state")
    return os.path.join(base, "tunnelkit")


def has_place() -> bool:
    """Whether the state folder can be had without making up a home for an account that has none."""
    return os.path.isabs(os.environ.get("XDG_STATE_HOME", "")) or os.path.isdir(home() or "")


def known_names() -> list[str]:
    """Every name that has been used, running or not."""
    with contextlib.suppress(OSError):
        files = map(os.path.splitext, os.listdir(state_folder()))
        return sorted({name for name, suffix in files if suffix in (".json", ".sock") and TUNNEL_NAME.fullmatch(name)})
    return []


class StateFiles:
    """The files of one name, as anyone may use them. Changing them takes a Claim."""

    def __init__(self, name: str) -> None:
        if sys.platform == "win32":
            raise NoStateFolder("Named tunnels need a Unix system.")
        self.name = check_tunnel_name(name)
        self.folder = state_folder()

    def path(self, suffix: str) -> str:
        return os.path.join(self.folder, f"{self.name}.{suffix}")

    def claim(self) -> "Claim | None":
        """Take the name, unless another process holds it."""
        import fcntl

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

    def read(self) -> Record:
        """The record, or an empty one. Raises SettingsError if a later tunnelkit wrote it."""
        path = self.path("json")
        try:
            with open(path, "rb") as file:
                data = json.loads(file.read(MAX_RECORD))
            if data["version"] > FORMAT_VERSION:
                raise SettingsError(f"{path} was written by a later tunnelkit. Upgrade, or use another name.")
            ports = {name: port for name, port in data["ports"].items() if type(port) is int and 0 < port < 65536}
            return Record(data["gateway"], data["pid"], ports)
        except (FileNotFoundError, NotADirectoryError):
            pass
        except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
            log.warning("%s cannot be read, so the ports that it remembered are forgotten.", path)
        return Record()

    def ending(self) -> tuple[str, float] | None:
        """Why the tunnel last ended and when, if that was noted."""
        with contextlib.suppress(OSError), open(self.path("end"), encoding="utf-8", errors="replace") as file:
            return file.read(MAX_RECORD).strip(), os.fstat(file.fileno()).st_mtime
        return None

    def dial(self) -> socket.socket | None:
        """A connection to the control socket, or None if the tunnel is not running."""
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
        """A socket's address is far shorter than a path may be. Linux has a short way to any open folder."""
        if len(os.fsencode(self.path("sock"))) <= _MAX_SOCKET_PATH or not os.path.isdir("/proc/self/fd"):
            yield self.path("sock")
            return
        descriptor = os.open(self.folder, os.O_RDONLY)
        try:
            yield f"/proc/self/fd/{descriptor}/{self.name}.sock"
        finally:
            os.close(descriptor)

    def _check_owner(self) -> None:
        if os.stat(self.folder).st_uid != os.geteuid():
            raise NoStateFolder(f"{self.folder} belongs to another user. Set XDG_STATE_HOME to a folder of your own.")


class Claim:
    """Owns the lock on a name until it is closed, and with it the right to change the name's files.

    If the folder is deleted meanwhile, another process can take the name. From then on this changes nothing.
    """

    def __init__(self, files: StateFiles, descriptor: int) -> None:
        self.files = files
        self.descriptor = descriptor

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        os.close(self.descriptor)

    @property
    def holds(self) -> bool:
        """Whether the file that we have locked is still the name's."""
        try:
            return os.path.samestat(os.fstat(self.descriptor), os.stat(self.files.path("lock")))
        except OSError:
            return False

    @contextlib.contextmanager
    def changing(self) -> Iterator[Record]:
        """The record, which is written back on leaving."""
        record = self.files.read()
        yield record
        if not self.holds:
            return
        stored = {"version": FORMAT_VERSION, "gateway": record.gateway, "pid": record.pid, "ports": record.ports}
        with self.files.writing():
            replace_file(self.files.path("json"), json.dumps(stored))

    def note_ending(self, why: str | None) -> None:
        """None forgets the last one. A failure to write is passed over, as it must not hide why the tunnel ended."""
        if self.holds:
            with contextlib.suppress(OSError, UnicodeError):
                if why is None:
                    os.unlink(self.files.path("end"))
                else:
                    replace_file(self.files.path("end"), why + "\n")

    def listen(self) -> socket.socket:
        """Bind the control socket."""
        self.remove_socket()
        with contextlib.ExitStack() as undo, self.files.writing(), self.files.socket_address() as address:
            sock = undo.enter_context(socket.socket(socket.AF_UNIX))
            sock.bind(address)
            os.chmod(self.files.path("sock"), 0o600)
            sock.listen(_BACKLOG)
            undo.pop_all()
        return sock

    def remove_socket(self) -> None:
        if self.holds:
            with contextlib.suppress(OSError):
                os.unlink(self.files.path("sock"))
