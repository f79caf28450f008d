"""Removing a file that a tunnel has made, without ever removing one that has taken its place."""

import contextlib
import os

from tunnelkit.runtime.fork import Owner


class OwnFile:
    """A file that this process has just made, such as a socket. The constructor raises OSError if it is not there."""

    def __init__(self, path: str) -> None:
        self.path = path
        self._status = os.lstat(path)
        self._owner = Owner()

    @property
    def is_still_ours(self) -> bool:
        """Whether the path still names our file. Ask before closing it, as another file may then get the same inode."""
        try:
            return not self._owner.was_forked and os.path.samestat(os.lstat(self.path), self._status)
        except OSError:
            return False

    def remove(self) -> None:
        """Remove the file, unless another has taken its place."""
        if self.is_still_ours:
            with contextlib.suppress(OSError):
                os.unlink(self.path)
