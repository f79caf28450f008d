"""Connecting to a target from the gateway, so that one slow name or address holds up no other."""

import asyncio
import contextlib
import errno
import socket
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from tunnelkit.runtime import sockets

MAX_LOOKUPS = 256
"""How many names may be looked up at once. Each look-up takes a thread."""


class Connector:
    """Makes connections to targets. Callers that want the same name at the same time share one look-up."""

    def __init__(self) -> None:
        self._lookups: dict[tuple[str, int], asyncio.Future[Any]] = {}

    async def connect(self, host: str, port: int, path: str) -> socket.socket:
        """Return a socket that resets when it is closed. Addresses are tried in turn, as by sshd. Raises OSError."""
        places = [(socket.AF_UNIX, path)] if path else [(each[0], each[4]) for each in await self._look_up(host, port)]
        for family, place in places[:-1]:
            with contextlib.suppress(OSError):
                return await _connect(family, place)
        return await _connect(*places[-1])

    async def _look_up(self, host: str, port: int) -> Any:
        with contextlib.suppress(socket.gaierror):
            return socket.getaddrinfo(host, port, type=socket.SOCK_STREAM, flags=socket.AI_NUMERICHOST)
        key = (host, port)
        if key not in self._lookups:
            if len(self._lookups) >= MAX_LOOKUPS:
                raise OSError(errno.EAGAIN, "too many names are being looked up")
            # The look-up gets a thread of its own, because in the loop's pool a few slow ones would delay all others.
            look_up = partial(socket.getaddrinfo, host, port, type=socket.SOCK_STREAM)
            self._lookups[key] = asyncio.get_running_loop().run_in_executor(ThreadPoolExecutor(1), look_up)
            self._lookups[key].add_done_callback(lambda _: self._lookups.pop(key))
        return await asyncio.shield(self._lookups[key])


async def _connect(family: int, place: Any) -> socket.socket:
    with contextlib.ExitStack() as undo:
        sock = undo.enter_context(socket.socket(family))
        sock.setblocking(False)
        sockets.reset_on_close(sock)
        if family != socket.AF_UNIX:
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            sockets.limit_unsent(sock)
        await asyncio.get_running_loop().sock_connect(sock, place)
        undo.pop_all()
    return sock
