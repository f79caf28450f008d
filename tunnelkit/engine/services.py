"""The Consul services that a tunnel's `consul://` targets follow."""

import importlib
from collections import deque
from typing import TYPE_CHECKING

from tunnelkit.config.settings import TunnelSettings
from tunnelkit.forward.instances import Instances
from tunnelkit.links.pool import LinkPool
from tunnelkit.model.addresses import Service
from tunnelkit.relay.opener import Opener
from tunnelkit.runtime.tasks import TaskScope
from tunnelkit.runtime.threads import in_thread

if TYPE_CHECKING:
    from tunnelkit.discovery.catalog import Catalog

MAX_KEPT = 32
"""How many services stay watched after a `connect`, which has no forward to keep them in use."""


class Services:
    """Hands out one `Instances` for each service, and starts the tunnel's Consul client when the first is needed.

    The client runs as a job of `tasks`, so it ends with the tunnel, and a crash in it fails the tunnel.
    """

    def __init__(self, settings: TunnelSettings, opener: Opener, pool: LinkPool, tasks: TaskScope) -> None:
        self._settings = settings
        self._opener = opener
        self._pool = pool
        self._tasks = tasks
        self._catalog: Catalog | None = None
        self._kept: deque[Instances] = deque(maxlen=MAX_KEPT)

    async def follow(self, service: Service) -> Instances:
        """Return the service's instances, which are kept up to date while the caller holds them.

        Raises SettingsError for bad Consul settings.
        """
        catalog = self._catalog or await self._start_catalog()
        instances = catalog.followed.get(service)
        if instances is None:
            instances = Instances(service, self._opener, self._pool, self._settings.target_timeout)
            catalog.add(instances)
        return instances

    async def follow_and_keep(self, service: Service) -> Instances:
        """As `follow`, for a caller that soon lets go of the result but may well ask for it again."""
        instances = await self.follow(service)
        if instances not in self._kept:
            self._kept.append(instances)
        return instances

    async def _start_catalog(self) -> "Catalog":
        # Most tunnels never need httpx2, which is slow to import. The thread keeps the import from stalling relays.
        module = await in_thread(importlib.import_module, "tunnelkit.discovery.catalog")
        if self._catalog is None:  # Another caller may have got here during the import.
            self._catalog = module.Catalog(self._settings.consul_addr, self._opener, self._pool)
            self._tasks.spawn(self._catalog.run)
        return self._catalog
