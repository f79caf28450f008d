"""Consul's HTTP conventions, and its client settings from arguments or the CONSUL_* variables."""

import base64
import logging
import os
from typing import TYPE_CHECKING

import httpx2

from tunnelkit.config import values
from tunnelkit.config.addresses import local_path
from tunnelkit.config.options import Path
from tunnelkit.config.secrets import printable
from tunnelkit.errors import ConsulError, SettingsError
from tunnelkit.http import Transport
from tunnelkit.http.service import Address, Service, check_tls, parse_address, variable

if TYPE_CHECKING:
    from tunnelkit import Tunnel

log = logging.getLogger("tunnelkit.consul")

MAX_TOKEN = 8192
_ADVICE = {
    403: "Give a token that may do this, in CONSUL_HTTP_TOKEN or CONSUL_HTTP_TOKEN_FILE.",
    413: "Make the value smaller, or raise the agent's limit.",
    429: "Everyone behind a gateway shares its address, and so the agent's limits. Try again later.",
}


class API(Service):
    name, prefix, error = "Consul", "/v1", ConsulError

    def __init__(
        self,
        tunnel: "Tunnel",
        address: str | None,
        token: str | None,
        token_file: Path | None,
        datacenter: str | None,
        ca_file: Path | None,
        cert_file: Path | None,
        key_file: Path | None,
        server_name: str | None,
        verify: bool | None,
        timeout: float,
    ) -> None:
        tls_given = bool(ca_file or cert_file or key_file or server_name)
        place = parse_address(address or variable("CONSUL_HTTP_ADDR") or "127.0.0.1", "Consul address", 8500, tls_given)
        if _switch("CONSUL_HTTP_SSL", False) and not place.target.startswith("/"):
            place = Address(place.target, place.url.replace("http://", "https://", 1))
        check_tls(place, tls_given)
        if place.url.startswith("https:"):
            verify = _switch("CONSUL_HTTP_SSL_VERIFY", True) if verify is None else verify
            if not verify:
                log.warning("The certificate of Consul at %s is not checked.", place.target)
            transport = Transport(
                tunnel,
                place.target,
                ca_file=ca_file or variable("CONSUL_CACERT") or variable("CONSUL_CAPATH"),
                cert_file=cert_file or variable("CONSUL_CLIENT_CERT"),
                key_file=key_file or variable("CONSUL_CLIENT_KEY"),
                server_name=server_name or variable("CONSUL_TLS_SERVER_NAME"),
                verify=verify,
            )
        else:
            transport = Transport(tunnel, place.target)
        super().__init__(transport, place, timeout)
        self.tunnel = tunnel

        if token := _token(token, token_file):
            self.headers["X-Consul-Token"] = token
        if login := variable("CONSUL_HTTP_AUTH"):
            pair = os.fsencode(login if ":" in login else login + ":")
            self.headers["Authorization"] = "Basic " + base64.b64encode(pair).decode()
        scope = {
            "dc": datacenter or variable("CONSUL_DATACENTER"),
            "ns": variable("CONSUL_NAMESPACE"),
            "partition": variable("CONSUL_PARTITION"),
        }
        self.params = {name: value for name, value in scope.items() if value}

    def explain(self, reply: httpx2.Response) -> str:
        said = " ".join(printable(reply.text).split()).rstrip(".")
        if token := self.headers.get("X-Consul-Token"):
            said = said.replace(token, "***")
        return f"{said + '.' if said else ''} {_ADVICE.get(reply.status_code, '')}".strip()

    def succeeded(self, reply: httpx2.Response) -> bool:
        """A write's answer. A failed compare-and-set is 200 too."""
        with self.reading(reply) as answer:
            if not isinstance(answer, bool):
                raise TypeError
            return answer


def _switch(name: str, default: bool) -> bool:
    given = variable(name)
    try:
        return default if given is None else values.boolean({"t": "1", "f": "0"}.get(given.lower(), given))
    except ValueError:
        raise SettingsError(f"{name} must be true or false.") from None


def _token(token: str | None, file: Path | None) -> str:
    if token and file:
        raise SettingsError("Both a Consul token and a token file were given. Give one.")
    if not token and not file:  # as in Consul's own client, the file wins
        token, file = variable("CONSUL_HTTP_TOKEN"), variable("CONSUL_HTTP_TOKEN_FILE")
    if file:
        try:
            with open(local_path(os.fspath(file)), encoding="utf-8-sig", errors="replace") as opened:
                token = opened.read(MAX_TOKEN + 1).strip() or token
        except OSError as error:  # the path is not shown: it may be the token, in the wrong place
            raise SettingsError(
                f"Cannot read the Consul token file: {error.strerror}. Check --token-file or CONSUL_HTTP_TOKEN_FILE."
            ) from None
    token = (token or "").strip()
    if len(token) > MAX_TOKEN or not (token.isascii() and token.isprintable()):
        raise SettingsError("The Consul token must be one line of ASCII: the SecretID, and nothing else.")
    return token
