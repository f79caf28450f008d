"""Changing several forwards of a running tunnel at once, so that either all of the change happens or none of it."""

import logging
from collections.abc import Sequence
from typing import Self

import anyio

from tunnelkit.engine.forwards import ForwardSet
from tunnelkit.errors import ListenError, tunnel_closed
from tunnelkit.forward.base import BaseForward
from tunnelkit.model.addresses import ForwardSpec, named
from tunnelkit.model.ports import KnownPort, inherited
from tunnelkit.ssh.link import Link

log = logging.getLogger(__name__)


class ForwardChange:
    """A change that puts new forwards in the place of those that are `leaving`: first `prepare`, and then `commit`.

    Its `with` block reserves the new names and takes no lock, so a change that waits for a link holds up no other.
    A new forward that asks for no port inherits that of a leaving one, or else a `remembered` one, by the rule in
    model/ports.py. The constructor raises SettingsError for a name that is taken.
    """

    def __init__(
        self,
        forwards: ForwardSet,
        leaving: Sequence[BaseForward],
        specs: Sequence[ForwardSpec],
        remembered: Sequence[KnownPort],
    ) -> None:
        self._forwards = forwards
        self._leaving = leaving
        self._specs = named(specs, [*forwards.reserved, *(each.name for each in forwards if each not in leaving)])
        held = {each.listening_on.port for each in forwards if _is_here(each.spec)}
        known = [KnownPort.of(each.spec, each.listening_on.port) for each in leaving if _is_here(each.spec)]
        known += [each for each in remembered if each.port not in held]
        self._ports = {name: each.port for name, each in inherited(self._specs, known).items()}
        self._made: list[BaseForward] = []

    def __enter__(self) -> Self:
        self._forwards.reserved.update(spec.name for spec in self._specs)
        return self

    def __exit__(self, *error: object) -> None:
        self._forwards.reserved.difference_update(spec.name for spec in self._specs)

    async def try_ports(self) -> None:
        """Raise ListenError now for a port that another program has, so that no login is spent on the change."""
        for spec in self._specs:
            if _is_here(spec) and not self._in_the_way_of(spec):
                self._forwards.drop(await self._forwards.make(spec, 0))

    async def prepare(self, link: Link | None = None) -> None:
        """Bind the new forwards and set them up, on `link` or the tunnel's own. If this raises, all is as before."""
        if self._forwards.is_stopped:
            raise tunnel_closed()
        stopped: list[BaseForward] = []
        try:
            # Forwards that disturb nothing come first, so that most failures are found before any listener stops.
            for spec in sorted(self._specs, key=lambda spec: bool(self._in_the_way_of(spec))):
                for forward in self._in_the_way_of(spec):
                    if forward not in stopped:
                        stopped.append(forward)
                        forward.stop_listening(serve_waiting=True)
                        await forward.wait_until_free()
                made = await self._forwards.make(spec, self._ports.get(spec.name, 0))
                self._made.append(made)
                await (self._forwards.set_up(made) if link is None else made.set_up(link))
        except BaseException:
            with anyio.CancelScope(shield=True):
                await self._undo(stopped)
            raise

    async def commit(self, drain: float = 0) -> list[BaseForward]:
        """Remove the leaving forwards, giving their uploads `drain` seconds, and return the new ones.

        The change is completed even if this is cancelled, or if it raises UndeliveredError.
        """
        made = sorted(self._made, key=lambda forward: self._specs.index(forward.spec))
        with anyio.CancelScope(shield=True):
            try:
                if self._leaving:
                    await self._forwards.remove(self._leaving, drain)
            finally:
                if self._forwards.is_stopped:
                    await self._undo([])
                for forward in made:
                    self._forwards.admit(forward)
        return made

    def _in_the_way_of(self, spec: ForwardSpec) -> list[BaseForward]:
        """Return the leaving forwards that listen where `spec` is to."""
        port = spec.listen.port or (self._ports.get(spec.name) if _is_here(spec) else None)
        return [
            forward
            for forward in self._leaving
            if _is_here(forward.spec) == _is_here(spec)
            and (
                forward.listening_on.path == spec.listen.path if spec.listen.path else forward.listening_on.port == port
            )
        ]

    async def _undo(self, stopped: Sequence[BaseForward]) -> None:
        for forward in self._made:
            self._forwards.drop(forward)
            await forward.wait_until_free()
        for forward in () if self._forwards.is_stopped else stopped:
            try:
                await forward.listen_again()
            except ListenError as error:
                log.error("The forward %s has lost its port. %s", forward.name, error)
                self._forwards.drop(forward)
        self._forwards.changes.notify()


def _is_here(spec: ForwardSpec) -> bool:
    """Tell whether a forward listens on this machine, and not on the gateway."""
    return spec.kind != "reverse"
