"""Forwards that listen on this machine."""

import socket
from dataclasses import replace

from tunnelkit.forward.base import BaseForward, Resources
from tunnelkit.forward.instances import Instances, ServiceTarget
from tunnelkit.forward.listener import Listener
from tunnelkit.forward.proxy import ProxyTargets
from tunnelkit.forward.targets import FixedTarget, TargetSource
from tunnelkit.model.addresses import ForwardSpec, Service
from tunnelkit.model.status import ForwardStatus
from tunnelkit.ssh.link import Link


class LocalForward(BaseForward):
    """A forward that listens on this machine. Its listener needs no link, which is how the port outlives them all."""

    _targets: TargetSource
    """Where clients are led. `bind` sets this."""

    def __init__(self, spec: ForwardSpec, resources: Resources) -> None:
        super().__init__(spec, resources)
        self._listener = Listener(resources.admission, resources.settings.allow, self.counters, self._on_client)
        self._instances: Instances | None = None

    @property
    def needs_set_up(self) -> bool:
        return self._resources.settings.check or (self._instances is not None and self._instances.is_awaited)

    def status(self) -> ForwardStatus:
        healthy = None if self._instances is None else [str(instance) for instance in self._instances.healthy]
        return replace(super().status(), instances=healthy)

    async def bind(self, remembered_port: int) -> None:
        self._targets = await self._find_targets()
        where = self.spec.listen
        if not where.path and not where.host:
            where = replace(where, host=self._resources.settings.bind)
        self.listening_on = await self._listener.bind(where, remembered_port, self._resources.socket_rules())

    def stop_listening(self, serve_waiting: bool = False) -> None:
        self._listener.close(serve_waiting)

    async def listen_again(self) -> None:
        await self.bind(self.listening_on.port)

    async def wait_until_free(self) -> None:
        """Return at once, because a local port is free as soon as its socket is closed."""

    async def _set_up_on(self, link: Link) -> None:
        if self._resources.settings.check:
            await self._targets.check(link)
        elif self._instances is not None:
            await self._instances.wait_for_answer()

    async def _find_targets(self) -> TargetSource:
        target = self.spec.target
        if target is None:
            return ProxyTargets(self.spec.private, self._resources, self.counters)
        if isinstance(target, Service):
            self._instances = await self._resources.follow(target)
            return ServiceTarget(self._instances, self.counters)
        return FixedTarget(target, self._resources.opener, self.counters)

    def _on_client(self, client: socket.socket) -> None:
        self._resources.admission.take()
        self._serve(client, self._targets.open_for)
