"""A tunnel's streams as the network of httpcore's connection pool.

The pool strips an exception's cause, so the errors raised here carry theirs as their first argument.
"""

import asyncio
import contextlib
import os
import ssl
from collections.abc import Awaitable, Callable, Iterator
from typing import Protocol, cast

import anyio
import anyio.abc
import httpcore2
from anyio.streams.tls import TLSAttribute, TLSStream

from tunnelkit.config.options import Path
from tunnelkit.errors import GatewayError, SettingsError, TunnelError
from tunnelkit.model.addresses import Endpoint, local_path
from tunnelkit.model.secrets import shown

HANDSHAKE_TIMEOUT = 30.0
"""Seconds for a TLS handshake where the request has no connect timeout, so that a silent server cannot hang it."""

_WRITE_SIZE = 64 * 1024
"""A body is written in pieces of this size, each with its own timeout, so that a slow upload is not a stalled one."""


class PollableByteStream(Protocol):
    """An anyio ByteStream that can also tell whether it has something to read."""

    @property
    def readable(self) -> bool:
        """Whether `receive` would return or raise without waiting. The pool drops an idle connection that would."""

    async def receive(self, max_bytes: int = ..., /) -> bytes: ...

    async def send(self, item: bytes, /) -> None: ...

    async def aclose(self) -> None: ...


class Connector(Protocol):
    """Anything that opens byte streams, as a tunnel does."""

    async def connect(self, target: str, /) -> PollableByteStream:
        """Open a stream to `host:port` or a socket's path, or raise TunnelError. The caller closes it."""


Connect = Callable[[str], Awaitable["Connection"]]
"""Opens a connection for the `host:port` of a URL."""


class Connection(httpcore2.AsyncNetworkStream):
    """Owns one byte stream of the pool and, after `start_tls`, the TLS session on it. It raises httpcore's errors."""

    def __init__(self, stream: PollableByteStream) -> None:
        self._plain = stream
        self._tls: TLSStream | None = None

    async def read(self, max_bytes: int, timeout: float | None = None) -> bytes:
        stream = self._tls or self._plain
        with _translated(httpcore2.ReadError, httpcore2.ReadTimeout, timeout):
            async with asyncio.timeout(timeout):
                try:
                    return await stream.receive(max_bytes)
                except anyio.EndOfStream:
                    await self.check_end()
                    return b""

    async def check_end(self) -> None:
        """Called at the end of the stream. A subclass raises TunnelError here if that end means a failure."""

    async def write(self, buffer: bytes, timeout: float | None = None) -> None:
        stream = self._tls or self._plain
        view = memoryview(buffer)
        with _translated(httpcore2.WriteError, httpcore2.WriteTimeout, timeout):
            for start in range(0, len(view), _WRITE_SIZE):
                async with asyncio.timeout(timeout):
                    await stream.send(bytes(view[start : start + _WRITE_SIZE]))

    async def aclose(self) -> None:
        await self._plain.aclose()

    async def start_tls(
        self, ssl_context: ssl.SSLContext, server_hostname: str | None = None, timeout: float | None = None
    ) -> "Connection":
        """Shake hands and return this same connection. If that fails or is cancelled, the stream is closed."""
        timeout = timeout or HANDSHAKE_TIMEOUT
        # A protocol cannot inherit from anyio's abstract class, so the type checker has to be told.
        plain = cast(anyio.abc.ByteStream, self._plain)
        try:
            with _translated(httpcore2.ConnectError, httpcore2.ConnectTimeout, timeout):
                async with asyncio.timeout(timeout):
                    self._tls = await TLSStream.wrap(
                        plain, hostname=server_hostname, ssl_context=ssl_context, standard_compatible=False
                    )
        except BaseException:
            await self.aclose()
            raise
        return self

    def get_extra_info(self, info: str) -> object:
        if info == "ssl_object" and self._tls is not None:
            return self._tls.extra(TLSAttribute.ssl_object, None)
        if info == "is_readable":
            return self._plain.readable
        return None


class Network(httpcore2.AsyncNetworkBackend):
    """Owns the function that the pool calls where it would open a TCP connection."""

    def __init__(self, connect: Connect) -> None:
        self._connect = connect

    async def connect_tcp(
        self,
        host: str,
        port: int,
        timeout: float | None = None,
        local_address: str | None = None,
        socket_options: object = None,
    ) -> Connection:
        with _translated(httpcore2.ConnectError, httpcore2.ConnectTimeout, timeout):
            async with asyncio.timeout(timeout):
                return await self._connect(str(Endpoint(host, port)))


def tls_context(ca_file: Path | None, cert_file: Path | None, key_file: Path | None, verify: bool) -> ssl.SSLContext:
    """A client context that trusts `ca_file` (a file or a folder), or else the system's authorities.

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
    authorities = _readable_path(ca_file)
    certificate = _readable_path(cert_file)
    key = _readable_path(key_file)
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
        context.load_default_certs()
    elif os.path.isdir(path):
        # Every file is loaded, as Consul does with CONSUL_CAPATH. OpenSSL itself would find only hashed names.
        for entry in os.scandir(path):
            if entry.is_file():
                context.load_verify_locations(entry.path)
    else:
        context.load_verify_locations(path)


def _readable_path(given: Path | None) -> str | None:
    """The path to open, or None if none was given. Raises SettingsError if it cannot be read."""
    if not given:
        return None
    path = local_path(os.fspath(given))
    if not os.access(path, os.R_OK):
        raise SettingsError(f"The TLS file {shown(os.fspath(given))} is missing or unreadable. Check the path.")
    return path


@contextlib.contextmanager
def _translated(failed: type[Exception], timed_out: type[Exception], timeout: float | None) -> Iterator[None]:
    """Raise the block's timeout as `timed_out`, and a failure of the tunnel, the stream or TLS as `failed`."""
    try:
        yield
    except TimeoutError:
        raise timed_out(f"Timed out after {timeout:g} s.") from None
    except (TunnelError, ssl.SSLError, anyio.BrokenResourceError, anyio.EndOfStream) as error:
        raise failed(error) from error
    except anyio.ClosedResourceError:
        raise failed(GatewayError("The tunnel or the client was closed during the request.")) from None
