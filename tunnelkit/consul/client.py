"""The `Consul` class, which is the entry point of the adapter."""

from collections.abc import Sequence
from urllib.parse import quote

from tunnelkit.api.tunnel import Tunnel
from tunnelkit.config.options import Path
from tunnelkit.consul.config import Config
from tunnelkit.consul.keys import checked
from tunnelkit.consul.kv import KV
from tunnelkit.discovery.consul_api import ConsulAPI
from tunnelkit.discovery.health import Instance, instance_from_json
from tunnelkit.http.rest import DEFAULT_TIMEOUT, Adapter, Params


class Consul(Adapter):
    """A Consul agent, at an address as the gateway sees it: `host:port`, or an http, https or unix URL.

    It owns up to 70 connections to the agent, which `kv` and `config` share, but not the tunnel. Use it with
    `async with`, or call `aclose`.

    What is not given comes from the CONSUL_* variables. `timeout` is how long the agent may stay silent.
    Calls raise ConsulError, the tunnel's own errors, or SettingsError for input that is refused before it is sent.
    """

    def __init__(
        self,
        tunnel: Tunnel,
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
        self._api: ConsulAPI = ConsulAPI(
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
            max_connections=70,
        )
        self.kv = KV(self._api, tunnel)
        self.config = Config(self._api)

    async def services(self) -> dict[str, list[str]]:
        """Return the name of each service in the catalog, healthy or not, with the tags of all its instances."""
        with self._api.reading(await self._api.request("GET", "/v1/catalog/services")) as catalog:
            return {name: sorted(tags or ()) for name, tags in sorted(catalog.items())}

    async def instances(self, service: str, *, tags: Sequence[str] = ()) -> list[Instance]:
        """Return the instances whose checks all pass, and that have all of `tags`. An unknown service has none."""
        path = f"/v1/health/service/{quote(checked(service, 'service name'))}"
        # A string is a sequence too, and would be taken for one tag a letter.
        params: Params = {"passing": "true", "tag": tags if isinstance(tags, str) else list(tags)}
        with self._api.reading(await self._api.request("GET", path, params=params)) as items:
            return [instance_from_json(item) for item in items]
