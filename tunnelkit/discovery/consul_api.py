"""Consul's HTTP conventions, and its client settings from arguments or the CONSUL_* variables."""

import asyncio
import base64
import logging
import os
import re
from http import HTTPStatus

import httpx2
import webencodings

from tunnelkit.config import values
from tunnelkit.config.options import Path
from tunnelkit.errors import ConsulError, SettingsError
from tunnelkit.http import Transport
from tunnelkit.http.network import Connector
from tunnelkit.http.service import Address, Params, Service, check_tls, parse_address, variable
from tunnelkit.model.addresses import local_path
from tunnelkit.model.secrets import printable

log = logging.getLogger("tunnelkit.consul")

DEFAULT_HOST = "127.0.0.1"
DEFAULT_PORT = 8500

MAX_CONNECTIONS = 150
"""To the agent at once. It takes 200 from one address by default, and others may be behind the same gateway."""

_LIMITED_PAUSES = (0.1, 0.2, 0.4, 0.8, 1.6, 3.2)
"""Seconds before each new try of a request that met a rate limit. Consul's limits refill within a second."""

MAX_TOKEN = 8192
"""Characters. A SecretID has 36, so anything this long is the wrong file."""

_MAX_TOKEN_BYTES = 4 * (MAX_TOKEN + 2)
"""This much of a file holds a byte order mark and one character too many, at up to four bytes each."""

INDEX_HEADER = "X-Consul-Index"
_TOKEN_HEADER = "X-Consul-Token"

_GO_BOOLEANS = {"t": "1", "f": "0"}
"""Consul's own client reads its variables with Go's parser, which also takes these letters."""

_ADVICE: dict[int, str] = {
    HTTPStatus.FORBIDDEN: "Give a token that may do this, in CONSUL_HTTP_TOKEN or CONSUL_HTTP_TOKEN_FILE.",
    HTTPStatus.REQUEST_ENTITY_TOO_LARGE: "Make the value smaller, or raise the agent's limit.",
    HTTPStatus.TOO_MANY_REQUESTS: (
        "Everyone behind a gateway shares its address, and so the agent's limits. Try again later."
    ),
}


class ConsulAPI(Service):
    """Owns the transport to one Consul agent, and the credentials and scope that go with every request.

    Its arguments are those of `Consul`. Raises SettingsError for one that cannot be used.
    """

    name = "Consul"
    prefix = "/v1"
    error = ConsulError

    def __init__(
        self,
        tunnel: Connector,
        address: str | None,
        *,
        token: str | None = None,
        token_file: Path | None = None,
        datacenter: str | None = None,
        ca_file: Path | None = None,
        cert_file: Path | None = None,
        key_file: Path | None = None,
        server_name: str | None = None,
        verify: bool | None = None,
        timeout: float,
        max_connections: int = MAX_CONNECTIONS,
    ) -> None:
        tls_given = bool(ca_file or cert_file or key_file or server_name)
        agent = _agent_address(address, tls_given)
        if agent.uses_tls:
            if verify is None:
                verify = _boolean_variable("CONSUL_HTTP_SSL_VERIFY", default=True)
            if not verify:
                log.warning("The certificate of Consul at %s is not checked.", agent.target)
            transport = Transport(
                tunnel,
                agent.target,
                ca_file=ca_file or variable("CONSUL_CACERT") or variable("CONSUL_CAPATH"),
                cert_file=cert_file or variable("CONSUL_CLIENT_CERT"),
                key_file=key_file or variable("CONSUL_CLIENT_KEY"),
                server_name=server_name or variable("CONSUL_TLS_SERVER_NAME"),
                verify=verify,
                max_connections=max_connections,
            )
        else:
            transport = Transport(tunnel, agent.target, max_connections=max_connections)
        super().__init__(transport, agent, timeout)

        token = _choose_token(token, token_file)
        if token:
            self.headers[_TOKEN_HEADER] = token
        login = variable("CONSUL_HTTP_AUTH")
        if login:
            self.headers["Authorization"] = _basic_authorization(login)
        scope = {
            "dc": datacenter or variable("CONSUL_DATACENTER"),
            "ns": variable("CONSUL_NAMESPACE"),
            "partition": variable("CONSUL_PARTITION"),
        }
        self.params = {name: value for name, value in scope.items() if value}

    async def query(self, path: str, params: Params, wait: float = 0) -> httpx2.Response:
        """Read an endpoint that can be watched. The reply has an index, and its status is 404 if nothing is there."""
        reply = await self.request("GET", path, params=params, allow=[HTTPStatus.NOT_FOUND], wait=wait)
        # Only Consul sends this header. Without the check, any other server's 404 would be taken for "no keys".
        if not re.fullmatch("[0-9]{1,20}", reply.headers.get(INDEX_HEADER, "")):
            raise self.foreign(reply)
        return reply

    async def exchange(self, request: httpx2.Request) -> httpx2.Response:
        """A request that a rate limit turns away was not carried out, so even a write is sent again."""
        waited = 0.0
        for pause in _LIMITED_PAUSES:
            reply = await super().exchange(request)
            waited += pause
            if not _is_rate_limited(reply) or waited > self.timeout:
                return reply
            await asyncio.sleep(pause)
        return await super().exchange(request)

    def explain(self, reply: httpx2.Response) -> str:
        said = " ".join(printable(reply.text).split()).rstrip(".")
        token = self.headers.get(_TOKEN_HEADER)
        if token:
            said = said.replace(token, "***")
        if said:
            said += "."
        advice = _ADVICE.get(reply.status_code, "")
        return f"{said} {advice}".strip()

    def succeeded(self, reply: httpx2.Response) -> bool:
        """Whether a write took effect. Only the body tells, as a failed compare-and-set has the status 200 too."""
        with self.reading(reply) as answer:
            if not isinstance(answer, bool):
                raise TypeError
            return answer


def _is_rate_limited(reply: httpx2.Response) -> bool:
    """A limit on what only the leader can do has the status 503, which other failures have too."""
    if reply.status_code == HTTPStatus.SERVICE_UNAVAILABLE:
        return "rate limit exceeded" in reply.text
    return reply.status_code == HTTPStatus.TOO_MANY_REQUESTS


def _agent_address(given: str | None, tls_given: bool) -> Address:
    text = given or variable("CONSUL_HTTP_ADDR") or DEFAULT_HOST
    address = parse_address(text, "Consul address", DEFAULT_PORT, tls_given)
    if _boolean_variable("CONSUL_HTTP_SSL", default=False) and not address.is_socket:
        address = Address(address.target, address.url.replace("http://", "https://", 1))
    check_tls(address, tls_given)
    return address


def _boolean_variable(name: str, *, default: bool) -> bool:
    given = variable(name)
    if given is None:
        return default
    try:
        return values.boolean(_GO_BOOLEANS.get(given.lower(), given))
    except ValueError:
        raise SettingsError(f"{name} must be true or false.") from None


def _basic_authorization(login: str) -> str:
    """The header's value for `user` or `user:password`."""
    if ":" not in login:
        login += ":"
    return "Basic " + base64.b64encode(os.fsencode(login)).decode()


def _choose_token(token: str | None, file: Path | None) -> str:
    """The token from the arguments or else the variables, fit to be a header. It is empty if there is none."""
    if token and file:
        raise SettingsError("Both a Consul token and a token file were given. Give one.")
    if not token and not file:
        token = variable("CONSUL_HTTP_TOKEN")
        file = variable("CONSUL_HTTP_TOKEN_FILE")
    if file:
        # If both variables are set, a file that is not empty wins, as it does in Consul's own client.
        token = _read_token_file(file) or token
    token = (token or "").strip()
    if len(token) > MAX_TOKEN or not (token.isascii() and token.isprintable()):
        raise SettingsError("The Consul token must be one line of ASCII: the SecretID, and nothing else.")
    return token


def _read_token_file(file: Path) -> str:
    """The file's text, stripped. It is cut one character past MAX_TOKEN, so that the caller sees if it is too long."""
    try:
        with open(local_path(os.fspath(file)), "rb") as opened:
            data = opened.read(_MAX_TOKEN_BYTES)
    except OSError as error:
        # The path is not shown, because it may be the token itself, given in the wrong place.
        raise SettingsError(
            f"Cannot read the Consul token file: {error.strerror}. Check --token-file or CONSUL_HTTP_TOKEN_FILE."
        ) from None
    text = webencodings.decode(data, "utf-8", "replace")[0]
    return text[: MAX_TOKEN + 1].strip()
