"""The httpx2 transport: a pool of connections, and the rule for which requests may be sent again."""

import asyncio
import contextlib
import inspect
import ssl
from collections.abc import AsyncIterator, Iterator
from typing import Any, NoReturn

import anyio
import httpcore2
import httpx2

from tunnelkit.config.options import Path
from tunnelkit.errors import GatewayError, SettingsError
from tunnelkit.http.backend import POOLED_STREAM, Connect, PooledStream, StreamSource, TunnelBackend, tls_context
from tunnelkit.model.addresses import parse_target

READS = ("GET", "HEAD", "OPTIONS")
"""The methods that change nothing on the server, and so may be sent again."""

READ_TRIES = 3
"""How often a read is sent. That outlasts a stale connection and a lost link, but not a server that always hangs up."""

_IDLE_EXPIRY = 30.0
"""Seconds for which an idle connection may be reused. The older it is, the likelier the server is to drop it."""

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
    """A transport that pools the connections which `connect` opens, and sends a read again if its connection is cut."""

    def __init__(
        self,
        connect: Connect,
        *,
        max_connections: int,
        idle_expiry: float = _IDLE_EXPIRY,
        ssl_context: ssl.SSLContext | None = None,
        server_name: str | None = None,
    ) -> None:
        self._extensions = {"sni_hostname": server_name} if server_name else {}
        self.pool = httpcore2.AsyncConnectionPool(
            ssl_context,
            max_connections=max_connections,
            keepalive_expiry=idle_expiry,
            network_backend=TunnelBackend(connect),
        )

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        """Send a request and return once its reply begins. The caller closes the reply."""
        # A client of the older httpx would pass its request on, and only then fail on a reply of another class.
        if not isinstance(request, httpx2.Request):
            self._refuse_client()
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
        """Close the connections. The tunnel stays open."""
        await self.pool.aclose()

    def _refuse_client(self, *_: object) -> NoReturn:
        raise SettingsError(
            "This transport works only with httpx2.AsyncClient, not with httpx or a blocking client. Nothing was sent. "
            "Use `import httpx2`, or point the other client at a forward or a -D port."
        )

    # A blocking client starts by calling one of these.
    __enter__ = handle_request = _refuse_client

    async def _send(self, request: httpx2.Request) -> httpx2.Response:
        url = request.url
        pool_request = httpcore2.Request(
            request.method,
            httpcore2.URL(scheme=url.raw_scheme, host=url.raw_host, port=url.port, target=url.raw_path),
            headers=request.headers.raw,
            content=request.stream,
            extensions={**self._extensions, **request.extensions},
        )
        with _as_httpx(request):
            reply = await self.pool.handle_async_request(pool_request)
        # httpcore wraps the connection only when the reply hands it over to another protocol.
        stream = reply.extensions["network_stream"]
        stream.get_extra_info(POOLED_STREAM).note_reply(is_upgrade=not isinstance(stream, PooledStream))
        body = _ReplyBody(reply.stream, request)
        return httpx2.Response(reply.status, headers=reply.headers, stream=body, extensions=reply.extensions)


class Transport(PooledTransport):
    """A transport for `httpx2.AsyncClient` whose connections are SSH channels. The gateway resolves each URL's host.

    - `target`: `host:port` or a socket's path, to send every request there whatever its URL.
    - `ca_file`: the authorities to trust in place of the system's: a PEM file, or a folder of them.
    - `cert_file`, `key_file`: a client certificate.
    - `server_name`: the name that the server's certificate must have, if it is not the URL's host.
    - `verify`: False to accept any certificate, or an SSLContext to use in place of the three files.
    - `max_connections`: more requests than this wait their turn.

    Bad arguments, or another kind of client, raise SettingsError. A request raises httpx2's errors; where the tunnel
    was at fault, `__cause__` is the TunnelError. A read whose connection is lost before the reply begins is sent again,
    and nothing else ever is. The client closes the transport, which leaves the tunnel open.
    """

    def __init__(
        self,
        tunnel: StreamSource,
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
        fixed_target = None if target is None else str(parse_target(target))
        context = verify if isinstance(verify, ssl.SSLContext) else None
        if ca_file or cert_file or key_file or verify is False:
            if context:
                raise SettingsError("Give either an SSLContext as `verify` or the TLS files, not both.")
            context = tls_context(ca_file, cert_file, key_file, verify is not False)

        async def connect(origin: str) -> PooledStream:
            return PooledStream(await tunnel.connect(fixed_target or origin))

        super().__init__(connect, max_connections=max_connections, ssl_context=context, server_name=server_name)


class _ReplyBody(httpx2.AsyncByteStream):
    """The body of one reply, which holds a connection of the pool until it is closed. It raises httpx2's errors."""

    def __init__(self, chunks: Any, request: httpx2.Request) -> None:
        # httpcore declares the body as a mere iterable, though both it and its iterator have to be closed.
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
        cause = next((argument for argument in error.args if isinstance(argument, Exception)), error)
        message = _describe(cause).rstrip(".") + "."
        if request.method not in READS and issubclass(kind, _AFTER_SENDING):
            message += " The outcome is unknown: the request may have been carried out, so it was not sent again."
        raise kind(message, request=request) from cause


def _describe(cause: Exception) -> str:
    if isinstance(cause, ssl.SSLError):
        return f"TLS failed: {getattr(cause, 'verify_message', None) or cause.reason or cause}"
    if isinstance(cause, httpcore2.PoolTimeout):
        return "Timed out waiting for one of max_connections."
    if isinstance(cause, anyio.BrokenResourceError) and isinstance(cause.__cause__, GatewayError):
        # We give the link's own error. The stream's adds advice to open it again, which an HTTP caller cannot follow.
        return str(cause.__cause__)
    return str(cause) or "The connection was closed"


def _way_to_async() -> str:
    """Return advice on how to get an async tunnel, which depends on whether an event loop is running."""
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return "From blocking code, put that in a coroutine and call it with asyncio.run()."
    return (
        "An event loop is running here, so write `async with` in place of `with`. A notebook's cell takes it as it is."
    )
