"""A listening port or socket. It belongs to the tunnel, and nothing but `close` ends it."""

import asyncio
import contextlib
import errno
import ipaddress
import logging
import os
import socket
import stat
import sys
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from tunnelkit.config.addresses import Endpoint
from tunnelkit.errors import ListenError
from tunnelkit.forward import sockets
from tunnelkit.forward.counters import Counters
from tunnelkit.forward.hub import Hub
from tunnelkit.ssh.carrier import look_up

log = logging.getLogger(__name__)

BACKLOG = 65535  # the kernel lowers it to its own limit
_BATCH = 64
_RETRY = 0.1
_NO_SUCH_FAMILY = (errno.EAFNOSUPPORT, errno.EADDRNOTAVAIL, errno.EPROTONOSUPPORT)
_EXHAUSTED = (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM)


class Listener:
    def __init__(self, hub: Hub, counters: Counters, on_client: Callable[[socket.socket], None]) -> None:
        self._hub, self._counters, self._on_client = hub, counters, on_client
        self._loop = asyncio.get_running_loop()
        self._sockets: list[socket.socket] = []
        self._file: tuple[str, int] | None = None
        self._timer: asyncio.TimerHandle | None = None
        allow = hub.settings.allow
        self._allowed = None if allow is None else [ipaddress.ip_network(network) for network in allow]

    async def bind(self, where: Endpoint, remembered: int = 0) -> Endpoint:
        """Listen, and return an address that can be dialled. A free port is `remembered` if that one is free."""
        if not where.path:
            where = replace(where, host=where.host or self._hub.settings.bind)
        try:
            if where.path:
                self._bind_path(where.path)
            else:
                hosts = await _addresses(where.host)
                if remembered and not where.port:
                    with contextlib.suppress(OSError):
                        self._bind_port(hosts, remembered)
                if not self._sockets:
                    self._bind_port(hosts, where.port)
        except OSError as error:
            self.close()
            raise ListenError(f"Cannot listen on {where}: {_why(error, where)}") from error
        for sock in self._sockets:
            sockets.keep_from_forks(sock)
        self._resume()
        if where.path:
            return where
        host, port = self._sockets[0].getsockname()[:2]
        if remembered and not where.port and port != remembered:
            log.warning(
                "Port %d, which %s had last time, is taken. It now has %d.", remembered, self._counters.name, port
            )
        if not all(ipaddress.ip_address(sock.getsockname()[0]).is_loopback for sock in self._sockets):
            allow = self._hub.settings.allow
            who = "anyone who can reach it (limit that with `allow`)" if allow is None else ", ".join(allow)
            log.warning(
                "%s listens beyond loopback, on %s, open to %s.", self._counters.name, Endpoint(host, port), who
            )
        return Endpoint(host, port).diallable

    def close(self, serve_waiting: bool = False) -> None:
        """Stop listening. A client in the backlog may have sent all it has and left; `serve_waiting` relays it."""
        for sock in self._sockets if serve_waiting else ():
            self._accept(sock, last_time=True)
        self._pause()
        self._hub.on_room.pop(self._resume, None)
        for sock in self._sockets:
            sock.close()
        self._sockets = []
        if self._file is not None:
            (path, inode), self._file = self._file, None
            with contextlib.suppress(OSError):
                if os.lstat(path).st_ino == inode:  # or someone has put their own there since
                    os.unlink(path)

    def _bind_port(self, hosts: list[str], port: int) -> None:
        """One port on every address. The free one that the first gets may be taken on the second: then try anew."""
        for tries_left in reversed(range(1 if port else 20)):
            try:
                chosen, missing = port, None
                for host in hosts:
                    try:
                        self._sockets.append(_tcp_socket(host, chosen))
                        chosen = self._sockets[0].getsockname()[1]
                    except OSError as error:
                        if error.errno not in _NO_SUCH_FAMILY:
                            raise
                        missing = error
                if missing and not self._sockets:
                    raise missing
                return
            except OSError as error:
                self.close()
                if not tries_left or error.errno != errno.EADDRINUSE:
                    raise

    def _bind_path(self, path: str) -> None:
        if not hasattr(socket, "AF_UNIX"):
            raise OSError(0, "this system has no unix sockets")
        with contextlib.suppress(FileNotFoundError):
            if not stat.S_ISSOCK(os.lstat(path).st_mode):
                raise OSError(errno.EEXIST, "a file that is not a socket is there")
            with socket.socket(socket.AF_UNIX) as probe:
                probe.setblocking(False)
                if probe.connect_ex(path) == errno.ECONNREFUSED:
                    os.unlink(path)
        sock = socket.socket(socket.AF_UNIX)
        self._sockets.append(sock)
        sock.setblocking(False)
        sock.bind(path)
        self._file = path, os.lstat(path).st_ino
        os.chmod(path, 0o600)  # before listen, so nobody can connect while it is wider
        sock.listen(BACKLOG)

    def _resume(self) -> None:
        self._pause()
        try:
            for sock in self._sockets:
                self._loop.add_reader(sock.fileno(), self._accept, sock)
        except NotImplementedError:  # Windows' default loop
            self._timer = self._loop.call_later(_RETRY / 5, self._resume)
            for sock in self._sockets:
                self._accept(sock)

    def _resume_with_link(self) -> None:
        # While the link is down, the descriptors that come free are needed to dial it.
        if self._hub.supervisor.state == "reconnecting":
            self._timer = self._loop.call_later(_RETRY, self._resume_with_link)
        else:
            self._resume()

    def _pause(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        for sock in self._sockets:
            with contextlib.suppress(NotImplementedError):
                self._loop.remove_reader(sock.fileno())

    def _accept(self, sock: socket.socket, last_time: bool = False) -> None:
        hub = self._hub
        for _ in range(BACKLOG if last_time else _BATCH):
            if len(hub.relays) >= hub.settings.max_connections and not last_time:
                self._pause()
                hub.on_room[self._resume] = None
                return
            try:
                client, peer = sock.accept()
            except OSError as error:
                if error.errno in _EXHAUSTED:
                    message = f"Cannot accept clients for now: {error.strerror}. They wait; raise `ulimit -n`."
                    hub.report(self._counters, "descriptors", message, None)
                    self._pause()
                    self._timer = self._loop.call_later(_RETRY, self._resume_with_link)
                return
            if self._lets_in(peer):
                client.setblocking(False)
                self._on_client(client)
            else:
                sockets.reset_on_close(client)
                client.close()
                message = f"A client from {peer[0]} was turned away from {self._counters.name}: it is not in `allow`."
                hub.report(self._counters, "not_allowed", message, "client_rejected")

    def _lets_in(self, peer: Any) -> bool:
        if self._allowed is None or not isinstance(peer, tuple):
            return True
        address = ipaddress.ip_address(peer[0])
        return any(address in network for network in self._allowed)


async def _addresses(host: str) -> list[str]:
    if host.lower() == "localhost":
        return ["127.0.0.1", "::1"]
    return list(dict.fromkeys(address[4][0] for address in await look_up(host, 0)))


def _tcp_socket(host: str, port: int) -> socket.socket:
    sock = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    try:
        if sys.platform != "win32":  # there it would let two programs share the port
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
    except OSError:
        sock.close()
        raise
    return sock


def _why(error: OSError, where: Endpoint) -> str:
    if error.errno == errno.EADDRINUSE and where.path:
        return "the socket is in use by a running program. Stop that, or choose another path."
    if error.errno == errno.EADDRINUSE:
        return "the port is already in use. Stop what holds it, or choose another port (0 takes a free one)."
    if error.errno == errno.EACCES and not where.path:
        return "permission denied. Ports below 1024 take root; choose a higher one."
    if error.errno == errno.EADDRNOTAVAIL:
        return "this machine has no such address. Use 127.0.0.1, or one of its own."
    return f"{error.strerror or error}. Choose another {'path' if where.path else 'address'}."
