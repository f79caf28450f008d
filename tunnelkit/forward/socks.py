"""The server's side of a SOCKS5 CONNECT (RFC 1928), without authentication.

Exactly the handshake is read, at most 519 bytes, so what a client sends early stays in the kernel. Success is
reported only once the channel is open.
"""

import asyncio
import ipaddress
import socket
from collections.abc import Awaitable, Callable

from tunnelkit.config.addresses import Endpoint, is_host
from tunnelkit.errors import TargetError, TunnelError
from tunnelkit.forward import sockets
from tunnelkit.forward.channel import Channel
from tunnelkit.forward.hub import Hub
from tunnelkit.forward.relay import Relay

HANDSHAKE_TIMEOUT = 10.0

_NETWORK_UNREACHABLE, _HOST_UNREACHABLE, _BAD_COMMAND, _BAD_ADDRESS_TYPE = 3, 4, 7, 8
_FAILURES = {"prohibited": 2, "unreachable": _HOST_UNREACHABLE, "refused": 5, "timeout": 6}


class BadRequest(Exception):
    def __init__(self, why: str, reply: bytes = b"") -> None:
        super().__init__(why)
        self.reply = reply


def _reply(code: int) -> bytes:
    return bytes([5, code, 0, 1, 0, 0, 0, 0, 0, 0])


async def read_request(read: Callable[[int], Awaitable[bytes]], write: Callable[[bytes], Awaitable[None]]) -> Endpoint:
    """The target that a client asks for. `read` gives exactly so many bytes. Raises BadRequest."""
    version, count = await read(2)
    if version != 5:
        refusal = bytes([0, 91, 0, 0, 0, 0, 0, 0]) if version == 4 else b""
        raise BadRequest("it does not speak SOCKS5 (use a socks5h:// URL)", refusal)
    if 0 not in await read(count):
        raise BadRequest("it insists on authentication, and there is none", b"\x05\xff")
    await write(b"\x05\x00")
    version, command, _, kind = await read(4)
    if version != 5 or kind not in (1, 3, 4):
        raise BadRequest("its request is malformed", _reply(_BAD_ADDRESS_TYPE if version == 5 else 1))
    if kind == 3:
        host = (await read((await read(1))[0])).decode("latin-1")
    else:
        host = str(ipaddress.ip_address(await read(4 if kind == 1 else 16)))
    port = int.from_bytes(await read(2))
    if command != 1:
        raise BadRequest("only CONNECT is supported", _reply(_BAD_COMMAND))
    if not port or not is_host(host):
        raise BadRequest("it asked for an invalid name or port", _reply(_HOST_UNREACHABLE))
    return Endpoint(host, port)


async def open_for(hub: Hub, relay: Relay) -> Channel:
    """Shake hands with a client, and open the channel that it asks for."""
    loop, sock = asyncio.get_running_loop(), relay.sock

    async def read(size: int) -> bytes:
        data = b""
        while len(data) < size:
            chunk = await loop.sock_recv(sock, size - len(data))
            if not chunk:
                raise ConnectionResetError
            data += chunk
        return data

    async def write(data: bytes) -> None:
        await loop.sock_sendall(sock, data)

    try:
        async with asyncio.timeout(HANDSHAKE_TIMEOUT):
            target = await read_request(read, write)
        channel = await hub.connect(target, relay.counters, sock)
    except BadRequest as problem:
        hub.report(relay.counters, "bad_request", f"A SOCKS client was turned away: {problem}.", "client_rejected")
        _refuse(sock, problem.reply)
        raise ConnectionAbortedError from None
    except TunnelError as error:
        _refuse(sock, _reply(_FAILURES[error.reason] if isinstance(error, TargetError) else _NETWORK_UNREACHABLE))
        raise
    try:
        await write(_reply(0))
    except BaseException:
        channel.discard()
        raise
    return channel


def _refuse(sock: socket.socket, reply: bytes) -> None:
    sockets.reset_on_close(sock, False)  # the reply says it all, and a reset could overtake it
    sock.send(reply)
    sock.recv(65536)  # as would closing with something unread
