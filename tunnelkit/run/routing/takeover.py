"""Getting hold of a program's socket, so that the supervisor can connect it to a loopback port of its own.

There are two ways. The supervisor duplicates the program's own socket with `pidfd_getfd` where it may, and then nothing
else changes. Docker's default profile forbids that call, so there it makes a new socket, gives it the state of the old
one, and swaps it into the program's table of descriptors.
"""

import contextlib
import errno
import os
import socket
from collections import OrderedDict, defaultdict
from typing import NamedTuple, TypeVar

from tunnelkit.run.routing import epolls
from tunnelkit.run.routing.kernel import TrappedCall

K = TypeVar("K")
V = TypeVar("V")

LOOPBACK = "127.0.0.1"
MAX_REMEMBERED = 16384

_SO_NETNS_COOKIE = 71
_PROTOCOLS = {
    b"TCP": (socket.AF_INET, socket.SOCK_STREAM),
    b"TCPv6": (socket.AF_INET6, socket.SOCK_STREAM),
    b"MPTCP": (socket.AF_INET, socket.SOCK_STREAM),
    b"MPTCPv6": (socket.AF_INET6, socket.SOCK_STREAM),
    b"UDP": (socket.AF_INET, socket.SOCK_DGRAM),
    b"UDPv6": (socket.AF_INET6, socket.SOCK_DGRAM),
}


class Recent(OrderedDict[K, V]):
    """A table of facts about sockets. Nothing tells when a socket is closed, so it forgets all but the latest."""

    def __setitem__(self, key: K, value: V) -> None:
        super().__setitem__(key, value)
        self.move_to_end(key)
        if len(self) > MAX_REMEMBERED:
            self.popitem(last=False)


class SocketFacts(NamedTuple):
    """What /proc tells of the socket in a call."""

    inode: int
    """It identifies the socket, under whatever number and in whichever process."""
    family: int
    type: int
    """Like `family`, this is 0 for anything but TCP and UDP."""


def inspect(call: TrappedCall) -> SocketFacts:
    """Describe the call's socket. Raises PermissionError if its process hides its descriptors, or another OSError."""
    try:
        inode = os.stat(call.descriptor_path).st_ino
    except FileNotFoundError:
        raise OSError(errno.EBADF, "Bad file descriptor") from None
    protocol = os.getxattr(call.descriptor_path, "system.sockprotoname").rstrip(b"\0")
    return SocketFacts(inode, *_PROTOCOLS.get(protocol, (0, 0)))


def loopback_for(sock: socket.socket, port: int) -> tuple[str, int]:
    """Return the address under which a socket that was taken over reaches one of the supervisor's ports."""
    return LOOPBACK if sock.family == socket.AF_INET else f"::ffff:{LOOPBACK}", port


def inode_of(sock: socket.socket) -> int:
    """Return the inode of a socket that the supervisor holds."""
    return os.fstat(sock.fileno()).st_ino


class Takeover:
    """Takes over programs' sockets, and holds what it must know of them to replace one."""

    def __init__(self, may_copy: bool) -> None:
        self.epolls = epolls.EpollSets()
        self._may_copy = may_copy
        self._namespace = os.readlink("/proc/self/ns/net")
        with socket.socket() as sock:
            self._network = _network_of(sock)
        self._options: Recent[int, dict[int, bytes]] = Recent()

    def note_option(self, call: TrappedCall, option: int, value: bytes) -> None:
        """Remember a socket option, which cannot be read from a socket that the supervisor may not duplicate."""
        self._options.setdefault(inspect(call).inode, {})[option] = value

    def take(self, call: TrappedCall, facts: SocketFacts) -> socket.socket:
        """Return a socket that is also the program's, and that can reach `loopback_for`. The caller closes it.

        Raises OSError.
        """
        return (self._may_copy and self._copy(call, facts)) or self._swap(call, facts)

    def _copy(self, call: TrappedCall, facts: SocketFacts) -> socket.socket | None:
        """Return a duplicate of the program's own socket, or None if that cannot be had or cannot reach loopback."""
        try:
            sock = socket.socket(facts.family, facts.type, 0, call.copy_socket())
        except OSError:
            return None
        if inode_of(sock) == facts.inode and _network_of(sock) == self._network and _open_to_loopback(sock):
            return sock
        sock.close()
        return None

    def _swap(self, call: TrappedCall, facts: SocketFacts) -> socket.socket:
        if os.readlink(f"/proc/{call.thread}/ns/net") != self._namespace:
            raise OSError(errno.ENETUNREACH, "it is in a network namespace of its own")
        numbers = _descriptor_table(call.thread)
        registrations = self.epolls.find(call.thread, numbers["anon_inode:[eventpoll]"], facts.inode)
        with contextlib.ExitStack() as undo:
            sock = undo.enter_context(new_socket(facts.family, facts.type))
            for option, value in self._options.get(facts.inode, {}).items():
                sock.setsockopt(socket.SOL_SOCKET, option, value)
            for number in numbers[f"socket:[{facts.inode}]"]:
                flags = call.descriptor_flags(number)
                os.set_blocking(sock.fileno(), not flags & os.O_NONBLOCK)
                call.replace_descriptor(number, sock.fileno(), flags & os.O_CLOEXEC)
            for epoll, entry in registrations:
                epolls.register(epoll, entry, sock.fileno())
            undo.pop_all()
        return sock


def new_socket(family: int, kind: int) -> socket.socket:
    """Return a socket to put in place of a program's."""
    sock = socket.socket(family, kind)
    _open_to_loopback(sock)
    if kind == socket.SOCK_STREAM:  # The program may have asked for this, and on loopback it costs nothing.
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    return sock


def _network_of(sock: socket.socket) -> bytes:
    """Return a value that identifies the socket's network namespace."""
    return sock.getsockopt(socket.SOL_SOCKET, _SO_NETNS_COOKIE, 8)


def _open_to_loopback(sock: socket.socket) -> bool:
    """Let a socket reach IPv4's loopback, which unlike `::1` every machine has. Return False if it is too late."""
    if sock.getsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, 16):
        return False
    if sock.family == socket.AF_INET:
        return True
    host, port = sock.getsockname()[:2]
    if not port:
        sock.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, False)
    is_dual_stack = not sock.getsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY)
    return is_dual_stack and (host == "::" or host.startswith("::ffff:"))


def _descriptor_table(thread: int) -> defaultdict[str, list[int]]:
    """Return the numbers of a thread's descriptors, by what they lead to."""
    table = defaultdict(list)
    folder = os.open(f"/proc/{thread}/fd", os.O_DIRECTORY)
    try:
        for name in os.listdir(folder):
            try:  # noqa: SIM105 (This runs for every descriptor, and `suppress` is slower.)
                table[os.readlink(name, dir_fd=folder)].append(int(name))
            except FileNotFoundError:
                pass  # Another thread has just closed it.
    finally:
        os.close(folder)
    return table
