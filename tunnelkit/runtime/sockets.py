"""The socket options and queries that a relay's promises rest on.

No function here raises, because a socket may be closed or reset at any time. This module is also sent to the gateway
for `resume`, so it must run on Python 3.8 with only the standard library.
"""

import contextlib
import errno
import select
import socket
import struct
import sys

if sys.platform == "linux":
    import fcntl
    import termios

MAX_UNSENT = 256 * 1024
"""How much the kernel may queue for a peer that is not reading. This is enough to keep a local peer busy."""

_GONE = (OSError, ValueError)  # uvloop raises ValueError for a socket that it has closed.
_TCP_NOTSENT_LOWAT = 25  # This is Linux's number. A Python that was built against old headers lacks the name.
_LINGER = "HH" if sys.platform == "win32" else "ii"
_RESET = struct.pack(_LINGER, 1, 0)
_GRACEFUL = struct.pack(_LINGER, 0, 0)


def reset_on_close(sock: socket.socket, reset: bool = True) -> None:
    """Make closing the socket send a reset, or with `reset=False` an ordinary EOF.

    A relay keeps this on until its connection ends cleanly, so even `kill -9` cannot make a cut reply look whole.
    """
    with contextlib.suppress(*_GONE):
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET if reset else _GRACEFUL)


def limit_unsent(sock: socket.socket) -> None:
    """Cap the kernel's send queue at MAX_UNSENT. The default is megabytes, so many stalled readers would starve TCP."""
    if sys.platform == "linux":
        with contextlib.suppress(*_GONE):
            sock.setsockopt(socket.IPPROTO_TCP, _TCP_NOTSENT_LOWAT, MAX_UNSENT)


def acknowledge_now(sock: socket.socket) -> None:
    """Send the ACK that the kernel would hold back for 40 ms in the hope of data to send it with."""
    if sys.platform == "linux":
        with contextlib.suppress(*_GONE):
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 1)


def take_error(sock: socket.socket) -> int:
    """Return and clear the socket's pending error number, which is 0 if there is none.

    A reset reads as EPIPE if the peer's EOF had arrived before it, and as ECONNRESET otherwise.
    """
    try:
        return sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
    except _GONE:
        return errno.EBADF


def was_reset(sock: socket.socket) -> bool:
    """Tell, without reading, whether the peer has reset the connection. Each reset is reported only once."""
    return take_error(sock) != 0


def peek(sock: socket.socket) -> "bytes | None":
    """Return the next unread byte of a non-blocking socket, or b"" at EOF. None means that there is nothing to read."""
    with contextlib.suppress(*_GONE):
        return sock.recv(1, socket.MSG_PEEK)
    return None


def unsent(sock: socket.socket) -> int:
    """Return how many written bytes the peer has not acknowledged, which a reset would destroy.

    The answer is 0 where the system does not say, and for a unix socket, whose peer has every byte at once.
    """
    if sys.platform == "linux" and sock.family != socket.AF_UNIX:
        with contextlib.suppress(*_GONE):
            return int.from_bytes(fcntl.ioctl(sock, termios.TIOCOUTQ, bytes(4)), sys.byteorder)
    return 0


def has_hung_up(sock: socket.socket) -> bool:
    """Tell whether the peer's EOF has arrived, even if unread data is still ahead of it. Only Linux can tell."""
    if sys.platform == "linux":
        with contextlib.suppress(*_GONE):
            watch = select.poll()
            watch.register(sock, select.POLLRDHUP)
            return bool(watch.poll(0))
    return False
