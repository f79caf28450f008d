"""The forwards of one tunnel."""

import asyncio
import logging
from collections.abc import Iterator

from tunnelkit.errors import SettingsError, TunnelError, tunnel_closed
from tunnelkit.forward.base import Forward, Resources
from tunnelkit.forward.local import LocalForward
from tunnelkit.forward.reverse import ReverseForward
from tunnelkit.forward.reverse_proxy import ReverseProxy
from tunnelkit.model.addresses import ForwardSpec, named
from tunnelkit.relay.counters import Counters
from tunnelkit.ssh.link import Link

log = logging.getLogger(__name__)


class ForwardSet:
    """Owns the forwards by name, in the order that they were added, and the counts of those that have gone."""

    def __init__(self, resources: Resources) -> None:
        self._resources = resources
        self._by_name: dict[str, Forward] = {}
        self._removed = Counters()
        self.changing = asyncio.Lock()
        """Held from `make` until `admit`, as a name is taken only once its listener is bound."""
        self._is_stopped = False
        self.dispensable = 0
        """How many more may fail at the start without failing the tunnel."""

    def __iter__(self) -> Iterator[Forward]:
        return iter(list(self._by_name.values()))

    def get(self, name: str) -> Forward | None:
        return self._by_name.get(name)

    @property
    def counters(self) -> list[Counters]:
        return [self._removed, *(forward.counters for forward in self)]

    @property
    def waiting(self) -> list[Forward]:
        """Those that are not set up on any live link."""
        return [forward for forward in self if not forward.is_set_up]

    async def bind(self, spec: ForwardSpec, remembered_port: int = 0) -> Forward:
        """Add a forward, with a name of its own if it has none. If this raises, nothing was added."""
        async with self.changing:
            (spec,) = named([spec], self._by_name)
            forward = await self.make(spec, remembered_port)
            self.admit(forward)
        return forward

    async def make(self, spec: ForwardSpec, remembered_port: int) -> Forward:
        """A forward that is bound, and is not one of ours yet."""
        if spec.kind == "reverse" and self._resources.settings.on_demand:
            raise SettingsError(
                "on_demand cannot go with a reverse forward: with no link, the gateway has no port for a client to "
                "come to. Give that forward a tunnel of its own."
            )
        forward = _class_for(spec)(spec, self._resources)
        await forward.bind(remembered_port)
        return forward

    def admit(self, forward: Forward) -> None:
        if self._is_stopped:
            forward.stop_listening()
            raise tunnel_closed()
        self._by_name[forward.name] = forward

    def drop(self, forward: Forward) -> None:
        """Stop a forward at once, resetting its clients."""
        forward.stop_listening()
        forward.reset_clients()
        if self.get(forward.name) is forward:
            del self._by_name[forward.name]
            self._removed.add(forward.counters)
            self._removed.connections = 0

    async def set_up(self, link: Link, patient: bool) -> None:
        """Set up each that is waiting. A failure is raised or, if `patient`, left in its forward and logged once."""
        for forward in self.waiting:
            known = forward.problem
            try:
                await forward.set_up(link)
            except TunnelError as error:
                if not patient:
                    self.do_without(error)
                    self.drop(forward)
                elif str(error) != str(known):
                    log.warning("%s Trying again.", error)

    def do_without(self, error: TunnelError) -> None:
        """Warn of a forward that failed, or raise its error if it is not `dispensable`."""
        if self.dispensable <= 0:
            raise error
        self.dispensable -= 1
        log.warning("%s Going on without it; ExitOnForwardFailure=yes would stop here.", error)

    def stop_listening(self, serve_waiting: bool = False) -> None:
        """No forward can be added after this."""
        self._is_stopped = True
        for forward in self:
            forward.stop_listening(serve_waiting)


def _class_for(spec: ForwardSpec) -> type[Forward]:
    if spec.kind != "reverse":
        return LocalForward
    return ReverseProxy if spec.target is None else ReverseForward
