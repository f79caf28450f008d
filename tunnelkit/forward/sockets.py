"""The socket options behind a relay's promises. None of these raises: the socket may be gone at any time."""

import contextlib
import socket
import struct
import sys

_LINGER = "HH" if sys.platform == "win32" else "ii"
_RESET, _GRACEFUL = struct.pack(_LINGER, 1, 0), struct.pack(_LINGER, 0, 0)


def reset_on_close(sock: socket.socket, reset: bool = True) -> None:
    """Set from accept until a clean end, so that even `kill -9` cannot make a cut reply look whole."""
    with contextlib.suppress(OSError):
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET if reset else _GRACEFUL)


def was_reset(sock: socket.socket) -> bool:
    """Notices a reset without reading. It tells only once."""
    try:
        return sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR) != 0
    except OSError:
        return True


def has_unsent(sock: socket.socket) -> bool:
    """Whether a reset would now destroy bytes that the peer has not got. False where the system does not say."""
    if sys.platform == "linux" and sock.family != socket.AF_UNIX:
        import fcntl
        import termios

        with contextlib.suppress(OSError, ValueError):
            return any(fcntl.ioctl(sock, termios.TIOCOUTQ, bytes(4)))
    return False
