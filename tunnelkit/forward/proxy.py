"""A proxy port on this machine: a `-D` port, or the one that `run --proxy` adds for its command.

It serves SOCKS (socks.py) and HTTP (http_proxy.py) alike, and a client's first byte tells which it speaks. A `-D` port
sends every client through the gateway. A command's port keeps loopback on this machine and, if the command has routes,
also whatever those do not cover (direct.py).
"""

import asyncio
import contextlib
import logging
import socket
from functools import partial

import anyio

from tunnelkit.errors import TunnelError
from tunnelkit.forward import direct, socks
from tunnelkit.forward.base import Resources
from tunnelkit.forward.handshake import BadRequest, ProxyRequest, Read, Write, read_in_time
from tunnelkit.forward.lookup import locate
from tunnelkit.forward.pac import pac_script
from tunnelkit.model.addresses import Endpoint, PrivateProxy
from tunnelkit.model.routes import Routes, describe_way, routes_of
from tunnelkit.relay.counters import Counters
from tunnelkit.relay.opener import count_failure
from tunnelkit.relay.stream import Stream, StreamSet
from tunnelkit.relay.upstream import Upstream
from tunnelkit.runtime import sockets
from tunnelkit.ssh.link import Link

log = logging.getLogger(__name__)

_SOCKS_VERSIONS = (b"\x04", b"\x05")
_UNREAD = 65536
_LINGER = 2.0
"""How long a client that was refused may go on sending before it is cut off."""


class ProxyTargets:
    """A target source that asks each client where it wants to go, and reports success once that target has answered."""

    def __init__(self, private: PrivateProxy | None, resources: Resources, counters: Counters) -> None:
        secret = resources.settings.proxy_password
        self._password = private.password if private else secret.get_secret_value() if secret else None
        self._private = private
        self._this_machine = direct.ThisMachine(routes_of(private.route)) if private else None
        self._resources = resources
        self._counters = counters

    async def open_for(self, client: socket.socket) -> Upstream:
        send = partial(asyncio.get_running_loop().sock_sendall, client)
        try:
            request = await read_in_time(self._read_request, partial(_read_exactly, client), send, self._counters)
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
        """Do nothing, as there is no target until a client names one."""

    async def _read_request(self, read: Read, write: Write) -> ProxyRequest:
        unread = await read(1)

        async def read_from_start(size: int) -> bytes:
            nonlocal unread
            first = unread
            unread = b""
            return first + await read(size - len(first))

        if unread in _SOCKS_VERSIONS:
            return await socks.read_request(read_from_start, write, self._password)
        from tunnelkit.forward import http_proxy  # It loads h11, which would add 15 ms to the start of every tunnel.

        routes = self._routing()[0]
        script = partial(pac_script, routes) if routes and not self._private else None
        return await http_proxy.read_request(read_from_start, self._password, script)

    async def _open(self, target: Endpoint, client: socket.socket) -> Upstream:
        routes, dns = self._routing()
        timeout = self._resources.settings.target_timeout
        if self._this_machine and (loopback := self._this_machine.loopback_for(target.host)):
            return await direct.connect(target, [loopback], timeout)
        if routes and (self._private or routes.covers(target.host)):
            try:
                place = await locate(target.host, routes, dns, self._connect_uncounted, timeout)
            except TunnelError as error:
                if routes.covers(target.host):  # The tunnel has no part in a lookup on this machine.
                    count_failure(self._counters, target, error)
                raise
            if self._private:
                log.info("%s", describe_way(target, place.is_routed))
            if not place.is_routed:
                return await direct.connect(target, place.hosts, timeout)
            target = Endpoint(place.hosts[0], target.port)
        return await self._resources.opener.open(target, self._counters, partial(sockets.was_reset, client))

    def _routing(self) -> tuple[Routes, str | None]:
        """Return the routes and the DNS server. Those of a `-D` port are the tunnel's, which a reload can change."""
        source = self._private or self._resources.current_settings()
        return routes_of(source.route), source.dns

    async def _connect_uncounted(self, target: Endpoint) -> Stream:
        return Stream(await self._resources.opener.reach(target, Counters(), None), StreamSet(Counters()))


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
    """Send a last reply, and read until the client closes: a close with unread data is a reset, which could lose it."""
    sockets.reset_on_close(client, False)
    with contextlib.suppress(OSError), anyio.move_on_after(_LINGER):
        client.send(reply)
        client.shutdown(socket.SHUT_WR)
        while await asyncio.get_running_loop().sock_recv(client, _UNREAD):
            await anyio.sleep(0)
