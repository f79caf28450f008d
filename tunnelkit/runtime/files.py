"""Files that are read again and again while a tunnel runs, and files that it leaves behind."""

import contextlib
import errno
import os
import stat
import tempfile

from tunnelkit.errors import GatewayError
from tunnelkit.runtime.fork import Owner

OUT_OF_DESCRIPTORS = (errno.EMFILE, errno.ENFILE)
_PASSING = (
    *OUT_OF_DESCRIPTORS,
    *(errno.ENOMEM, errno.ENOBUFS, errno.EAGAIN, errno.EINTR),
    *(errno.EIO, errno.ESTALE, errno.ETIMEDOUT, errno.ENOTCONN, errno.EHOSTDOWN),  # from a network file system
)
_MAX_PIPES = 64
_pipes: dict[tuple[int, int], bytes] = {}


class Unavailable(GatewayError):
    """Something local that a dial needs cannot be had just now. Like a dead network, that is worth trying again."""

    def __init__(self, message: str, error: OSError | None = None) -> None:
        if error is not None:
            advice = " Raise `ulimit -n`, or look for a leak." if error.errno in OUT_OF_DESCRIPTORS else ""
            message = f"{message} just now: {error.strerror}.{advice}"
        super().__init__(message)


def is_passing(error: OSError) -> bool:
    """Whether an error tells of the state of this machine, and says nothing about the file itself."""
    return error.errno in _PASSING


def read(path: str, limit: int) -> bytes:
    """At most `limit` + 1 bytes. Blocks, and raises OSError.

    A pipe, as from `-i <(…)`, gives its content only once, so that is kept.
    """
    status = os.stat(path)
    identity = (status.st_dev, status.st_ino)
    is_pipe = stat.S_ISFIFO(status.st_mode)
    if is_pipe and identity in _pipes:
        return _pipes[identity]
    with open(path, "rb") as file:
        data = file.read(limit + 1)
        if is_pipe and len(_pipes) < _MAX_PIPES:
            os.dup(file.fileno())  # It is held for good, so that no other pipe is given the same number.
            _pipes[identity] = data
    return data


def replace_file(path: str, text: str) -> None:
    """Write a file that only this user can read, whole or not at all. Blocks, and raises OSError."""
    descriptor, draft = tempfile.mkstemp(".tmp", os.path.basename(path) + ".", os.path.dirname(path))
    try:
        with open(descriptor, "w", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            os.fsync(descriptor)
        os.replace(draft, path)
    finally:
        with contextlib.suppress(OSError):
            os.unlink(draft)


class OwnFile:
    """A path that this process has just made, such as a socket. Raises OSError if it is not there."""

    def __init__(self, path: str) -> None:
        self.path = path
        self._status = os.lstat(path)
        self._owner = Owner()

    @property
    def is_still_ours(self) -> bool:
        """Ask while the file is still open: after that, a successor's may be given the same inode."""
        try:
            return not self._owner.was_forked and os.path.samestat(os.lstat(self.path), self._status)
        except OSError:
            return False

    def remove(self) -> None:
        """Remove it, unless another file has taken its place."""
        if self.is_still_ours:
            with contextlib.suppress(OSError):
                os.unlink(self.path)
