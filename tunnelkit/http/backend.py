"""A network backend for httpcore's connection pool, whose connections are a tunnel's streams.

The pool strips an exception's cause, so the errors raised here carry theirs as their first argument.
"""

import asyncio
import contextlib
import os
import ssl
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Protocol

import anyio
import httpcore2
from anyio.streams.tls import TLSAttribute, TLSStream

from tunnelkit.config.options import Path
from tunnelkit.errors import GatewayError, SettingsError, TunnelError
from tunnelkit.model.addresses import Endpoint, local_path
from tunnelkit.model.secrets import shown
from tunnelkit.relay.stream import Stream

HANDSHAKE_TIMEOUT = 30.0
"""Seconds for a TLS handshake where the request has no connect timeout, so that a silent server cannot hang it."""

POOLED_STREAM = "tunnelkit.pooled_stream"
"""The name under which `get_extra_info` gives the `PooledStream` itself, through any wrapper of httpcore's."""

_WRITE_SIZE = 64 * 1024
"""A body is written in pieces of this size, each with its own timeout, so that a slow upload is not a stalled one."""


class StreamSource(Protocol):
    """Anything that opens streams, as a tunnel does."""

    async def connect(self, target: str, /) -> Stream:
        """Open a stream to `host:port` or a socket's path, or raise TunnelError. The caller closes it."""


class PooledStream(httpcore2.AsyncNetworkStream):
    """One connection of the pool. It owns a stream and any TLS session on it, and raises httpcore's errors."""

    def __init__(self, stream: Stream) -> None:
        self._plain = stream
        self._tls: TLSStream | None = None
        self._awaits_reply = False
        self._is_upgraded = False

    def note_reply(self, is_upgrade: bool) -> None:
        """Note that the server has begun its reply. After an upgrade, what is written is no request and awaits none."""
        self._awaits_reply = False
        self._is_upgraded = is_upgrade

    async def read(self, max_bytes: int, timeout: float | None = None) -> bytes:
        """Return the server's next bytes, or none at its EOF."""
        async with _operation(timeout, httpcore2.ReadError, httpcore2.ReadTimeout):
            with contextlib.suppress(anyio.EndOfStream):
                return await (self._tls or self._plain).receive(max_bytes)
            await self.check_end()
            return b""

    async def check_end(self) -> None:
        """Judge the end of the stream. A subclass raises TunnelError here if that end means a failure."""

    async def write(self, buffer: bytes, timeout: float | None = None) -> None:
        """Queue bytes for the server. Unless the connection was upgraded, they are part of a request."""
        self._awaits_reply = not self._is_upgraded
        for start in range(0, len(buffer), _WRITE_SIZE):
            async with _operation(timeout, httpcore2.WriteError, httpcore2.WriteTimeout):
                await (self._tls or self._plain).send(buffer[start : start + _WRITE_SIZE])

    async def aclose(self) -> None:
        """Close the stream, or abort it if its request was given up.

        The caller has been told that such a request failed. The rest of it must not be delivered later, and an EOF must
        not make a part of it look whole.
        """
        if self._awaits_reply:
            self._plain.abort()
        await self._plain.aclose()

    async def start_tls(
        self, ssl_context: ssl.SSLContext, server_hostname: str | None = None, timeout: float | None = None
    ) -> "PooledStream":
        """Shake hands and return this same connection. If that fails or is cancelled, the stream is closed."""
        try:
            async with _operation(timeout or HANDSHAKE_TIMEOUT, httpcore2.ConnectError, httpcore2.ConnectTimeout):
                self._tls = await TLSStream.wrap(
                    self._plain, hostname=server_hostname, ssl_context=ssl_context, standard_compatible=False
                )
        except BaseException:
            self._plain.abort()
            raise
        return self

    def get_extra_info(self, info: str) -> object:
        """Answer httpcore's questions about the connection. It asks `is_readable` to spot a dead idle one."""
        if info == "ssl_object" and self._tls is not None:
            return self._tls.extra(TLSAttribute.ssl_object, None)
        return {"is_readable": self._plain.readable, POOLED_STREAM: self}.get(info)


Connect = Callable[[str], Awaitable[PooledStream]]
"""A function that opens a connection for the `host:port` of a URL."""


class TunnelBackend(httpcore2.AsyncNetworkBackend):
    """The backend that calls `connect` wherever the pool would open a TCP connection."""

    def __init__(self, connect: Connect) -> None:
        self._connect = connect

    async def connect_tcp(
        self,
        host: str,
        port: int,
        timeout: float | None = None,
        local_address: str | None = None,
        socket_options: object = None,
    ) -> PooledStream:
        """Open a connection. The last two arguments are ignored, because there is no local socket."""
        async with _operation(timeout, httpcore2.ConnectError, httpcore2.ConnectTimeout):
            return await self._connect(str(Endpoint(host, port)))


@contextlib.asynccontextmanager
async def _operation(timeout: float | None, failed: type[Exception], timed_out: type[Exception]) -> AsyncIterator[None]:
    """Raise `timed_out` if the block outlasts `timeout`, and `failed` if the tunnel, the stream or TLS fails in it."""
    try:
        async with asyncio.timeout(timeout):
            yield
    except TimeoutError:
        raise timed_out(f"Timed out after {timeout:g} s.") from None
    except (TunnelError, ssl.SSLError, anyio.BrokenResourceError, anyio.EndOfStream) as error:
        raise failed(error) from error
    except anyio.ClosedResourceError:
        raise failed(GatewayError("The tunnel or the client was closed during the request.")) from None


def tls_context(ca_file: Path | None, cert_file: Path | None, key_file: Path | None, verify: bool) -> ssl.SSLContext:
    """Return a client context that trusts `ca_file` (a file or a folder), or else the system's authorities.

    Raises SettingsError, naming the file that cannot be used.
    """
    # We avoid create_default_context, because from Python 3.13 it rejects private authorities that curl and Go accept.
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    if not verify:
        context.check_hostname = False
        context.verify_mode = ssl.CERT_NONE
    if key_file and not cert_file:
        raise SettingsError("A TLS client key was given without its certificate. Give both files.")
    authorities, certificate, key = (_readable(file) if file else None for file in (ca_file, cert_file, key_file))
    try:
        _load_authorities(context, authorities)
    except OSError:
        raise SettingsError(f"Cannot use {shown(ca_file)} as a CA: it must hold only PEM certificates.") from None
    try:
        if certificate:
            # The empty password makes an encrypted key fail. With None, OpenSSL would prompt for one.
            context.load_cert_chain(certificate, key, password=b"")
    except OSError:
        raise SettingsError(
            f"Cannot use {shown(cert_file)} as a client certificate. "
            "It must be PEM, and come with its own key, which must not be encrypted."
        ) from None
    return context


def _load_authorities(context: ssl.SSLContext, path: str | None) -> None:
    if path is None:
        return context.load_default_certs()
    # Every file of a folder is loaded, as Consul does with CONSUL_CAPATH. OpenSSL itself would find only hashed names.
    for file in filter(os.path.isfile, os.scandir(path)) if os.path.isdir(path) else [path]:
        context.load_verify_locations(file)


def _readable(given: Path) -> str:
    """Return the path to open for a TLS file. Raises SettingsError if it cannot be read."""
    path = local_path(os.fspath(given))
    if not os.access(path, os.R_OK):
        raise SettingsError(f"The TLS file {shown(os.fspath(given))} is missing or unreadable. Check the path.")
    return path
