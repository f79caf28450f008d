"""The socket options behind a relay's promises. None of these raises: the socket may be gone at any time."""

import contextlib
import socket
import struct
import sys

MAX_UNSENT = 256 * 1024
"""What the kernel may hold for a client that is not reading. It is enough to keep a local one busy."""

_GONE = (OSError, ValueError)  # uvloop raises the second for a socket that it has closed
_TCP_NOTSENT_LOWAT = 25  # Linux's; a Python that was built against old headers lacks the name
_LINGER = "HH" if sys.platform == "win32" else "ii"
_RESET = struct.pack(_LINGER, 1, 0)
_GRACEFUL = struct.pack(_LINGER, 0, 0)


def reset_on_close(sock: socket.socket, reset: bool = True) -> None:
    """Set from accept until a clean end, so that even `kill -9` cannot make a cut reply look whole."""
    with contextlib.suppress(*_GONE):
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET if reset else _GRACEFUL)


def limit_unsent(sock: socket.socket) -> None:
    """Cap what the kernel holds unsent. Its default is megabytes, and many stalled readers would starve all TCP."""
    if sys.platform == "linux":
        with contextlib.suppress(*_GONE):
            sock.setsockopt(socket.IPPROTO_TCP, _TCP_NOTSENT_LOWAT, MAX_UNSENT)


def acknowledge_now(sock: socket.socket) -> None:
    """Send the ACK that the kernel is holding back for 40 ms, in the hope of data to send it with."""
    if sys.platform == "linux":
        with contextlib.suppress(*_GONE):
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 1)


def was_reset(sock: socket.socket) -> bool:
    """Notices a reset without reading. It tells only once."""
    try:
        return sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR) != 0
    except _GONE:
        return True


def unsent(sock: socket.socket) -> int:
    """How many bytes a reset would now destroy, as the peer has not got them. 0 where the system does not say."""
    if sys.platform == "linux" and sock.family != socket.AF_UNIX:
        import fcntl
        import termios

        with contextlib.suppress(*_GONE):
            return int.from_bytes(fcntl.ioctl(sock, termios.TIOCOUTQ, bytes(4)), sys.byteorder)
    return 0
