"""Identifying the sshd processes that carry a tunnel's links, so that one whose link is lost can be ended.

When a client's address changes, sshd does not notice for many minutes, and its process for that link keeps the ports of
reverse forwards. This code runs on the gateway, and knows that process as the peer of a unix socket (a lane) over which
the tunnel has proved its token. It needs Linux's /proc; elsewhere no process is identified or ended.
"""

import contextlib
import os
import signal
import socket
import struct
import sys
from pathlib import Path

_CREDENTIALS = struct.Struct("iII")
_START_TIME = 19
"""The place of a process's start time among the fields that follow its name in /proc/PID/stat."""


def identify_peer(lane: socket.socket) -> "bytes | None":
    """Return an identity for the sshd process at the other end of a lane's socket, or None if there is none."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            pid, _, _ = _CREDENTIALS.unpack(lane.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size))
            return _identity(pid)
    return None


def end(identity: bytes) -> None:
    """End the process that `identify_peer` gave this identity for, if it is still running on this machine."""
    with contextlib.suppress(OSError, ValueError):
        pid = int(identity.partition(b" ")[0])
        if _identity(pid) == identity:
            os.kill(pid, signal.SIGTERM)


def _identity(pid: int) -> "bytes | None":
    """Return a process's pid, start time and boot ID, which no later process shares. Raises OSError.

    It returns None for anything but OpenSSH's sshd, because other servers may serve every link from one process.
    """
    name, _, fields = Path(f"/proc/{pid}/stat").read_bytes().partition(b"(")[2].rpartition(b")")
    boot = Path("/proc/sys/kernel/random/boot_id").read_bytes()
    return b"%d %b %b" % (pid, fields.split()[_START_TIME], boot) if name in (b"sshd", b"sshd-session") else None
