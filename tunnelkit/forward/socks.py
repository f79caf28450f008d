"""The server's side of a CONNECT in SOCKS5 (RFC 1928), 4 and 4a. This module does no I/O of its own.

A request is at most 520 bytes, and a SOCKS5 login (RFC 1929) at most 513 more.
"""

import ipaddress

from tunnelkit.errors import TargetError, TunnelError
from tunnelkit.forward.handshake import BadRequest, ProxyRequest, Read, Write, is_password
from tunnelkit.model.addresses import Endpoint, is_host

_CONNECT = 1
_NO_AUTHENTICATION = 0
_PASSWORD = 2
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

_GRANTED_4 = bytes([0, 90, 0, 0, 0, 0, 0, 0])
_REJECTED_4 = bytes([0, 91, 0, 0, 0, 0, 0, 0])
_MAX_TEXT_4 = 255


async def read_request(read: Read, write: Write, password: str | None = None) -> ProxyRequest:
    """Read a client's request. Raises BadRequest, also if the client does not give the port's `password`."""
    version, second = await read(2)
    if version == 5:
        await _log_in(read, write, await read(second), password)
        return await _read_version_5(read)
    if version == 4:
        if password is not None:
            raise BadRequest("this port has a password, which SOCKS4 cannot give (use a socks5h:// URL)", _REJECTED_4)
        return await _read_version_4(read, command=second)
    raise BadRequest("it does not speak SOCKS (use a socks5h:// URL)")


async def _log_in(read: Read, write: Write, offered: bytes, password: str | None) -> None:
    """Choose among the methods that a SOCKS5 client has offered, and check its password. Any user name will do."""
    method = _NO_AUTHENTICATION if password is None else _PASSWORD
    if method not in offered:
        why = "it gave no password" if password else "it insists on authentication, and there is none"
        raise BadRequest(why, b"\x05\xff")
    await write(bytes([5, method]))
    if password is not None:
        _, user_length = await read(2)
        *_, password_length = await read(user_length + 1)
        if not is_password(await read(password_length), password):
            raise BadRequest("its password is wrong", b"\x01\x01")
        await write(b"\x01\x00")


async def _read_version_5(read: Read) -> ProxyRequest:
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


async def _read_version_4(read: Read, command: int) -> ProxyRequest:
    port = int.from_bytes(await read(2))
    address = await read(4)
    await _read_text(read)  # This is the user's name, which proves nothing and is ignored.
    has_name = address[:3] == bytes(3) and address[3] != 0  # In SOCKS4a, the address 0.0.0.x says that a name follows.
    host = await _read_text(read) if has_name else str(ipaddress.ip_address(address))
    if command != _CONNECT:
        raise BadRequest("only CONNECT is supported", _REJECTED_4)
    if not port or not is_host(host):
        raise BadRequest("it asked for an invalid name or port", _REJECTED_4)
    return ProxyRequest(Endpoint(host, port), _GRANTED_4, lambda error: _REJECTED_4)


async def _read_text(read: Read) -> str:
    text = b""
    while (byte := await read(1)) != b"\0":
        text += byte
        if len(text) > _MAX_TEXT_4:
            raise BadRequest(f"a name in its request is longer than {_MAX_TEXT_4} bytes", _REJECTED_4)
    return text.decode("latin-1")


def _refusal(error: TunnelError) -> bytes:
    return _reply(_TARGET_FAILURES[error.reason] if isinstance(error, TargetError) else _NETWORK_UNREACHABLE)


def _reply(code: int) -> bytes:
    return bytes([5, code, 0, _IPV4, 0, 0, 0, 0, 0, 0])
