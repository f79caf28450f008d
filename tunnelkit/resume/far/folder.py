"""The private folder of a far end, which is the process on the gateway that holds resumable connections.

The folder holds the unix socket through which sshd connects the tunnel to that process.
"""

import contextlib
import errno
import os
import shutil
import socket
import stat
import sys
import tempfile

_BACKLOG = 128
_PREFIX = "tunnelkit-"
_FENCE = "superseded"
"""A later far end of the same tunnel makes this entry in the folder, to stop this one taking new connections."""


class Folder:
    """The folder of one far end, which may be another process, and need not exist. `path` is that of its socket."""

    def __init__(self, path: str) -> None:
        self.path = path
        self._folder = os.path.dirname(path)
        self._fence = os.path.join(self._folder, _FENCE)

    @property
    def is_ours(self) -> bool:
        """Whether the folder exists and is private to this user. Once it is removed, anybody may take its name."""
        with contextlib.suppress(OSError):
            found = os.lstat(self._folder)
            is_private = found.st_uid == os.getuid() and stat.S_ISDIR(found.st_mode) and not found.st_mode & 0o077
            return is_private and os.path.basename(self._folder).startswith(_PREFIX)
        return False

    @property
    def is_intact(self) -> bool:
        """Whether sshd can still find the socket. A cleaner of /tmp may have removed it."""
        return self.is_ours and os.path.exists(self.path)

    @property
    def is_superseded(self) -> bool:
        """Whether a later far end has called `supersede`, after which this one must pass on no new connection."""
        return os.access(self._fence, os.F_OK)

    def listen(self) -> socket.socket:
        """Make the socket, and the folder too if that has gone. Raises OSError."""
        os.makedirs(self._folder, 0o700, exist_ok=True)
        if not self.is_ours:
            raise OSError(errno.EEXIST, "another user has taken the folder's name")
        return socket.create_server(self.path, family=socket.AF_UNIX, backlog=_BACKLOG)

    def remove(self) -> None:
        """Remove the folder with its socket, unless it has gone or now belongs to somebody else."""
        if self.is_ours:
            shutil.rmtree(self._folder, ignore_errors=True)

    def supersede(self) -> bool:
        """Bar this folder's far end from serving new connections, and return whether it is still alive.

        If it was killed, the folder that it left behind is removed.
        """
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as probe:
            probe.setblocking(False)
            if self.is_ours and probe.connect_ex(self.path) != errno.ECONNREFUSED:
                os.makedirs(self._fence, exist_ok=True)
                return True
            self.remove()
        return False


def new_folder() -> "tuple[Folder, socket.socket]":
    """Make a folder and its socket in TMPDIR, or in /tmp if that is unwritable or too long for a socket's address."""
    for base in (os.environ.get("TMPDIR") or "/tmp", "/tmp"):
        try:
            with contextlib.ExitStack() as undo:
                folder = Folder(os.path.join(tempfile.mkdtemp(prefix=_PREFIX, dir=os.path.abspath(base)), "socket"))
                undo.callback(folder.remove)
                listener = folder.listen()
                undo.pop_all()
                return folder, listener
        except OSError as error:
            problem = error
    sys.exit(f"cannot make a socket in TMPDIR or /tmp: {problem}")
