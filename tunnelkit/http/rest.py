"""What the Consul and fleet adapters share: an API's address, and requests whose failures are tunnelkit's errors.

The transport is used without an httpx2 client, so there are no redirects, proxies, cookies or .netrc to turn off.
"""

import abc
import contextlib
import os
import re
import ssl
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple, Self, TypeAlias

import httpx2

from tunnelkit.config import values
from tunnelkit.errors import APIError, SettingsError, TunnelError, reworded
from tunnelkit.http.transport import READ_TRIES, READS, is_cut
from tunnelkit.model.addresses import parse_target
from tunnelkit.model.secrets import printable, shown

MAX_REPLY = 256 * 1024 * 1024
"""The largest reply, in bytes. A reply is held whole in memory, so one that never ends has to be stopped."""

DEFAULT_TIMEOUT = 60.0
"""Seconds for which a server may stay silent. A dead link is noticed sooner, in time to repeat a read on the next."""

_ADDRESS = re.compile(
    r"""
      (?: (?:unix|file):// )? (?P<socket> /[^@?#]* )
    | (?: (?P<scheme> https? ):// )? (?P<authority> [^/@?#]+ ) (?!//) (?P<path> /[a-z0-9_./~%-]* )?
    """,
    re.VERBOSE | re.IGNORECASE,
)

Params = Mapping[str, str | int | list[str]]
"""The parameters of a URL's query. A list repeats its parameter."""

UncheckedJSON: TypeAlias = Any
"""JSON from a server. It is taken apart inside `RestAPI.reading`, which turns a wrong shape into an APIError."""


class BaseURL(NamedTuple):
    """Where an API is: the target to connect to, and the URL, with no trailing slash, that its paths are added to."""

    target: str
    url: str

    @property
    def uses_tls(self) -> bool:
        """Whether requests go over https."""
        return self.url.startswith("https:")

    def tls_variable(self, name: str) -> str | None:
        """Return an environment variable that configures TLS. For an address without TLS, it counts as unset."""
        return variable(name) if self.uses_tls else None


def parse_address(text: str, what: str, default_port: int | None, tls_given: bool, force_tls: bool = False) -> BaseURL:
    """Parse `host:port`, a socket's path, or an http, https or unix URL. Raises SettingsError, calling it `what`.

    `default_port` applies only where there is no scheme. With `tls_given` the scheme defaults to https, and an address
    that would not use TLS is refused. `force_tls` turns even `http://` into https.
    """
    match = _ADDRESS.fullmatch(str(text).strip())
    if not match:
        # The query is left out of the message, because it may hold a token.
        typed = shown(re.sub(r"[?#].*", "?…", str(text)))
        raise SettingsError(
            f"Bad {what} {typed}: write host:port, http://host:port, https://host:port or unix:///path."
        )
    if match["socket"]:
        address = BaseURL(str(parse_target(match["socket"])), "http://localhost")
    else:
        authority, scheme = match["authority"], (match["scheme"] or "").lower()
        port = {"http": 80, "https": 443}.get(scheme, default_port)
        lacks_port = ":" not in authority or authority.endswith("]")
        target = str(parse_target(f"{authority}:{port}" if port and lacks_port else authority))
        scheme = "https" if force_tls else scheme or ("https" if tls_given else "http")
        address = BaseURL(target, f"{scheme}://{target}{match['path'] or ''}".rstrip("/"))
    if tls_given and not address.uses_tls:
        raise SettingsError(
            f"TLS settings were given, but {address.target} would be reached without TLS. Use https://."
        )
    return address


def variable(name: str) -> str | None:
    """Return an environment variable without its surrounding space. An empty one counts as unset."""
    return os.environ.get(name, "").strip() or None


def seconds(given: float | str, what: str) -> float:
    """Return a duration above zero, from a number or text such as 2m. Raises SettingsError, calling it `what`."""
    try:
        return values.timeout(given)
    except ValueError as problem:
        raise SettingsError(f"Bad value {shown(given)} for {what}: {problem}.") from None


class RestAPI(abc.ABC):
    """The transport to one JSON API, with the headers and parameters that go with every request to it.

    A subclass sets the three class attributes and implements `explain`. Whoever makes one closes its `transport`.
    """

    name: str
    """What messages call the server."""
    prefix: str
    """What all of the API's paths start with. A caller may leave it out."""
    error: type[APIError]
    """The class of error that is raised when the server is at fault."""

    def __init__(self, transport: httpx2.AsyncBaseTransport, address: BaseURL, timeout: float) -> None:
        self.transport = transport
        self.address = address
        self.timeout = seconds(timeout, "timeout")
        self.headers: dict[str, str] = {}
        self.params: dict[str, str] = {}
        self.closed = False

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
        """Return the whole reply, if its status is 2xx or in `allow`. The server may rightly hold it for `wait` s.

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
        what = f"{request.method} {printable(path.partition('?')[0], limit=200)}"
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
            async with contextlib.aclosing(await self.transport.handle_async_request(request)) as reply:
                try:
                    return await self._read_whole(reply, request)
                except httpx2.TransportError as error:
                    tries_left -= 1
                    if not tries_left or not is_cut(error):
                        raise

    def refusal(self, reply: httpx2.Response, what: str) -> APIError:
        """Return the error to raise for a reply whose status is a failure. `what` names the request."""
        said = self.explain(reply)
        if httpx2.codes.is_redirect(reply.status_code):
            said = "It is a redirect, and those are not followed. Check the address."
        elif reply.status_code == httpx2.codes.NOT_FOUND and not said:
            said = "Check the address and the path."
        return self.error(f"{self.name} answered {what} with {reply.status_code}. {said}".strip(), reply.status_code)

    @abc.abstractmethod
    def explain(self, reply: httpx2.Response) -> str:
        """Return the server's reason for a refusal and what to do about it, as whole sentences."""

    @contextlib.contextmanager
    def reading(self, reply: httpx2.Response) -> Iterator[UncheckedJSON]:
        """Give the reply's JSON to a block. If it lacks the shape that the block expects, an APIError is raised."""
        try:
            yield reply.json()
        except (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError) as error:
            raise self.foreign(reply) from error

    def foreign(self, reply: httpx2.Response) -> APIError:
        """Return the error to raise for a reply that must have come from some other kind of server."""
        return self.error(
            f"The reply from {self.address.target} ({reply.status_code}) is not one that {self.name} gives. "
            "Check the address.",
            reply.status_code,
        )

    def is_missing(self, reply: httpx2.Response, words: str) -> bool:
        """Whether the reply is the API's own 404, which holds `words`. Any other server's 404 raises an APIError."""
        if reply.status_code == httpx2.codes.NOT_FOUND and words not in reply.text.lower():
            raise self.foreign(reply)
        return reply.status_code == httpx2.codes.NOT_FOUND

    async def _read_whole(self, reply: httpx2.Response, request: httpx2.Request) -> httpx2.Response:
        body = bytearray()
        async for chunk in reply.aiter_bytes():
            body += chunk
            if len(body) > MAX_REPLY:
                raise self.error(f"{self.name}'s reply is over {MAX_REPLY >> 20} MiB. Ask for less at once.")
        # The body has been decoded already. With this header, the new reply would decode it again.
        reply.headers.pop("content-encoding", None)
        return httpx2.Response(reply.status_code, headers=reply.headers, content=bytes(body), request=request)

    def _failure(self, what: str, error: httpx2.RequestError) -> TunnelError:
        """Return the error for a failed exchange. An error of the tunnel's keeps its class, and so its exit code."""
        message = f"{what} to {self.name} at {self.address.target} failed. {error}"
        if isinstance(error.__cause__, TunnelError):
            return reworded(error.__cause__, message)
        if isinstance(error.__cause__, ssl.SSLError):
            message += " Check that the port speaks TLS, and the CA, the server's name and the client certificate."
        elif isinstance(error, httpx2.RemoteProtocolError):
            message += " Check the address, and whether it needs https://."
        return self.error(message)


class Adapter:
    """The base of `Consul` and `Fleet`. It owns the connections to an API, and closes them after `async with`."""

    _api: RestAPI

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self._api.address.target}>"

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        await self.aclose()

    async def aclose(self) -> None:
        """Close the connections. The tunnel stays open."""
        self._api.closed = True
        await self._api.transport.aclose()

    async def request(
        self, method: str, path: str, *, params: Params | None = None, json: object = None, content: bytes | None = None
    ) -> httpx2.Response:
        """Make any other call to the API, unchecked, and return the whole reply.

        A status other than 2xx raises ConsulError or FleetError.
        """
        return await self._api.request(method, path, params=params, json=json, content=content)
