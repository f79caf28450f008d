"""The forwards of one tunnel: binding them, keeping them set up on its links, and removing them."""

import logging
import math
from collections.abc import Callable, Iterator, Sequence

import anyio

from tunnelkit.engine.ending import Ending
from tunnelkit.errors import ListenError, SettingsError, TunnelError, tunnel_closed
from tunnelkit.forward.base import BaseForward, Resources
from tunnelkit.forward.local import LocalForward
from tunnelkit.forward.reverse import ReverseForward
from tunnelkit.forward.reverse_proxy import ReverseProxy
from tunnelkit.links.pool import LinkPool
from tunnelkit.model.addresses import ForwardSpec
from tunnelkit.relay.counters import Counters
from tunnelkit.runtime.tasks import Notifier
from tunnelkit.ssh.link import Link

log = logging.getLogger(__name__)

SET_UP_RETRY = 1.0


class ForwardSet:
    """A tunnel's forwards by name, in the order that they were added, and the counts of those that have gone.

    `changes` is notified when a forward comes, goes or is set up. Its owner notifies it when the links change.
    """

    def __init__(self, resources: Resources, pool: LinkPool, changes: Notifier) -> None:
        self.changes = changes
        self.reserved: set[str] = set()
        """The names of forwards that are being added, and are not in the set yet."""
        self.is_stopped = False
        self.dispensable = 0
        """How many more forwards may fail at the start without failing the tunnel."""
        self.free_ports: Callable[[], None] = lambda: None
        """Called when the gateway will not listen, in case one of the tunnel's own lost links holds the port."""
        self._resources = resources
        self._pool = pool
        self._by_name: dict[str, BaseForward] = {}
        self._removed = Counters()

    def __iter__(self) -> Iterator[BaseForward]:
        return iter(list(self._by_name.values()))

    def get(self, name: str) -> BaseForward | None:
        return self._by_name.get(name)

    @property
    def counters(self) -> list[Counters]:
        return [self._removed, *(forward.counters for forward in self)]

    @property
    def waiting(self) -> list[BaseForward]:
        """The forwards that are not set up on any live link."""
        return [forward for forward in self if not forward.is_set_up]

    async def make(self, spec: ForwardSpec, remembered_port: int) -> BaseForward:
        """Return a bound forward, which the caller must `admit` or `drop`. Raises ListenError or SettingsError."""
        if spec.kind == "reverse" and self._resources.settings.on_demand:
            raise SettingsError(
                "on_demand cannot go with a reverse forward: with no link, the gateway has no port for a client to "
                "come to. Give that forward a tunnel of its own."
            )
        forward = _class_for(spec)(spec, self._resources)
        await forward.bind(remembered_port)
        return forward

    def admit(self, forward: BaseForward) -> None:
        """Add a forward that `make` gave. If the tunnel is closing, drop it and raise GatewayError."""
        if self.is_stopped:
            self.drop(forward)
            raise tunnel_closed()
        self._by_name[forward.name] = forward
        self.changes.notify()

    def drop(self, forward: BaseForward) -> None:
        """Stop a forward at once, resetting its clients."""
        forward.stop_listening()
        forward.reset_clients()
        if self.get(forward.name) is forward:
            del self._by_name[forward.name]
            self._removed.add(forward.counters)
            self._removed.connections = 0
            self.changes.notify()

    async def remove(self, forwards: Sequence[BaseForward], seconds: float) -> None:
        """Stop forwards once their uploads are delivered, or after `seconds`. Then raises UndeliveredError, if due."""
        for forward in forwards:
            forward.stop_listening(serve_waiting=True)
        ending = Ending(forwards, self._resources.opener, self._pool)
        try:
            await ending.run(seconds)
            loss = ending.loss
        finally:
            for forward in forwards:
                self.drop(forward)
        for forward in forwards:
            await forward.wait_until_free()
        if loss is not None:
            raise loss

    async def set_up(self, forward: BaseForward) -> None:
        """Set a new forward up on a live link, waiting for one as a client would. Raises TunnelError."""
        deadline = self._resources.opener.hold_deadline()
        while not forward.is_set_up and self._pool.state != "idle":
            link = await self._pool.acquire(deadline)
            with self._pool.unless_overtaken(link):
                await forward.set_up(link)

    async def keep_set_up(self, must_succeed: Callable[[], bool], retries: float) -> None:
        """Keep every forward set up on some live link, until cancelled.

        A failure is logged and tried again, unless `must_succeed` says to raise it. Even then a port that the gateway
        will not listen on gets `retries` more tries, as a dial does: an earlier session may still be holding it.
        """
        while True:
            await self.changes.until(lambda: self._pool.links and self.waiting)
            link = await self._pool.acquire(math.inf)
            with self._pool.unless_overtaken(link):
                for forward in self.waiting:
                    await self._try(forward, link, must_succeed(), retries)
            self.changes.notify()
            if self.waiting and not link.is_retired:
                with anyio.move_on_after(SET_UP_RETRY):
                    await link.wire.ended.wait()

    def do_without(self, error: TunnelError) -> None:
        """Warn of a forward that failed at the start, or raise its error if no more are `dispensable`."""
        if self.dispensable <= 0:
            raise error
        self.dispensable -= 1
        log.warning("%s Going on without it; ExitOnForwardFailure=yes would stop here.", error)

    def stop_listening(self, serve_waiting: bool = False) -> None:
        """Stop every listener. No forward can be added after this."""
        self.is_stopped = True
        for forward in self:
            forward.stop_listening(serve_waiting)

    async def _try(self, forward: BaseForward, link: Link, must_succeed: bool, retries: float) -> None:
        known = forward.problem
        try:
            await forward.set_up(link)
        except TunnelError as error:
            may_be_held = isinstance(error, ListenError)
            if may_be_held:
                self.free_ports()
            if must_succeed and not (may_be_held and forward.failed_set_ups <= retries):
                self.do_without(error)
                self.drop(forward)
            elif str(error) != str(known):
                log.warning("%s Trying again.", error)


def _class_for(spec: ForwardSpec) -> type[BaseForward]:
    if spec.kind != "reverse":
        return LocalForward
    return ReverseProxy if spec.target is None else ReverseForward
