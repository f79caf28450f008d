"""The handshake of a `-D` port, which serves SOCKS and HTTP alike. A client's first byte tells which it speaks."""

from tunnelkit.forward import socks
from tunnelkit.forward.handshake import ProxyRequest, Read, Write

_SOCKS_VERSIONS = (b"\x04", b"\x05")


async def read_request(read: Read, write: Write, password: str | None = None) -> ProxyRequest:
    """Read a client's request in either protocol. Raises BadRequest, also if it lacks the port's `password`."""
    unread = await read(1)

    async def read_from_start(size: int) -> bytes:
        nonlocal unread
        first = unread
        unread = b""
        return first + await read(size - len(first))

    if unread in _SOCKS_VERSIONS:
        return await socks.read_request(read_from_start, write, password)
    from tunnelkit.forward import http_proxy  # It loads h11, which would add 15 ms to the start of every tunnel.

    return await http_proxy.read_request(read_from_start, password)
