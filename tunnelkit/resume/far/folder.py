"""The far end's private folder, and the unix socket in it that sshd connects lanes to."""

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
        return os.access(self._fence, os.F_OK)

    def listen(self) -> socket.socket:
        """Make the socket, and the folder too if that has gone. Raises OSError."""
        os.makedirs(self._folder, 0o700, exist_ok=True)
        if not self.is_ours:
            raise OSError(errno.EEXIST, "another user has taken the folder's name")
        with contextlib.ExitStack() as undo:
            listener = undo.enter_context(socket.socket(socket.AF_UNIX))
            listener.bind(self.path)
            listener.listen(_BACKLOG)
            undo.pop_all()
        return listener

    def remove(self) -> None:
        if self.is_ours:
            shutil.rmtree(self._folder, ignore_errors=True)

    def supersede(self) -> bool:
        """Take over from this folder's far end. Returns True if it is alive, and will serve no new connection.

        If it was killed, its folder is removed.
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
