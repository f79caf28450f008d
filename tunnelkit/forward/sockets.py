"""The socket options behind a relay's promises. None of these raises: the socket may be gone at any time."""

import contextlib
import os
import socket
import struct
import sys
import weakref

MAX_UNSENT = 256 * 1024

_TCP_NOTSENT_LOWAT = 25  # Linux's; a Python that was built against old headers lacks the name
_LINGER = "HH" if sys.platform == "win32" else "ii"
_RESET, _GRACEFUL = struct.pack(_LINGER, 1, 0), struct.pack(_LINGER, 0, 0)
_ours: weakref.WeakSet[socket.socket] = weakref.WeakSet()


def reset_on_close(sock: socket.socket, reset: bool = True) -> None:
    """Set from accept until a clean end, so that even `kill -9` cannot make a cut reply look whole."""
    with contextlib.suppress(OSError):
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET if reset else _GRACEFUL)


def limit_unsent(sock: socket.socket) -> None:
    """Or the kernel takes megabytes for each stalled reader, and many of those starve all TCP on the machine."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            sock.setsockopt(socket.IPPROTO_TCP, _TCP_NOTSENT_LOWAT, MAX_UNSENT)


def was_reset(sock: socket.socket) -> bool:
    """Notices a reset without reading. It tells only once."""
    try:
        return sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR) != 0
    except OSError:
        return True


def unsent(sock: socket.socket) -> int:
    """How many bytes a reset would now destroy, as the peer has not got them. 0 where the system does not say."""
    if sys.platform == "linux" and sock.family != socket.AF_UNIX:
        import fcntl
        import termios

        with contextlib.suppress(OSError, ValueError):
            return int.from_bytes(fcntl.ioctl(sock, termios.TIOCOUTQ, bytes(4)), sys.byteorder)
    return 0


def keep_from_forks(sock: socket.socket) -> None:
    """A forked child's copy would keep the port open, and hold back every reset and close."""
    _ours.add(sock)


def _let_go_in_child() -> None:
    if _ours:
        with contextlib.suppress(OSError), open(os.devnull, "rb") as nothing:
            for sock in _ours:  # not closed: the objects that hold these numbers may close them later
                if sock.fileno() >= 0:
                    os.dup2(nothing.fileno(), sock.fileno(), inheritable=False)
        _ours.clear()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_let_go_in_child)
