"""The httpx2 transport: pooling, and the one decision on what may be sent again."""

import contextlib
import inspect
import ssl
from collections.abc import AsyncIterator, Iterator
from typing import TYPE_CHECKING, Any

import anyio
import httpcore2
import httpx2

from tunnelkit.config.addresses import parse_target
from tunnelkit.config.options import Path
from tunnelkit.errors import SettingsError
from tunnelkit.http.network import Connection, Network, tls_context

if TYPE_CHECKING:
    from tunnelkit import Tunnel

READS = ("GET", "HEAD", "OPTIONS")
READ_TRIES = 3
UNKNOWN_OUTCOME = "The outcome is unknown: the request may have been carried out, so it was not sent again."

_IDLE_EXPIRY = 30.0
_POOL_ERRORS = (
    httpcore2.TimeoutException,
    httpcore2.NetworkError,
    httpcore2.ProtocolError,
    httpcore2.UnsupportedProtocol,
)
_AFTER_SENDING = (
    httpx2.ReadError,
    httpx2.ReadTimeout,
    httpx2.WriteError,
    httpx2.WriteTimeout,
    httpx2.RemoteProtocolError,
)


class Transport(httpx2.AsyncBaseTransport):
    """An httpx2 transport whose connections are SSH channels. The gateway resolves each URL's host.

    target: `host:port` or a socket's path, to send every request there whatever its URL.
    ca_file: the authorities to trust in place of the system's: a PEM file, or a folder of them.
    cert_file, key_file: a client certificate.
    server_name: the name that the server's certificate must have, if it is not the URL's host.
    verify: False to accept any certificate, or an SSLContext to use in place of the three files.
    max_connections: more requests than this wait their turn.

    It raises httpx2's errors; where the tunnel was at fault, `__cause__` is the TunnelError. A read whose connection
    is lost before the reply begins is sent again, and nothing else ever is. Closing it leaves the tunnel open.
    """

    def __init__(
        self,
        tunnel: "Tunnel",
        target: str | None = None,
        *,
        ca_file: Path | None = None,
        cert_file: Path | None = None,
        key_file: Path | None = None,
        server_name: str | None = None,
        verify: bool | ssl.SSLContext = True,
        max_connections: int = 100,
    ) -> None:
        if not inspect.iscoroutinefunction(getattr(tunnel, "connect", None)):
            raise SettingsError(
                "This needs the tunnel of `async with tunnelkit.open(...) as tunnel`. "
                "From blocking code, put that in a coroutine and call it with asyncio.run()."
            )
        if max_connections < 1:
            raise SettingsError("max_connections must be at least 1.")
        self._tunnel, self._server_name = tunnel, server_name
        self._target = None if target is None else str(parse_target(target))
        context = None
        if isinstance(verify, ssl.SSLContext):
            if ca_file or cert_file or key_file:
                raise SettingsError("Give either an SSLContext as `verify` or the TLS files, not both.")
            context = verify
        elif ca_file or cert_file or key_file or verify is False:
            context = tls_context(ca_file, cert_file, key_file, verify is not False)
        self._pool = httpcore2.AsyncConnectionPool(
            context,
            max_connections=max_connections,
            keepalive_expiry=_IDLE_EXPIRY,
            network_backend=Network(self._connect),
        )

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        if request.method in READS and isinstance(request.stream, httpx2.ByteStream):
            for _ in range(READ_TRIES - 1):
                try:
                    return await self._send(request)
                except httpx2.TransportError as error:
                    if not is_cut(error):
                        raise
        return await self._send(request)

    async def aclose(self) -> None:
        await self._pool.aclose()

    async def _connect(self, origin: str) -> Connection:
        return Connection(await self._tunnel.connect(self._target or origin))

    async def _send(self, request: httpx2.Request) -> httpx2.Response:
        url, named = request.url, {"sni_hostname": self._server_name} if self._server_name else {}
        asked = httpcore2.Request(
            request.method,
            httpcore2.URL(scheme=url.raw_scheme, host=url.raw_host, port=url.port, target=url.raw_path),
            headers=request.headers.raw,
            content=request.stream,
            extensions={**named, **request.extensions},
        )
        with _as_httpx(request):
            reply = await self._pool.handle_async_request(asked)
        body = _Body(reply.stream, request)
        return httpx2.Response(reply.status, headers=reply.headers, stream=body, extensions=reply.extensions)


class _Body(httpx2.AsyncByteStream):
    def __init__(self, chunks: Any, request: httpx2.Request) -> None:
        self._chunks, self._request = chunks, request

    async def __aiter__(self) -> AsyncIterator[bytes]:
        with _as_httpx(self._request):
            async with contextlib.aclosing(aiter(self._chunks)) as chunks:
                async for chunk in chunks:
                    yield chunk

    async def aclose(self) -> None:
        await self._chunks.aclose()


def is_cut(error: httpx2.TransportError) -> bool:
    """Whether a connection that had been made was lost, so that another may well work."""
    return isinstance(error, httpx2.RemoteProtocolError) or isinstance(error.__cause__, anyio.BrokenResourceError)


@contextlib.contextmanager
def _as_httpx(request: httpx2.Request) -> Iterator[None]:
    try:
        yield
    except _POOL_ERRORS as error:
        kind = getattr(httpx2, type(error).__name__, httpx2.TransportError)  # the two libraries use the same names
        cause = next((argument for argument in error.args if isinstance(argument, Exception)), error)
        if isinstance(cause, ssl.SSLError):
            message = f"TLS failed: {getattr(cause, 'verify_message', None) or cause.reason or cause}".rstrip(".") + "."
        elif isinstance(error, httpcore2.PoolTimeout):
            message = "Timed out waiting for one of max_connections."
        else:
            message = str(cause).replace(" The stream was cut short; open it again.", "")
            message = (message or "The connection was closed").rstrip(".") + "."
        if request.method not in READS and issubclass(kind, _AFTER_SENDING):
            message += " " + UNKNOWN_OUTCOME
        raise kind(message, request=request) from cause
