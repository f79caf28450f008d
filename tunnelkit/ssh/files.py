"""Reading the files that are read again for every hop and connection."""

import os
import stat

_pipes: dict[tuple[int, int], bytes] = {}
_MAX_PIPES = 64


def read(path: str, limit: int) -> bytes:
    """At most `limit` + 1 bytes. A pipe, as from `-i <(…)`, gives its content only once, so that is kept."""
    status = os.stat(path)
    identity = status.st_dev, status.st_ino
    is_pipe = stat.S_ISFIFO(status.st_mode)
    if is_pipe and identity in _pipes:
        return _pipes[identity]
    with open(path, "rb") as file:
        data = file.read(limit + 1)
        if is_pipe and len(_pipes) < _MAX_PIPES:
            os.dup(file.fileno())  # held for good, so that no other pipe is given the same number
            _pipes[identity] = data
    return data
