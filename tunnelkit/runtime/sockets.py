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

if sys.platform != "win32":
    import fcntl
    import termios

MAX_UNSENT = 256 * 1024
"""How much the kernel may queue for a peer that is not reading. This is enough to keep a local peer busy."""

TELLS_UNSENT = sys.platform.startswith(("linux", "darwin", "freebsd"))
"""Whether `unsent` knows. Where it does not, its caller must give the kernel time after the last write."""

_GONE = (OSError, ValueError)  # uvloop raises ValueError for a socket that it has closed.
# Python has no names for these on some systems.
_TCP_NOTSENT_LOWAT = {"linux": 25, "darwin": 0x201}.get(sys.platform)
_SO_NWRITE_OF_MACOS = 0x1024
_FIONWRITE_OF_FREEBSD = 0x40046677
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
    if _TCP_NOTSENT_LOWAT is not None:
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

    The answer is 0 for a unix socket, whose peer has every byte at once, and without TELLS_UNSENT.
    """
    if sys.platform != "win32" and TELLS_UNSENT and sock.family != socket.AF_UNIX:
        with contextlib.suppress(*_GONE):
            if sys.platform == "darwin":
                return sock.getsockopt(socket.SOL_SOCKET, _SO_NWRITE_OF_MACOS)
            request = termios.TIOCOUTQ if sys.platform == "linux" else _FIONWRITE_OF_FREEBSD
            return int.from_bytes(fcntl.ioctl(sock, request, bytes(4)), sys.byteorder)
    return 0


def has_hung_up(sock: socket.socket) -> bool:
    """Tell whether the peer's EOF has arrived, even if unread data is still ahead of it.

    Where the system cannot tell, any unread data counts, so that it is reported rather than lost without a word.
    """
    if sys.platform != "linux":
        return peek(sock) is not None
    with contextlib.suppress(*_GONE):
        watch = select.poll()
        watch.register(sock, select.POLLRDHUP)
        return bool(watch.poll(0))
    return False
