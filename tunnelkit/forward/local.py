"""Forwards that listen on this machine."""

import socket
from dataclasses import replace

from tunnelkit.forward import socks
from tunnelkit.forward.base import Forward, Resources
from tunnelkit.forward.listener import Listener
from tunnelkit.forward.targets import FixedTarget, ProxyTargets, TargetSource
from tunnelkit.model.addresses import ForwardSpec
from tunnelkit.ssh.link import Link


class LocalForward(Forward):
    """Its listener has nothing to do with any link, which is how the port outlives them."""

    def __init__(self, spec: ForwardSpec, resources: Resources) -> None:
        super().__init__(spec, resources)
        self._listener = Listener(resources.admission, resources.settings.allow, self.counters, self._on_client)
        self._targets: TargetSource
        if spec.target is None:
            self._targets = ProxyTargets(socks.read_request, resources.opener, self.counters)
        else:
            self._targets = FixedTarget(spec.target, resources.opener, self.counters)

    @property
    def needs_set_up(self) -> bool:
        return self._resources.settings.check

    async def bind(self, remembered_port: int) -> None:
        where = self.spec.listen
        if not where.path and not where.host:
            where = replace(where, host=self._resources.settings.bind)
        self.listening_on = await self._listener.bind(where, remembered_port)

    def stop_listening(self, serve_waiting: bool = False) -> None:
        self._listener.close(serve_waiting)

    async def wait_until_free(self) -> None:
        """It is free at once."""

    async def _set_up_on(self, link: Link) -> None:
        await self._targets.check(link)

    def _on_client(self, client: socket.socket) -> None:
        self._resources.admission.take()
        self._serve(client, self._targets.open_for)
