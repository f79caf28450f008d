"""A tunnel's streams as the network of httpcore's connection pool.

The pool strips an exception's cause, so the errors raised here carry theirs as their first argument.
"""

import asyncio
import contextlib
import os
import ssl
from collections.abc import Awaitable, Callable, Iterator
from typing import TYPE_CHECKING, Any

import anyio
import anyio.abc
import httpcore2
from anyio.streams.tls import TLSAttribute, TLSStream

from tunnelkit.config.addresses import Endpoint, local_path
from tunnelkit.config.options import Path
from tunnelkit.config.secrets import shown
from tunnelkit.errors import GatewayError, SettingsError, TunnelError

if TYPE_CHECKING:
    from tunnelkit import Stream

HANDSHAKE_TIMEOUT = 30.0
"""For TLS, where the request has no connect timeout."""

Connect = Callable[[str], Awaitable["Connection"]]


class Connection(httpcore2.AsyncNetworkStream):
    def __init__(self, stream: "Stream") -> None:
        self._plain = stream
        self._stream: anyio.abc.ByteStream = stream

    async def read(self, max_bytes: int, timeout: float | None = None) -> bytes:
        with _translated(httpcore2.ReadError, httpcore2.ReadTimeout, timeout):
            async with asyncio.timeout(timeout):
                try:
                    return await self._stream.receive(max_bytes)
                except anyio.EndOfStream:
                    return await self._at_end()

    async def write(self, buffer: bytes, timeout: float | None = None) -> None:
        view, step = memoryview(buffer), 64 * 1024  # the timeout is for a stall, not for a whole upload
        with _translated(httpcore2.WriteError, httpcore2.WriteTimeout, timeout):
            for start in range(0, len(view), step):
                async with asyncio.timeout(timeout):
                    await self._stream.send(bytes(view[start : start + step]))

    async def aclose(self) -> None:
        await self._plain.aclose()

    async def start_tls(
        self, ssl_context: ssl.SSLContext, server_hostname: str | None = None, timeout: float | None = None
    ) -> "Connection":
        timeout = timeout or HANDSHAKE_TIMEOUT
        try:
            with _translated(httpcore2.ConnectError, httpcore2.ConnectTimeout, timeout):
                async with asyncio.timeout(timeout):
                    self._stream = await TLSStream.wrap(
                        self._plain, hostname=server_hostname, ssl_context=ssl_context, standard_compatible=False
                    )
        except BaseException:
            await self.aclose()
            raise
        return self

    def get_extra_info(self, info: str) -> Any:
        if info == "ssl_object":
            return self._stream.extra(TLSAttribute.ssl_object, None)
        return self._plain.readable if info == "is_readable" else None

    async def _at_end(self) -> bytes:
        return b""


class Network(httpcore2.AsyncNetworkBackend):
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
    """Raises SettingsError naming the file that cannot be used."""
    # Not create_default_context: from Python 3.13 it rejects private authorities that curl and Go accept.
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    if not verify:
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    if key_file and not cert_file:
        raise SettingsError("A TLS client key was given without its certificate. Give both files.")
    authorities, certificate, key = (_existing(path) for path in (ca_file, cert_file, key_file))
    try:
        if authorities is None:
            context.load_default_certs()
        elif os.path.isdir(authorities):  # as Consul reads CONSUL_CAPATH: OpenSSL would want hashed names
            for entry in os.scandir(authorities):
                if entry.is_file():
                    context.load_verify_locations(entry.path)
        else:
            context.load_verify_locations(authorities)
    except OSError:
        raise SettingsError(f"Cannot use {shown(ca_file)} as a CA: it must hold only PEM certificates.") from None
    try:
        if certificate:
            context.load_cert_chain(certificate, key, password=b"")  # with None, OpenSSL would prompt
    except OSError:
        raise SettingsError(
            f"Cannot use {shown(cert_file)} as a client certificate. "
            "It must be PEM, and come with its own key, which must not be encrypted."
        ) from None
    return context


def _existing(given: Path | None) -> str | None:
    if not given:
        return None
    path = local_path(os.fspath(given))
    if not os.access(path, os.R_OK):
        raise SettingsError(f"The TLS file {shown(os.fspath(given))} is missing or unreadable. Check the path.")
    return path


@contextlib.contextmanager
def _translated(failed: type[Exception], timed_out: type[Exception], timeout: float | None) -> Iterator[None]:
    try:
        yield
    except TimeoutError:
        raise timed_out(f"Timed out after {timeout:g} s.") from None
    except (TunnelError, ssl.SSLError, anyio.BrokenResourceError, anyio.EndOfStream) as error:
        raise failed(error) from error
    except anyio.ClosedResourceError:
        raise failed(GatewayError("The tunnel or the client was closed during the request.")) from None
