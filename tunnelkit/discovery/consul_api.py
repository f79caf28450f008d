"""The client for a Consul agent: its settings, from arguments or the CONSUL_* variables, and its HTTP conventions."""

import asyncio
import base64
import logging
import os
import re

import httpx2
import webencodings

from tunnelkit.config import values
from tunnelkit.config.options import Path
from tunnelkit.config.state_folder import remembered_ports
from tunnelkit.errors import ConsulError, SettingsError
from tunnelkit.http.backend import StreamSource
from tunnelkit.http.rest import Params, RestAPI, parse_address, variable
from tunnelkit.http.transport import Transport
from tunnelkit.model.addresses import local_path
from tunnelkit.model.secrets import printable

log = logging.getLogger("tunnelkit.consul")

MAX_TOKEN = 8192
"""The longest token, in characters. A SecretID has 36, so anything longer than this is the wrong file."""

INDEX_HEADER = "X-Consul-Index"
"""The header of a reply that gives the index from which a blocking query waits."""

_TOKEN_HEADER = "X-Consul-Token"

_RATE_LIMIT_PAUSES = (0.1, 0.2, 0.4, 0.8, 1.6, 3.2)
"""Seconds before each new try of a request that met a rate limit. Consul's limits refill within a second."""

_ADVICE: dict[int, str] = {
    httpx2.codes.FORBIDDEN: "Give a token that may do this, in CONSUL_HTTP_TOKEN or CONSUL_HTTP_TOKEN_FILE.",
    httpx2.codes.CONTENT_TOO_LARGE: "Make the value smaller, or raise the agent's limit.",
    httpx2.codes.TOO_MANY_REQUESTS: (
        "Everyone behind a gateway shares its address, and so the agent's limits. Try again later."
    ),
}


class ConsulAPI(RestAPI):
    """The transport to one Consul agent, with the credentials and the scope that go with every request.

    The arguments are those of `tunnelkit.consul.Consul`, and one that cannot be used raises SettingsError.
    `max_connections` should be well under the 200 that an agent takes from one address by default.
    """

    name = "Consul"
    prefix = "/v1"
    error = ConsulError

    def __init__(
        self,
        tunnel: StreamSource,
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
        max_connections: int,
    ) -> None:
        agent = parse_address(
            address or _address_variable() or "127.0.0.1",
            "Consul address",
            default_port=8500,
            tls_given=bool(ca_file or cert_file or key_file or server_name),
            force_tls=_boolean_variable("CONSUL_HTTP_SSL", default=False),
        )
        if verify is None and agent.uses_tls:
            verify = _boolean_variable("CONSUL_HTTP_SSL_VERIFY", default=True)
        if agent.uses_tls and not verify:
            log.warning("The certificate of Consul at %s is not checked.", agent.target)
        transport = Transport(
            tunnel,
            agent.target,
            ca_file=ca_file or agent.tls_variable("CONSUL_CACERT") or agent.tls_variable("CONSUL_CAPATH"),
            cert_file=cert_file or agent.tls_variable("CONSUL_CLIENT_CERT"),
            key_file=key_file or agent.tls_variable("CONSUL_CLIENT_KEY"),
            server_name=server_name or agent.tls_variable("CONSUL_TLS_SERVER_NAME"),
            verify=verify or not agent.uses_tls,
            max_connections=max_connections,
        )
        super().__init__(transport, agent, timeout)

        if token := _choose_token(token, token_file):
            self.headers[_TOKEN_HEADER] = token
        if login := variable("CONSUL_HTTP_AUTH"):
            user_and_password = os.fsencode(login if ":" in login else f"{login}:")
            self.headers["Authorization"] = f"Basic {base64.b64encode(user_and_password).decode()}"
        scope = {
            "dc": datacenter or variable("CONSUL_DATACENTER"),
            "ns": variable("CONSUL_NAMESPACE"),
            "partition": variable("CONSUL_PARTITION"),
        }
        self.params = {name: value for name, value in scope.items() if value}

    async def query(self, path: str, params: Params, wait: float = 0) -> httpx2.Response:
        """Read an endpoint that can be watched. The reply has an index, and its status is 404 if nothing is there."""
        reply = await self.request("GET", path, params=params, allow=[httpx2.codes.NOT_FOUND], wait=wait)
        # Only Consul sends this header. Without the check, any other server's 404 would be taken for "no keys".
        if not re.fullmatch("[0-9]{1,20}", reply.headers.get(INDEX_HEADER, "")):
            raise self.foreign(reply)
        return reply

    async def exchange(self, request: httpx2.Request) -> httpx2.Response:
        """Send a request, and again if a rate limit turns it away. Even a write has then not been carried out."""
        waited = 0.0
        for pause in _RATE_LIMIT_PAUSES:
            reply = await super().exchange(request)
            waited += pause
            if not _is_rate_limited(reply) or waited > self.timeout:
                return reply
            await asyncio.sleep(pause)
        return await super().exchange(request)

    def explain(self, reply: httpx2.Response) -> str:
        """Return Consul's words without the token, which it may quote, and our advice for this status."""
        said = reply.text.replace(self.headers.get(_TOKEN_HEADER, "***"), "***")
        said = " ".join(printable(said).split()).rstrip(".")
        return f"{said and said + '.'} {_ADVICE.get(reply.status_code, '')}".strip()

    def succeeded(self, reply: httpx2.Response) -> bool:
        """Whether a write took effect. Only the body tells, as a failed compare-and-set has the status 200 too."""
        if reply.text.strip() not in ("true", "false"):
            raise self.foreign(reply)
        return "true" in reply.text


def _is_rate_limited(reply: httpx2.Response) -> bool:
    # A limit on what only the leader can do has the status 503, which other failures have too.
    is_leaders_limit = reply.status_code == httpx2.codes.SERVICE_UNAVAILABLE and "rate limit exceeded" in reply.text
    return is_leaders_limit or reply.status_code == httpx2.codes.TOO_MANY_REQUESTS


def _address_variable() -> str | None:
    """Return CONSUL_HTTP_ADDR, unless it is the way into a tunnel: on the gateway, that port is something else."""
    address = variable("CONSUL_HTTP_ADDR")
    local = re.search(r"(?:^|/)(?:localhost|127\.[0-9.]+|\[::1\]):([0-9]{1,5})\b", address or "")
    if local and int(local[1]) in remembered_ports():
        raise SettingsError(
            f"CONSUL_HTTP_ADDR points at port {local[1]} of a tunnel on this machine, as after `tunnelkit env`. "
            "Unset it, or give Consul's address as the gateway sees it."
        )
    return address


def _boolean_variable(name: str, *, default: bool) -> bool:
    given = variable(name) or str(default)
    try:
        # Consul's own client reads its variables with Go's parser, which also takes these two letters.
        return values.boolean({"t": "1", "f": "0"}.get(given.lower(), given))
    except ValueError:
        raise SettingsError(f"{name} must be true or false.") from None


def _choose_token(token: str | None, file: Path | None) -> str:
    """Return the token from the arguments or else the variables, fit to be a header. It is empty if there is none."""
    if token and file:
        raise SettingsError("Both a Consul token and a token file were given. Give one.")
    if not token and not file:
        token, file = variable("CONSUL_HTTP_TOKEN"), variable("CONSUL_HTTP_TOKEN_FILE")
    # If both variables are set, a file that is not empty wins, as it does in Consul's own client.
    token = (file and _read_token_file(file)) or (token or "").strip()
    if len(token) > MAX_TOKEN or not (token.isascii() and token.isprintable()):
        raise SettingsError("The Consul token must be one line of ASCII: the SecretID, and nothing else.")
    return token


def _read_token_file(file: Path) -> str:
    try:
        with open(local_path(os.fspath(file)), "rb") as opened:
            # In any encoding, this many bytes are enough to show that a token is too long.
            return webencodings.decode(opened.read(4 * MAX_TOKEN), "utf-8", "replace")[0].strip()
    except OSError as error:
        # The path is not shown, because it may be the token itself, given in the wrong place.
        raise SettingsError(
            f"Cannot read the Consul token file: {error.strerror}. Check --token-file or CONSUL_HTTP_TOKEN_FILE."
        ) from None
