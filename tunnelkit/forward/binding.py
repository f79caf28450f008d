"""Binding the sockets of a listener."""

import contextlib
import errno
import os
import socket
import stat
import sys
from collections.abc import Sequence
from typing import NamedTuple

from tunnelkit.config.state_folder import remembered_ports
from tunnelkit.errors import AddressInUse, ListenError
from tunnelkit.model.addresses import EVERY_ADDRESS, Endpoint
from tunnelkit.runtime import network, sockets
from tunnelkit.runtime.fork import keep_from_forks
from tunnelkit.runtime.own_file import OwnFile

BACKLOG = 65535
"""How many clients may wait to be accepted. The kernel lowers this to its own limit."""

_NO_SUCH_FAMILY = (errno.EAFNOSUPPORT, errno.EADDRNOTAVAIL, errno.EPROTONOSUPPORT)
_FREE_PORT_TRIES = 20


class SocketRules(NamedTuple):
    """How the file of a unix socket is made. ssh_config's StreamLocalBind keywords can change this."""

    mode: int = 0o600
    replaces_live: bool = False
    """Whether the path is taken even from a socket that another program listens on."""


async def bind_port(where: Endpoint, remembered: int = 0) -> list[socket.socket]:
    """Listen on one port of every address of `where`.

    Port 0 stands for the `remembered` one if that is free, and otherwise for a free port that no record has.
    """
    try:
        if where.host.lower() == "localhost":
            hosts = ["127.0.0.1", "::1"]
        elif where.host == EVERY_ADDRESS:
            hosts = ["0.0.0.0", "::"]
        else:
            hosts = [address.host for address in await network.look_up(where.host, 0)]
        if remembered and not where.port:
            with contextlib.suppress(OSError):
                return _bind_all(hosts, remembered)
        # The free port that the first address gets may be taken on the second.
        for _ in range(0 if where.port else _FREE_PORT_TRIES):
            with contextlib.suppress(OSError):
                return _bind_free(hosts)
        return _bind_all(hosts, where.port) if where.port else _bind_free(hosts)
    except OSError as error:
        raise _cannot_listen(where, error) from error


def bind_path(path: str, rules: SocketRules | None = None) -> tuple[socket.socket, OwnFile]:
    """Listen on a unix socket, which by default only this user can reach. One that nobody listens on is replaced."""
    if sys.platform == "win32":
        raise ListenError(f"Cannot listen on {path}: a socket on this machine needs a Unix system. Use a port.")
    mode, replaces_live = rules or SocketRules()
    try:
        _make_way(path, replaces_live)
        with contextlib.ExitStack() as undo:
            sock = undo.enter_context(socket.socket(socket.AF_UNIX))
            keep_from_forks(sock)
            sock.setblocking(False)
            sock.bind(path)
            file = OwnFile(path)
            undo.callback(file.remove)
            os.chmod(path, mode)  # This comes before `listen`, so nobody can connect while the mode is wider.
            sock.listen(BACKLOG)
            undo.pop_all()
    except OSError as error:
        raise _cannot_listen(Endpoint(path=path), error) from error
    return sock, file


def tcp_socket(host: str, port: int) -> socket.socket:
    """Return a non-blocking socket that listens on one address. Raises OSError."""
    with contextlib.ExitStack() as undo:
        sock = undo.enter_context(socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET))
        keep_from_forks(sock)
        if sys.platform != "win32":  # There it would let two programs share the port.
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        if ":" in host:
            sock.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 1)
        # Clients inherit these. Their machine may vanish, and asyncio turns off Nagle only for sockets that it made.
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        sockets.limit_unsent(sock)
        sock.setblocking(False)
        sock.bind((host, port))
        sock.listen(BACKLOG)
        undo.pop_all()
    return sock


def _bind_all(hosts: Sequence[str], port: int) -> list[socket.socket]:
    """Listen on one port of all the hosts or of none, leaving out an address family that this machine lacks."""
    bound: list[socket.socket] = []
    with contextlib.ExitStack() as undo:
        for host in hosts:
            try:
                bound.append(undo.enter_context(tcp_socket(host, port)))
                port = bound[0].getsockname()[1]
            except OSError as error:
                if error.errno not in _NO_SUCH_FAMILY or (host == hosts[-1] and not bound):
                    raise
        undo.pop_all()
    return bound


def _bind_free(hosts: Sequence[str]) -> list[socket.socket]:
    reserved = remembered_ports()
    with contextlib.ExitStack() as passed_over:  # These stay bound meanwhile, so the kernel cannot offer one twice.
        while (bound := _bind_all(hosts, 0))[0].getsockname()[1] in reserved:
            for sock in bound:
                passed_over.enter_context(sock)
        return bound


def _make_way(path: str, replaces_live: bool) -> None:
    if sys.platform == "win32":
        return
    with contextlib.suppress(FileNotFoundError):
        if not stat.S_ISSOCK(os.lstat(path).st_mode):
            raise OSError(errno.EEXIST, "a file that is not a socket is there")
        with socket.socket(socket.AF_UNIX) as probe:
            probe.setblocking(False)
            if replaces_live or probe.connect_ex(path) == errno.ECONNREFUSED:
                os.unlink(path)


def _cannot_listen(where: Endpoint, error: OSError) -> ListenError:
    if error.errno == errno.EADDRINUSE and where.path:
        why = "the socket is in use by a running program. Stop that, or choose another path."
    elif error.errno == errno.EADDRINUSE:
        why = "the port is already in use. Stop what holds it, or choose another port (0 takes a free one)."
    elif error.errno == errno.EACCES and not where.path:
        why = "permission denied. Ports below 1024 take root; choose a higher one."
    elif error.errno == errno.EADDRNOTAVAIL:
        why = "this machine has no such address. Use 127.0.0.1, or one of its own."
    else:
        why = f"{error.strerror or error}. Choose another {'path' if where.path else 'address'}."
    message = f"Cannot listen on {where}: {why}"
    return AddressInUse(message, where.path or where.port) if error.errno == errno.EADDRINUSE else ListenError(message)
