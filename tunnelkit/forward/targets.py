"""Where a local forward's clients are led: to one target, or to whichever each names in a proxy handshake."""

import asyncio
import contextlib
import socket
from functools import partial
from typing import Protocol

import anyio

from tunnelkit.config.settings import TunnelSettings
from tunnelkit.errors import TunnelError
from tunnelkit.forward import proxy
from tunnelkit.forward.direct import Bypass
from tunnelkit.forward.handshake import BadRequest, read_in_time
from tunnelkit.model.addresses import Endpoint, ForwardSpec
from tunnelkit.relay.counters import Counters
from tunnelkit.relay.opener import Opener
from tunnelkit.relay.upstream import Upstream
from tunnelkit.runtime import sockets
from tunnelkit.ssh.link import Link

_UNREAD = 65536
_LINGER = 2.0
"""How long a client that was refused may go on sending before it is cut off."""


class TargetSource(Protocol):
    """Chooses the target for each client of a forward."""

    async def open_for(self, client: socket.socket) -> Upstream:
        """Raises TunnelError or OSError, having counted any failure that is not the client's own doing."""

    async def check(self, link: Link) -> None:
        """See that the target answers on this link. Raises TargetError or LinkDied."""


class FixedTarget:
    """Leads every client to the same target."""

    def __init__(self, target: Endpoint, opener: Opener, counters: Counters) -> None:
        self._target = target
        self._opener = opener
        self._counters = counters

    async def open_for(self, client: socket.socket) -> Upstream:
        return await self._opener.open(self._target, self._counters, partial(sockets.was_reset, client), eager=True)

    async def check(self, link: Link) -> None:
        channel = await self._opener.open_on(link, self._target, Counters())
        channel.discard()


class ProxyTargets:
    """Leads each client to the target that it asks for. It is told of success only once the upstream is open."""

    def __init__(self, spec: ForwardSpec, settings: TunnelSettings, opener: Opener, counters: Counters) -> None:
        password = settings.proxy_password.get_secret_value() if settings.proxy_password else None
        self._handshake = partial(proxy.read_request, password=spec.private.password if spec.private else password)
        self._bypass = Bypass(settings.target_timeout) if spec.private else None
        self._opener = opener
        self._counters = counters

    async def open_for(self, client: socket.socket) -> Upstream:
        send = partial(asyncio.get_running_loop().sock_sendall, client)
        try:
            request = await read_in_time(self._handshake, partial(_read_exactly, client), send, self._counters)
        except BadRequest as problem:
            await _refuse(client, problem.reply)
            raise ConnectionAbortedError from None
        try:
            upstream = await self._open(request.target, client)
        except TunnelError as error:
            await _refuse(client, request.refusal(error))
            raise
        try:
            await send(request.success)
            return request.adapt(upstream)
        except BaseException:
            upstream.discard()
            raise

    async def check(self, link: Link) -> None:
        """There is no target until a client names one."""

    async def _open(self, target: Endpoint, client: socket.socket) -> Upstream:
        if self._bypass is not None and self._bypass.covers(target.host):
            return await self._bypass.open(target)
        return await self._opener.open(target, self._counters, partial(sockets.was_reset, client))


async def _read_exactly(client: socket.socket, size: int) -> bytes:
    data = b""
    while len(data) < size:
        try:
            chunk = client.recv(size - len(data))  # An HTTP head is read byte by byte, too often to ask the loop.
        except BlockingIOError:
            chunk = await asyncio.get_running_loop().sock_recv(client, size - len(data))
        if not chunk:
            raise ConnectionResetError
        data += chunk
    return data


async def _refuse(client: socket.socket, reply: bytes) -> None:
    """The reply says it all, and a reset could overtake it. Closing with something unread would be a reset too."""
    sockets.reset_on_close(client, False)
    with contextlib.suppress(OSError), anyio.move_on_after(_LINGER):
        client.send(reply)
        client.shutdown(socket.SHUT_WR)
        while await asyncio.get_running_loop().sock_recv(client, _UNREAD):
            await anyio.sleep(0)
