"""The Consul client."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import httpx2

from tunnelkit.config.options import Path
from tunnelkit.consul.config import Config
from tunnelkit.consul.keys import in_url
from tunnelkit.consul.kv import KV
from tunnelkit.discovery.consul_api import ConsulAPI
from tunnelkit.discovery.health import Instance, instance_from_json
from tunnelkit.http.service import DEFAULT_TIMEOUT, Client, Params

if TYPE_CHECKING:
    from tunnelkit.api.tunnel import Tunnel


class Consul(Client):
    """A Consul agent, at an address as the gateway sees it: `host:port`, or an http, https or unix URL.

    It owns its connections to the agent, which `kv` and `config` share, but not the tunnel.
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
        self._api = ConsulAPI(
            tunnel,
            address,
            token=token,
            token_file=token_file,
            datacenter=datacenter,
            ca_file=ca_file,
            cert_file=cert_file,
            key_file=key_file,
            server_name=server_name,
            verify=verify,
            timeout=timeout,
        )
        super().__init__(self._api)
        self.kv = KV(self._api, tunnel)
        self.config = Config(self._api)

    def __repr__(self) -> str:
        return f"<Consul {self._api.address.target}>"

    async def services(self) -> dict[str, list[str]]:
        """The name of each service in the catalog, healthy or not, with the tags of all its instances."""
        reply = await self._api.request("GET", "/v1/catalog/services")
        with self._api.reading(reply) as catalog:
            return {name: sorted(tags or ()) for name, tags in sorted(catalog.items())}

    async def instances(self, service: str, *, tags: Sequence[str] = ()) -> list[Instance]:
        """The instances whose checks all pass, and that have all of `tags`. An unknown service has none."""
        path = f"/v1/health/service/{in_url(service, 'service name')}"
        if isinstance(tags, str):
            # A string is a sequence too, and would be taken for one tag a letter.
            tags = [tags]
        reply = await self._api.request("GET", path, params={"passing": "true", "tag": list(tags)})
        with self._api.reading(reply) as items:
            return [instance_from_json(item) for item in items]

    async def request(
        self, method: str, path: str, *, params: Params | None = None, json: object = None, content: bytes | None = None
    ) -> httpx2.Response:
        """Any other call, such as `GET /v1/catalog/nodes`. A status other than 2xx raises ConsulError."""
        return await self._api.request(method, path, params=params, json=json, content=content)
