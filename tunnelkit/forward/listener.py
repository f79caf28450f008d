"""A listening port or socket on this machine. It belongs to the tunnel, and only `close` ends it."""

import asyncio
import contextlib
import errno
import ipaddress
import logging
import os
import socket
from collections.abc import Callable, Sequence
from dataclasses import replace

from tunnelkit.forward import binding
from tunnelkit.forward.admission import Admission, Shortage
from tunnelkit.model.addresses import EVERY_ADDRESS, Endpoint
from tunnelkit.relay.counters import Counters
from tunnelkit.runtime import sockets
from tunnelkit.runtime.files import OUT_OF_DESCRIPTORS
from tunnelkit.runtime.own_file import OwnFile

log = logging.getLogger(__name__)

_BATCH = 64
"""How many clients are accepted in one turn of the loop, so that a flood does not starve the relays."""
_RETRY = 0.1
"""The seconds between looks for a free descriptor. Nothing tells us when the program itself frees one."""
_WINDOWS_POLL = 0.02
_EXHAUSTED = (*OUT_OF_DESCRIPTORS, errno.ENOBUFS, errno.ENOMEM)


class Listener:
    """Owns the listening sockets. A client for whom `admission` has no room waits in the kernel's backlog.

    `on_client` gets each client that `allow` lets in, and must take a slot for it.
    """

    def __init__(
        self,
        admission: Admission,
        allow: Sequence[str] | None,
        counters: Counters,
        on_client: Callable[[socket.socket], None],
    ) -> None:
        self._admission = admission
        self._allowed = None if allow is None else [ipaddress.ip_network(network) for network in allow]
        self._counters = counters
        self._on_client = on_client
        self._loop = asyncio.get_running_loop()
        self._sockets: list[socket.socket] = []
        self._file: OwnFile | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._is_short = False

    async def bind(self, where: Endpoint, remembered: int = 0, rules: binding.SocketRules | None = None) -> Endpoint:
        """Listen, and return the address that was bound. Raises ListenError."""
        if where.path:
            sock, self._file = binding.bind_path(where.path, rules)
            self._sockets = [sock]
            self._resume()
            return where
        self._sockets = await binding.bind_port(where, remembered)
        self._resume()
        bound = Endpoint(*self._sockets[0].getsockname()[:2])
        name = self._counters.name
        if remembered and not where.port and bound.port != remembered:
            log.warning("Port %d, which %s had last time, is taken. It now has %d.", remembered, name, bound.port)
        if not all(ipaddress.ip_address(sock.getsockname()[0]).is_loopback for sock in self._sockets):
            anyone = "anyone who can reach it (limit that with `allow`)"
            who = anyone if self._allowed is None else ", ".join(map(str, self._allowed))
            log.warning("%s listens beyond loopback, on %s, open to %s.", name, bound, who)
        return replace(bound, host=EVERY_ADDRESS) if where.host == EVERY_ADDRESS else bound

    def close(self, serve_waiting: bool = False) -> None:
        """Stop listening. A client in the backlog may have sent all it has and left; `serve_waiting` relays it."""
        for sock in self._sockets if serve_waiting else ():
            for _ in range(binding.BACKLOG):
                if not self._accept_one(sock):
                    break
        self._pause()
        if self._file is not None:
            self._file.remove()
            self._file = None
        for sock in self._sockets:
            sock.close()
        self._sockets = []

    def _resume(self) -> None:
        self._pause()
        try:
            for sock in self._sockets:
                self._loop.add_reader(sock.fileno(), self._accept, sock)
        except NotImplementedError:  # Windows' default loop cannot watch a socket.
            self._timer = self._loop.call_later(_WINDOWS_POLL, self._resume)
            for sock in self._sockets:
                self._accept(sock)

    def _pause(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        for sock in self._sockets:
            with contextlib.suppress(NotImplementedError):
                self._loop.remove_reader(sock.fileno())

    def _accept(self, sock: socket.socket) -> None:
        for accepted in range(_BATCH):
            shortage = self._admission.shortage()
            if shortage is None:
                if not self._accept_one(sock):
                    return
            elif accepted:  # Nobody else may be waiting. If somebody is, the loop calls us again.
                return
            elif shortage is Shortage.DESCRIPTORS:
                return self._wait_for_descriptors(errno.EMFILE)
            else:
                self._pause()
                return self._admission.when_released(self._resume)

    def _accept_one(self, sock: socket.socket) -> bool:
        """Accept a client. Returns False if none is waiting, or none can be taken."""
        try:
            client, peer = sock.accept()
        except OSError as error:
            if error.errno in _EXHAUSTED:
                self._wait_for_descriptors(error.errno)
            return False
        self._is_short = False
        if self._lets_in(peer):
            client.setblocking(False)
            self._on_client(client)
        else:
            sockets.reset_on_close(client)
            client.close()
            message = f"A client from {peer[0]} was turned away from {self._counters.name}: it is not in `allow`."
            self._counters.failed("not_allowed", message)
        return True

    def _wait_for_descriptors(self, number: int) -> None:
        if not self._is_short:
            self._is_short = True
            message = f"Cannot accept clients for now: {os.strerror(number)}. They wait; raise `ulimit -n`."
            self._counters.failed("descriptors", message)
        self._pause()
        self._timer = self._loop.call_later(_RETRY, self._resume)
        self._admission.when_released(self._resume)

    def _lets_in(self, peer: object) -> bool:
        if self._allowed is None or not isinstance(peer, tuple):
            return True
        address = ipaddress.ip_address(peer[0])
        return any(address in network for network in self._allowed)
