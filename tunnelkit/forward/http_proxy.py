"""The handshake of an HTTP proxy, which is the head of a client's request. This module does no I/O of its own.

A request is a CONNECT, a plain request for an http:// URL (which http_exchange.py then carries out), or a request for
the proxy's own /proxy.pac. At most MAX_HEAD bytes are read, and nothing beyond the head.
"""

import base64
import contextlib
import re
from collections.abc import Callable
from functools import partial

import h11

from tunnelkit.errors import TargetError, TunnelError
from tunnelkit.forward.handshake import Answered, BadRequest, ProxyRequest, Read, is_password
from tunnelkit.forward.http_exchange import MAX_HEAD, Exchange, error_response, onward_headers
from tunnelkit.model.addresses import Endpoint, host_and_port, is_ip_address
from tunnelkit.model.routes import is_loopback

_ESTABLISHED = b"HTTP/1.1 200 Connection established\r\n\r\n"
_CHALLENGE = error_response(407, "This proxy needs its password.", 'Proxy-Authenticate: Basic realm="tunnelkit"\r\n')
_HTTP_PORT = 80
_URL = re.compile(rb"http://(?:[^/?#]*@)?([^/?#]*)([^#]*).*", re.IGNORECASE)
_PAC_HEAD = (
    b"HTTP/1.1 200 OK\r\nContent-Type: application/x-ns-proxy-autoconfig\r\nCache-Control: no-cache\r\n"
    b"Content-Length: %d\r\nConnection: close\r\n\r\n"
)

PacScript = Callable[[Endpoint], str]
"""Returns the script for a browser that reaches the proxy at this address."""


async def read_request(read: Read, password: str | None = None, script: PacScript | None = None) -> ProxyRequest:
    """Read the head of a client's request. Raises BadRequest, also if it lacks the port's `password`.

    The `script` is served without the password, because a browser cannot give one when it fetches that.
    """
    client = h11.Connection(h11.SERVER, max_incomplete_event_size=MAX_HEAD)
    client.receive_data(await _read_head(read))
    try:
        request = client.next_event()
    except h11.RemoteProtocolError as error:  # The error's text quotes the request, which may hold a secret.
        raise _bad("its HTTP request is malformed", error.error_status_hint) from None
    assert isinstance(request, h11.Request)
    if request.method == b"GET" and request.target.partition(b"?")[0] == b"/proxy.pac":
        raise Answered("it asked for /proxy.pac", _pac_response(request, script))
    if password is not None:
        _check_password(request, password)
    if request.method == b"CONNECT":
        return ProxyRequest(_target(request.target), _ESTABLISHED, _refusal)

    url = _URL.fullmatch(request.target)
    if url is None:
        raise _bad("this is a proxy, which takes CONNECT or a whole http:// URL")
    authority, path = url.groups()
    target = _target(authority, _HTTP_PORT)
    headers = [(b"Host", authority), *(line for line in onward_headers(request) if line[0].lower() != b"host")]
    onward = h11.Request(method=request.method, target=path if path.startswith(b"/") else b"/" + path, headers=headers)
    return ProxyRequest(target, b"", _refusal, partial(Exchange, client, onward, target))


async def _read_head(read: Read) -> bytes:
    head = bytearray(await read(1))
    if not head.isalpha():
        raise _bad("it speaks neither SOCKS nor HTTP (the proxy's own URL starts with http:// or socks5h://)")
    while not head.endswith((b"\n\r\n", b"\n\n")):
        if len(head) == MAX_HEAD:
            raise _bad(f"the head of its request is longer than {MAX_HEAD} bytes", 431)
        head += await read(1)
    if b"\nhost:" in head.lower():
        return bytes(head)
    return bytes(head).replace(b"\n", b"\nHost: none\r\n", 1)  # h11 insists on a Host, which is not used.


def _pac_response(request: h11.Request, script: PacScript | None) -> bytes:
    if script is None:
        return error_response(404, "This port has no /proxy.pac, which takes a -D port and the `route` setting.")
    proxy = _target(dict(request.headers)[b"host"], _HTTP_PORT)
    # Under any other name, the request may be that of a web page whose own name has been pointed at this port.
    if not is_ip_address(proxy.host) and not is_loopback(proxy.host):
        return error_response(403, "Ask for /proxy.pac at an IP address, or at localhost.")
    body = script(proxy).encode()
    return _PAC_HEAD % len(body) + body


def _check_password(request: h11.Request, password: str) -> None:
    header = dict(request.headers).get(b"proxy-authorization")
    if header is None:  # Browsers and git send a password only once they have been asked for it.
        raise Answered("it gave no password", _CHALLENGE)
    with contextlib.suppress(ValueError):
        scheme, credentials = header.split()
        if scheme.lower() == b"basic" and is_password(base64.b64decode(credentials).partition(b":")[2], password):
            return
    raise BadRequest("its password is wrong", _CHALLENGE)


def _target(authority: bytes, default_port: int = 0) -> Endpoint:
    target = host_and_port(authority.decode("latin-1"), default_port)
    if target is None or not target.port:
        raise _bad("it asked for an invalid name or port")
    return target


def _bad(why: str, status: int = 400) -> BadRequest:
    return BadRequest(why, error_response(status, f"The client was turned away: {why}."))


def _refusal(error: TunnelError) -> bytes:
    has_timed_out = isinstance(error, TargetError) and error.reason == "timeout"
    return error_response(504 if has_timed_out else 502, str(error))
