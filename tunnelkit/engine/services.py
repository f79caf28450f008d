"""The services that a tunnel's `consul://` targets follow."""

import importlib
import weakref
from collections import deque

from tunnelkit.config.settings import TunnelSettings
from tunnelkit.forward.instances import Instances
from tunnelkit.links.pool import LinkPool
from tunnelkit.model.addresses import Service
from tunnelkit.relay.opener import Opener
from tunnelkit.runtime.tasks import TaskScope
from tunnelkit.runtime.threads import in_thread

MAX_KEPT = 32
"""Services that stay watched for `connect`, which has no forward to hold them. Each takes a connection to Consul."""


class Services:
    """Owns one watch for each service that a forward holds, or that was asked for lately."""

    def __init__(self, settings: TunnelSettings, opener: Opener, pool: LinkPool, tasks: TaskScope) -> None:
        self._settings = settings
        self._opener = opener
        self._pool = pool
        self._tasks = tasks
        self._followed: weakref.WeakValueDictionary[Service, Instances] = weakref.WeakValueDictionary()
        self._kept: deque[Instances] = deque(maxlen=MAX_KEPT)

    async def follow(self, service: Service) -> Instances:
        """Raises SettingsError."""
        if service not in self._followed:
            await in_thread(importlib.import_module, "tunnelkit.discovery.watch")
        return self._followed.get(service) or self._start(service)

    async def follow_and_keep(self, service: Service) -> Instances:
        instances = await self.follow(service)
        if instances not in self._kept:
            self._kept.append(instances)
        return instances

    def go_stale(self) -> None:
        """Nothing is watched while the tunnel is idle, so the next client waits for a new answer."""
        for instances in self._followed.values():
            instances.is_awaited = True

    def _start(self, service: Service) -> Instances:
        from tunnelkit.discovery.watch import Watch

        instances = Instances(service, self._opener, self._pool, self._settings.target_timeout)
        self._tasks.spawn(Watch(instances, self._settings.consul_addr, self._opener, self._pool).run)
        self._followed[service] = instances
        return instances
