"""The Consul client."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

import httpx2

from tunnelkit.config.options import Path
from tunnelkit.consul.api import API
from tunnelkit.consul.config import Config
from tunnelkit.consul.keys import in_url
from tunnelkit.consul.kv import KV
from tunnelkit.http.service import DEFAULT_TIMEOUT, Params

if TYPE_CHECKING:
    from tunnelkit import Tunnel


@dataclass(frozen=True)
class Instance:
    id: str
    service: str
    node: str
    address: str
    """The service's own or, if it has none, its node's."""
    port: int
    tags: list[str]
    meta: Mapping[str, str]


class Consul:
    """A Consul agent, at an address as the gateway sees it: `host:port`, or an http, https or unix URL.

    What is not given comes from the CONSUL_* variables. `timeout` is how long the agent may stay silent.
    Calls raise ConsulError, the tunnel's own errors, or SettingsError for input that is refused before it is sent.
    """

    def __init__(
        self,
        tunnel: "Tunnel",
        address: str | None = None,
        *,
        token: str | None = None,
        token_file: Path | None = None,
        datacenter: str | None = None,
        ca_file: Path | None = None,
        cert_file: Path | None = None,
        key_file: Path | None = None,
        server_name: str | None = None,
        verify: bool | None = None,
        timeout: float = DEFAULT_TIMEOUT,
    ) -> None:
        self._api = API(
            tunnel, address, token, token_file, datacenter, ca_file, cert_file, key_file, server_name, verify, timeout
        )
        self.kv, self.config = KV(self._api), Config(self._api)

    def __repr__(self) -> str:
        return f"<Consul {self._api.address.target}>"

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        await self.aclose()

    async def aclose(self) -> None:
        """Close the connections. The tunnel stays open."""
        await self._api.aclose()

    async def instances(self, service: str, *, tags: Sequence[str] = ()) -> list[Instance]:
        """The instances whose checks all pass, and that have all of `tags`. An unknown service has none."""
        reply = await self._api.request(
            "GET",
            f"/v1/health/service/{in_url(service, 'service name')}",
            params={"passing": "true", "tag": [tags] if isinstance(tags, str) else list(tags)},
        )
        with self._api.reading(reply) as found:
            return [
                Instance(
                    own["ID"],
                    own["Service"],
                    node["Node"],
                    own.get("Address") or node["Address"],
                    own.get("Port", 0),
                    own.get("Tags") or [],
                    own.get("Meta") or {},
                )
                for own, node in ((item["Service"], item["Node"]) for item in found)
            ]

    async def request(
        self, method: str, path: str, *, params: Params | None = None, json: object = None, content: bytes | None = None
    ) -> httpx2.Response:
        """Any other call, such as `GET /v1/catalog/nodes`. A status other than 2xx raises ConsulError."""
        return await self._api.request(method, path, params=params, json=json, content=content)
