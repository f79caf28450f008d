"""What the adapters share: an address, and requests whose failures are tunnelkit's errors.

A transport is used without an httpx2 client, so there are no redirects, proxies, cookies or .netrc to turn off.
"""

import contextlib
import copy
import difflib
import os
import re
import ssl
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import httpx2

from tunnelkit.config import values
from tunnelkit.config.addresses import parse_target
from tunnelkit.config.secrets import printable, shown
from tunnelkit.errors import APIError, SettingsError, TunnelError
from tunnelkit.http.transport import READ_TRIES, READS, is_cut

MAX_REPLY = 256 * 1024 * 1024
DEFAULT_TIMEOUT = 60.0
"""Longer than a tunnel takes to notice a silent link, so that a read on one is retried."""

Params = Mapping[str, str | int | list[str]]


@dataclass(frozen=True)
class Address:
    target: str
    url: str
    """With no trailing slash."""


def parse_address(text: str, what: str, default_port: int | None, tls: bool) -> Address:
    """Parse `host:port`, a socket's path, or an http, https or unix URL. `tls` is for one with no scheme."""
    match = re.fullmatch(r"(?:(https?|unix|file)://)?([^@?#]+)", str(text).strip(), re.IGNORECASE)
    scheme, rest = ((match[1] or "").lower(), match[2]) if match else ("", "")
    if rest.startswith("/") and scheme in ("", "unix", "file"):
        return Address(str(parse_target(rest)), "http://localhost")
    place, slash, path = rest.partition("/")
    if not place or "://" in rest or scheme in ("unix", "file") or not re.fullmatch(r"[\w./~%-]*", path, re.ASCII):
        raise SettingsError(
            f"Bad {what} {shown(re.sub(r'[?#].*', '?…', str(text)))}: "
            "write host:port, http://host:port, https://host:port or unix:///path."
        )
    port = {"http": 80, "https": 443}.get(scheme, default_port)
    target = str(parse_target(f"{place}:{port}" if port and (":" not in place or place.endswith("]")) else place))
    return Address(target, f"{scheme or ('https' if tls else 'http')}://{target}{slash}{path}".rstrip("/"))


def check_tls(address: Address, wanted: bool) -> None:
    if wanted and not address.url.startswith("https:"):
        raise SettingsError(
            f"TLS settings were given, but {address.target} would be reached without TLS. Use https://."
        )


def variable(name: str) -> str | None:
    """An empty variable counts as unset."""
    return os.environ.get(name, "").strip() or None


def seconds(given: float | str, what: str) -> float:
    try:
        return values.timeout(given)
    except ValueError as problem:
        raise SettingsError(f"Bad value {shown(given)} for {what}: {problem}.") from None


def diff(name: str, before: str | None, after: str | None) -> str:
    """A unified diff that is safe to print. None is for something that does not exist."""
    sides = [re.findall(r"[^\n]*\n|[^\n]+", text or "") for text in (before, after)]
    labels = [name if text is not None else "/dev/null" for text in (before, after)]
    lines = list(difflib.unified_diff(sides[0], sides[1], labels[0], labels[1]))
    if not lines and before != after:
        lines = [f"--- {labels[0]}\n", f"+++ {labels[1]}\n"]
    text = "".join(line if line.endswith("\n") else line + "\n\\ No newline at end of file\n" for line in lines)
    return "".join(char if char.isprintable() or char in "\n\t" else ascii(char)[1:-1] for char in text)


def reworded(error: TunnelError, message: str) -> TunnelError:
    """The same error, with the same exit code, in other words."""
    other = copy.copy(error)
    other.args = (message,)
    return other


class Service:
    """One HTTP API. Subclasses say how it is called and how it words its refusals."""

    name: str
    prefix: str
    error: type[APIError]

    def __init__(self, transport: httpx2.AsyncBaseTransport, address: Address, timeout: float) -> None:
        self.transport, self.address, self.timeout = transport, address, seconds(timeout, "timeout")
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
        """The whole reply, if its status is 2xx or in `allow`. `wait` is how long the server may rightly hold it."""
        if self.closed:
            raise SettingsError(f"This {self.name} client is closed. Use it inside its `async with` block.")
        path = "/" + path.removeprefix("/")
        path = path if path.startswith(self.prefix + "/") else self.prefix + path
        # The tunnel has its own limits for connecting, which know an outage from a dead target.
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
        what = f"{request.method} {printable(path.partition('?')[0], 200)}"
        try:
            reply = await self._exchange(request)
        except httpx2.RequestError as error:
            raise self._failure(what, error) from error
        if not reply.is_success and reply.status_code not in allow:
            raise self.refusal(reply, what)
        return reply

    def refusal(self, reply: httpx2.Response, what: str) -> APIError:
        said = self.explain(reply)
        if 300 <= reply.status_code < 400:
            said = "It is a redirect, and those are not followed. Check the address."
        elif reply.status_code == 404 and not said:
            said = "Check the address and the path."
        return self.error(f"{self.name} answered {what} with {reply.status_code}. {said}".strip(), reply.status_code)

    def explain(self, reply: httpx2.Response) -> str:
        """The server's words, and what to do about them."""
        raise NotImplementedError

    @contextlib.contextmanager
    def reading(self, reply: httpx2.Response) -> Iterator[Any]:
        """Gives the reply's JSON. One that does not have the shape that the block expects becomes an APIError."""
        try:
            yield reply.json()
        except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
            raise self.foreign(reply) from error

    def foreign(self, reply: httpx2.Response) -> APIError:
        return self.error(
            f"The reply from {self.address.target} ({reply.status_code}) is not one that {self.name} gives. "
            "Check the address.",
            reply.status_code,
        )

    async def _exchange(self, request: httpx2.Request) -> httpx2.Response:
        tries = READ_TRIES if request.method in READS else 1
        while True:
            reply, body = await self.transport.handle_async_request(request), bytearray()
            try:
                async for chunk in reply.aiter_bytes():
                    body += chunk
                    if len(body) > MAX_REPLY:
                        raise self.error(f"{self.name}'s reply is over {MAX_REPLY >> 20} MiB. Ask for less at once.")
            except httpx2.TransportError as error:  # the transport cannot repeat a reply that has begun
                tries -= 1
                if not tries or not is_cut(error):
                    raise
            else:
                reply.headers.pop("content-encoding", None)
                return httpx2.Response(reply.status_code, headers=reply.headers, content=bytes(body), request=request)
            finally:
                await reply.aclose()

    def _failure(self, what: str, error: httpx2.RequestError) -> TunnelError:
        message, cause = f"{what} to {self.name} at {self.address.target} failed. {error}", error.__cause__
        if isinstance(cause, TunnelError):
            return reworded(cause, message)
        if isinstance(cause, ssl.SSLError):
            message += " Check that the port speaks TLS, and the CA, the server's name and the client certificate."
        elif isinstance(error, httpx2.RemoteProtocolError):
            message += " Check the address, and whether it needs https://."
        return self.error(message)
