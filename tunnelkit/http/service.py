"""What the adapters share: an address, and requests whose failures are tunnelkit's errors.

A transport is used without an httpx2 client, so there are no redirects, proxies, cookies or .netrc to turn off.
"""

import contextlib
import os
import re
import ssl
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any, Self, TypeAlias

import httpx2

from tunnelkit.config import values
from tunnelkit.errors import APIError, SettingsError, TunnelError, reworded
from tunnelkit.http.transport import READ_TRIES, READS, is_cut
from tunnelkit.model.addresses import parse_target
from tunnelkit.model.secrets import printable, shown

MAX_REPLY = 256 * 1024 * 1024
"""A reply is held whole in memory, so one that never ends has to be stopped."""

DEFAULT_TIMEOUT = 60.0
"""This is longer than a tunnel takes to notice a silent link, so that a read on one is retried."""

_SHOWN_PATH = 200
"""Characters of a request's path that a message quotes. A Consul key alone can fill a screen."""

_SCHEME_PORTS = {"http": 80, "https": 443}
_SOCKET_SCHEMES = ("unix", "file")
_ADDRESS = re.compile(r"(?:(https?|unix|file)://)?([^@?#]+)", re.IGNORECASE)
_URL_PATH = re.compile(r"[\w./~%-]*", re.ASCII)

Params = Mapping[str, str | int | list[str]]

UncheckedJSON: TypeAlias = Any
"""JSON from a server. It is taken apart inside `Service.reading`, which turns a wrong shape into an APIError."""


@dataclass(frozen=True)
class Address:
    """Where a service is: the target to connect to, and the URL that its paths are added to."""

    target: str
    url: str
    """It has no trailing slash."""

    @property
    def is_socket(self) -> bool:
        return self.target.startswith("/")

    @property
    def uses_tls(self) -> bool:
        return self.url.startswith("https:")


def parse_address(text: str, what: str, default_port: int | None, tls: bool) -> Address:
    """Parse `host:port`, a socket's path, or an http, https or unix URL.

    `default_port` and `tls` apply only where there is no scheme. Raises SettingsError, calling the text `what`.
    """
    match = _ADDRESS.fullmatch(str(text).strip())
    if not match:
        raise _bad_address(text, what)
    scheme = (match[1] or "").lower()
    rest = match[2]
    if rest.startswith("/") and scheme in ("", *_SOCKET_SCHEMES):
        return Address(str(parse_target(rest)), "http://localhost")

    authority, slash, path = rest.partition("/")
    if not authority or "://" in rest or scheme in _SOCKET_SCHEMES or not _URL_PATH.fullmatch(path):
        raise _bad_address(text, what)
    port = _SCHEME_PORTS.get(scheme, default_port)
    lacks_port = ":" not in authority or authority.endswith("]")
    if port and lacks_port:
        authority = f"{authority}:{port}"
    target = str(parse_target(authority))
    if not scheme:
        scheme = "https" if tls else "http"
    return Address(target, f"{scheme}://{target}{slash}{path}".rstrip("/"))


def _bad_address(text: str, what: str) -> SettingsError:
    # The query is left out, because it may hold a token.
    without_query = re.sub(r"[?#].*", "?…", str(text))
    return SettingsError(
        f"Bad {what} {shown(without_query)}: write host:port, http://host:port, https://host:port or unix:///path."
    )


def check_tls(address: Address, wanted: bool) -> None:
    """Raise SettingsError if TLS is wanted but the address would not use it."""
    if wanted and not address.uses_tls:
        raise SettingsError(
            f"TLS settings were given, but {address.target} would be reached without TLS. Use https://."
        )


def variable(name: str) -> str | None:
    """An environment variable without its surrounding space. An empty one counts as unset."""
    return os.environ.get(name, "").strip() or None


def seconds(given: float | str, what: str) -> float:
    """A duration above zero, from a number or text such as 2m. Raises SettingsError, calling it `what`."""
    try:
        return values.timeout(given)
    except ValueError as problem:
        raise SettingsError(f"Bad value {shown(given)} for {what}: {problem}.") from None


class Service:
    """Owns the transport to one HTTP API, and the headers and parameters that go with every request to it.

    A subclass sets the three class attributes and gives `explain`.
    """

    name: str
    """What messages call the service."""
    prefix: str
    """What all of its paths start with. A caller may leave it out."""
    error: type[APIError]

    def __init__(self, transport: httpx2.AsyncBaseTransport, address: Address, timeout: float) -> None:
        self.transport = transport
        self.address = address
        self.timeout = seconds(timeout, "timeout")
        self.headers: dict[str, str] = {}
        self.params: dict[str, str] = {}
        self.closed = False

    async def aclose(self) -> None:
        self.closed = True
        await self.transport.aclose()

    async def request(
        self,
        method: str,
        path: str,
        *,
        params: Params | None = None,
        json: object = None,
        content: bytes | None = None,
        allow: Collection[int] = (),
        wait: float = 0,
    ) -> httpx2.Response:
        """The whole reply, if its status is 2xx or in `allow`. `wait` is how long the server may rightly hold it.

        Raises SettingsError if nothing could be sent, the tunnel's error if the tunnel was at fault, and otherwise
        `self.error`. If the exchange itself failed, `__cause__` is the transport's error.
        """
        if self.closed:
            raise SettingsError(f"This {self.name} client is closed. Use it inside its `async with` block.")
        path = "/" + path.removeprefix("/")
        if not path.startswith(self.prefix + "/"):
            path = self.prefix + path
        # Connecting has no timeout here, because the tunnel's own limits can tell an outage from a dead target.
        timeout = httpx2.Timeout(self.timeout, read=self.timeout + wait, connect=None, pool=None)
        try:
            request = httpx2.Request(
                method,
                httpx2.URL(self.address.url + path).copy_merge_params({**self.params, **(params or {})}),
                headers=self.headers,
                json=json,
                content=content,
                extensions={"timeout": timeout.as_dict()},
            )
        except (httpx2.InvalidURL, ValueError, TypeError) as problem:
            raise SettingsError(f"Bad request to {self.name}: {printable(str(problem))}") from None
        what = f"{request.method} {printable(path.partition('?')[0], _SHOWN_PATH)}"
        try:
            reply = await self.exchange(request)
        except httpx2.RequestError as error:
            raise self._failure(what, error) from error
        if not reply.is_success and reply.status_code not in allow:
            raise self.refusal(reply, what)
        return reply

    async def exchange(self, request: httpx2.Request) -> httpx2.Response:
        """Send a request and read its whole reply, whatever its status.

        A read that is cut during its body is sent again here, as the transport cannot repeat a reply that has begun.
        """
        tries_left = READ_TRIES if request.method in READS else 1
        while True:
            reply = await self.transport.handle_async_request(request)
            try:
                body = await self._read_body(reply)
            except httpx2.TransportError as error:
                tries_left -= 1
                if not tries_left or not is_cut(error):
                    raise
            else:
                # The body has been decoded already. With this header, the new reply would decode it again.
                reply.headers.pop("content-encoding", None)
                return httpx2.Response(reply.status_code, headers=reply.headers, content=body, request=request)
            finally:
                await reply.aclose()

    def refusal(self, reply: httpx2.Response, what: str) -> APIError:
        """The error to raise for a reply whose status is a failure. `what` names the request."""
        said = self.explain(reply)
        if httpx2.codes.is_redirect(reply.status_code):
            said = "It is a redirect, and those are not followed. Check the address."
        elif reply.status_code == HTTPStatus.NOT_FOUND and not said:
            said = "Check the address and the path."
        return self.error(f"{self.name} answered {what} with {reply.status_code}. {said}".strip(), reply.status_code)

    def explain(self, reply: httpx2.Response) -> str:
        """The server's words, and what to do about them."""
        raise NotImplementedError

    @contextlib.contextmanager
    def reading(self, reply: httpx2.Response) -> Iterator[UncheckedJSON]:
        """Gives the reply's JSON. One that does not have the shape that the block expects becomes an APIError."""
        try:
            yield reply.json()
        except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
            raise self.foreign(reply) from error

    def foreign(self, reply: httpx2.Response) -> APIError:
        """The error to raise for a reply that must have come from some other kind of server."""
        return self.error(
            f"The reply from {self.address.target} ({reply.status_code}) is not one that {self.name} gives. "
            "Check the address.",
            reply.status_code,
        )

    async def _read_body(self, reply: httpx2.Response) -> bytes:
        body = bytearray()
        async for chunk in reply.aiter_bytes():
            body += chunk
            if len(body) > MAX_REPLY:
                raise self.error(f"{self.name}'s reply is over {MAX_REPLY >> 20} MiB. Ask for less at once.")
        return bytes(body)

    def _failure(self, what: str, error: httpx2.RequestError) -> TunnelError:
        """The error to raise for a failed exchange. One of the tunnel's keeps its class, and so its exit code."""
        message = f"{what} to {self.name} at {self.address.target} failed. {error}"
        cause = error.__cause__
        if isinstance(cause, TunnelError):
            return reworded(cause, message)
        if isinstance(cause, ssl.SSLError):
            message += " Check that the port speaks TLS, and the CA, the server's name and the client certificate."
        elif isinstance(error, httpx2.RemoteProtocolError):
            message += " Check the address, and whether it needs https://."
        return self.error(message)


class Client:
    """The base of the adapters' clients. It owns a Service, and closes it at the end of `async with`."""

    def __init__(self, service: Service) -> None:
        self._service = service

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        await self.aclose()

    async def aclose(self) -> None:
        """Close the connections. The tunnel stays open."""
        await self._service.aclose()
