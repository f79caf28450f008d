"""Reading the files that every dial needs again, and writing the files that a tunnel makes."""

import contextlib
import errno
import os
import stat
import tempfile

from tunnelkit.errors import GatewayError

OUT_OF_DESCRIPTORS = (errno.EMFILE, errno.ENFILE)
_PASSING = (
    *OUT_OF_DESCRIPTORS,
    *(errno.ENOMEM, errno.ENOBUFS, errno.EAGAIN, errno.EINTR),
    *(errno.EIO, errno.ESTALE, errno.ETIMEDOUT, errno.ENOTCONN, errno.EHOSTDOWN),  # from a network file system
)
_MAX_PIPES = 64
_pipes: dict[tuple[int, int], bytes] = {}


class Unavailable(GatewayError):
    """A local file or resource that a dial needs cannot be had just now. The dial is retried, as for a dead network."""

    def __init__(self, message: str, error: OSError | None = None) -> None:
        if error is not None:
            advice = " Raise `ulimit -n`, or look for a leak." if error.errno in OUT_OF_DESCRIPTORS else ""
            message = f"{message} just now: {error.strerror}.{advice}"
        super().__init__(message)


def is_passing(error: OSError) -> bool:
    """Tell whether an error comes from the state of this machine, and so may pass, rather than from the file itself."""
    return error.errno in _PASSING


def read(path: str, limit: int) -> bytes:
    """Return a file's content, up to `limit` + 1 bytes so that the caller can tell an excess. Blocks; raises OSError.

    A pipe, as from `-i <(…)`, gives its content only once, so its content is kept for later calls.
    """
    status = os.stat(path)
    identity = (status.st_dev, status.st_ino)
    is_pipe = stat.S_ISFIFO(status.st_mode)
    if is_pipe and identity in _pipes:
        return _pipes[identity]
    with open(path, "rb") as file:
        data = file.read(limit + 1)
        if is_pipe and len(_pipes) < _MAX_PIPES:
            os.dup(file.fileno())  # The pipe stays open, so that no other pipe gets its inode number.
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
