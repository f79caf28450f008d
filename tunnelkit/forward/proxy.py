"""The handshake of a `-D` port. A client's first byte tells whether it speaks SOCKS or HTTP."""

from tunnelkit.forward import socks
from tunnelkit.forward.handshake import ProxyRequest, Read, Write

_SOCKS_VERSIONS = (b"\x04", b"\x05")


async def read_request(read: Read, write: Write) -> ProxyRequest:
    """A Handshake."""
    unread = await read(1)

    async def read_from_start(size: int) -> bytes:
        nonlocal unread
        first = unread
        unread = b""
        return first + await read(size - len(first))

    if unread in _SOCKS_VERSIONS:
        return await socks.read_request(read_from_start, write)
    from tunnelkit.forward import http_proxy  # Few tunnels need h11.

    return await http_proxy.read_request(read_from_start)
