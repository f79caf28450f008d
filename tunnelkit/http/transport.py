"""The httpx2 transport: pooling, and the one decision on what may be sent again."""

import asyncio
import contextlib
import inspect
import ssl
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from typing import Protocol, cast

import anyio
import httpcore2
import httpx2

from tunnelkit.config.options import Path
from tunnelkit.errors import GatewayError, SettingsError
from tunnelkit.http.network import Connect, Connection, Connector, Network, tls_context
from tunnelkit.model.addresses import parse_target

READS = ("GET", "HEAD", "OPTIONS")
"""The methods that change nothing on the server, and so may be sent again."""

READ_TRIES = 3
"""Tries in all. That gets past a stale connection and a lost link, yet gives up on a server that always hangs up."""

_IDLE_EXPIRY = 30.0
"""Seconds for which an idle connection may be reused. The older it is, the likelier the server is to drop it."""

_UNKNOWN_OUTCOME = "The outcome is unknown: the request may have been carried out, so it was not sent again."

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


class PooledTransport(httpx2.AsyncBaseTransport):
    """Owns a pool of the connections that `connect` opens, and sends a read again if its connection is cut."""

    def __init__(
        self,
        connect: Connect,
        *,
        max_connections: int,
        ssl_context: ssl.SSLContext | None = None,
        server_name: str | None = None,
    ) -> None:
        self._server_name = server_name
        self.pool = httpcore2.AsyncConnectionPool(
            ssl_context,
            max_connections=max_connections,
            keepalive_expiry=_IDLE_EXPIRY,
            network_backend=Network(connect),
        )

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        """Send a request and return once its reply begins. The caller closes the reply."""
        # Only a body that is held in memory can be sent twice, as the first try uses up an iterator.
        if request.method in READS and isinstance(request.stream, httpx2.ByteStream):
            for _ in range(READ_TRIES - 1):
                try:
                    return await self._send(request)
                except httpx2.TransportError as error:
                    if not is_cut(error):
                        raise
        return await self._send(request)

    async def aclose(self) -> None:
        await self.pool.aclose()

    async def _send(self, request: httpx2.Request) -> httpx2.Response:
        url = request.url
        extensions = dict(request.extensions)
        if self._server_name:
            extensions.setdefault("sni_hostname", self._server_name)
        pool_request = httpcore2.Request(
            request.method,
            httpcore2.URL(scheme=url.raw_scheme, host=url.raw_host, port=url.port, target=url.raw_path),
            headers=request.headers.raw,
            content=request.stream,
            extensions=extensions,
        )
        with _as_httpx(request):
            reply = await self.pool.handle_async_request(pool_request)
        body = _Body(cast(_PoolBody, reply.stream), request)
        return httpx2.Response(reply.status, headers=reply.headers, stream=body, extensions=reply.extensions)


class Transport(PooledTransport):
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
        tunnel: Connector,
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
                f"This needs the tunnel of `async with tunnelkit.open(...) as tunnel`. {_way_to_async()}"
            )
        if max_connections < 1:
            raise SettingsError("max_connections must be at least 1.")
        self._tunnel = tunnel
        self._target: str | None = None
        if target is not None:
            self._target = str(parse_target(target))
        context = None
        if isinstance(verify, ssl.SSLContext):
            if ca_file or cert_file or key_file:
                raise SettingsError("Give either an SSLContext as `verify` or the TLS files, not both.")
            context = verify
        elif ca_file or cert_file or key_file or verify is False:
            context = tls_context(ca_file, cert_file, key_file, verify is not False)
        super().__init__(self._connect, max_connections=max_connections, ssl_context=context, server_name=server_name)

    async def _connect(self, origin: str) -> Connection:
        stream = await self._tunnel.connect(self._target or origin)
        return Connection(stream)


class _PoolBody(Protocol):
    """The body of a reply as the pool gives it. httpcore declares only an iterable, which could not be closed."""

    def __aiter__(self) -> AsyncGenerator[bytes, None]: ...

    async def aclose(self) -> None: ...


class _Body(httpx2.AsyncByteStream):
    """Owns the body of one reply, which holds a connection until it is closed. It raises httpx2's errors."""

    def __init__(self, chunks: _PoolBody, request: httpx2.Request) -> None:
        self._chunks = chunks
        self._request = request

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


def is_outcome_unknown(error: BaseException | None) -> bool:
    """Whether this is the transport's error for a write that the server may have carried out all the same."""
    return isinstance(error, _AFTER_SENDING) and error.request.method not in READS


@contextlib.contextmanager
def _as_httpx(request: httpx2.Request) -> Iterator[None]:
    """Raise the pool's errors as httpx2's, with what first went wrong as their `__cause__`."""
    try:
        yield
    except _POOL_ERRORS as error:
        # The two libraries give their errors the same names.
        kind = getattr(httpx2, type(error).__name__, httpx2.TransportError)
        cause = _cause_of(error)
        message = _describe(cause).rstrip(".") + "."
        if request.method not in READS and issubclass(kind, _AFTER_SENDING):
            message += " " + _UNKNOWN_OUTCOME
        raise kind(message, request=request) from cause


def _cause_of(error: Exception) -> Exception:
    """The exception that a pool's error carries as an argument, or the error itself if it carries none."""
    for argument in error.args:
        if isinstance(argument, Exception):
            return argument
    return error


def _describe(cause: Exception) -> str:
    if isinstance(cause, ssl.SSLError):
        reason = getattr(cause, "verify_message", None) or cause.reason or cause
        return f"TLS failed: {reason}"
    if isinstance(cause, httpcore2.PoolTimeout):
        return "Timed out waiting for one of max_connections."
    if isinstance(cause, anyio.BrokenResourceError) and isinstance(cause.__cause__, GatewayError):
        # We give the link's own error. The stream's adds advice to open it again, which an HTTP caller cannot follow.
        return str(cause.__cause__)
    return str(cause) or "The connection was closed"


def _way_to_async() -> str:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return "From blocking code, put that in a coroutine and call it with asyncio.run()."
    return (
        "An event loop is running here, so write `async with` in place of `with`. A notebook's cell takes it as it is."
    )
