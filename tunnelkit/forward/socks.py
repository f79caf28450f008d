"""The server's side of a SOCKS5 CONNECT (RFC 1928), without authentication. It reads at most 519 bytes."""

import ipaddress

from tunnelkit.errors import TargetError, TunnelError
from tunnelkit.forward.handshake import BadRequest, ProxyRequest, Read, Write
from tunnelkit.model.addresses import Endpoint, is_host

_CONNECT = 1
_NO_AUTHENTICATION = 0
_IPV4 = 1
_NAME = 3
_IPV6 = 4

_SUCCESS = 0
_FAILURE = 1
_NETWORK_UNREACHABLE = 3
_HOST_UNREACHABLE = 4
_BAD_COMMAND = 7
_BAD_ADDRESS_TYPE = 8
_TARGET_FAILURES = {"prohibited": 2, "unreachable": _HOST_UNREACHABLE, "refused": 5, "timeout": 6}


async def read_request(read: Read, write: Write) -> ProxyRequest:
    """A Handshake."""
    version, count = await read(2)
    if version != 5:
        refusal = bytes([0, 91, 0, 0, 0, 0, 0, 0]) if version == 4 else b""
        raise BadRequest("it does not speak SOCKS5 (use a socks5h:// URL)", refusal)
    if _NO_AUTHENTICATION not in await read(count):
        raise BadRequest("it insists on authentication, and there is none", b"\x05\xff")
    await write(bytes([5, _NO_AUTHENTICATION]))
    version, command, _, kind = await read(4)
    if version != 5 or kind not in (_IPV4, _NAME, _IPV6):
        raise BadRequest("its request is malformed", _reply(_BAD_ADDRESS_TYPE if version == 5 else _FAILURE))
    if kind == _NAME:
        (length,) = await read(1)
        host = (await read(length)).decode("latin-1")
    else:
        host = str(ipaddress.ip_address(await read(4 if kind == _IPV4 else 16)))
    port = int.from_bytes(await read(2))
    if command != _CONNECT:
        raise BadRequest("only CONNECT is supported", _reply(_BAD_COMMAND))
    if not port or not is_host(host):
        raise BadRequest("it asked for an invalid name or port", _reply(_HOST_UNREACHABLE))
    return ProxyRequest(Endpoint(host, port), _reply(_SUCCESS), _refusal)


def _refusal(error: TunnelError) -> bytes:
    return _reply(_TARGET_FAILURES[error.reason] if isinstance(error, TargetError) else _NETWORK_UNREACHABLE)


def _reply(code: int) -> bytes:
    return bytes([5, code, 0, _IPV4, 0, 0, 0, 0, 0, 0])
