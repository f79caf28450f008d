"""Asking the kernel about the other end of a TCP connection, where that end is on this machine too."""

import contextlib
import socket
from collections.abc import Callable
from pathlib import Path

_HAS_SENT_EOF = ("04", "09", "0B")
"""Linux's numbers for FIN_WAIT1, LAST_ACK and CLOSING: the states of a socket whose EOF is still in its queue."""


def finished_peers() -> Callable[[socket.socket], bool]:
    """Return a test for whether a socket's peer has closed, with its EOF still queued behind unread data.

    The test goes by the connections at the time of this call. It is always false on systems other than Linux,
    where `sockets.has_hung_up` errs on the safe side instead.
    """
    ports = set()
    for table in ("tcp", "tcp6"):
        with contextlib.suppress(OSError):
            rows = [line.split() for line in Path("/proc/net", table).read_text().splitlines()[1:]]
            ports |= {(int(row[1][-4:], 16), int(row[2][-4:], 16)) for row in rows if row[3] in _HAS_SENT_EOF}

    def has_finished(sock: socket.socket) -> bool:
        with contextlib.suppress(OSError):
            is_tcp = sock.family in (socket.AF_INET, socket.AF_INET6)
            return is_tcp and (sock.getpeername()[1], sock.getsockname()[1]) in ports
        return False

    return has_finished
