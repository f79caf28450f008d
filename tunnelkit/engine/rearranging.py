"""Changing several forwards of a running tunnel at once: either all of the change happens, or none of it."""

import logging
from collections.abc import Mapping, Sequence

import anyio

from tunnelkit.engine.engine import Engine
from tunnelkit.errors import ListenError, tunnel_closed
from tunnelkit.forward.base import Forward
from tunnelkit.model.addresses import ForwardSpec, named
from tunnelkit.ssh.link import Link

log = logging.getLogger(__name__)


async def add_all(engine: Engine, specs: Sequence[ForwardSpec], remembered: Mapping[str, int]) -> list[Forward]:
    """If this raises, or is cancelled, nothing was added."""
    async with engine.forwards.changing:
        change = Rearrangement(engine, [], named(specs, (each.name for each in engine.forwards)), remembered)
        await change.prepare()
        return await change.commit()


class Rearrangement:
    """Owns the new forwards until they are committed. Its user holds the lock of the engine's forwards.

    A new forward with the name of one that is `leaving` takes that one's port, unless it asks for another.
    """

    def __init__(
        self, engine: Engine, leaving: Sequence[Forward], specs: Sequence[ForwardSpec], remembered: Mapping[str, int]
    ) -> None:
        self._engine = engine
        self._leaving = leaving
        self._specs = specs
        self._ports = {**remembered, **{each.name: each.listening_on.port for each in leaving if _is_here(each.spec)}}
        self._made: list[Forward] = []

    async def try_ports(self) -> None:
        """Raise ListenError now for a port that another program has, so that no login is spent on the change."""
        for spec in self._specs:
            if _is_here(spec) and not self._in_the_way_of(spec):
                self._engine.forwards.drop(await self._engine.forwards.make(spec, 0))

    async def prepare(self, link: Link | None = None) -> None:
        """Bind the new forwards and set them up, on `link` or the tunnel's. If this raises, all is as before."""
        if self._engine.lifecycle.is_ending:
            raise tunnel_closed()
        stopped: list[Forward] = []
        try:
            # Those that disturb nothing come first, so that most failures are found before any listener has stopped.
            for spec in sorted(self._specs, key=lambda spec: bool(self._in_the_way_of(spec))):
                for forward in self._in_the_way_of(spec):
                    if forward not in stopped:
                        stopped.append(forward)
                        forward.stop_listening(serve_waiting=True)
                        await forward.wait_until_free()
                made = await self._engine.forwards.make(spec, self._ports.get(spec.name, 0))
                self._made.append(made)
                await (self._engine.set_up(made) if link is None else made.set_up(link))
        except BaseException:
            with anyio.CancelScope(shield=True):
                await self._undo(stopped)
            raise

    async def commit(self) -> list[Forward]:
        """Remove those that are leaving, and give the new ones. It goes on if it is cancelled."""
        engine = self._engine
        made = sorted(self._made, key=lambda forward: self._specs.index(forward.spec))
        with anyio.CancelScope(shield=True):
            if self._leaving:
                async with anyio.create_task_group() as group:
                    for forward in self._leaving:
                        group.start_soon(engine.remove, forward)
            if engine.lifecycle.is_ending:
                await self._undo([])
                raise tunnel_closed()
        for forward in made:
            engine.forwards.admit(forward)
        engine.forwards_changed()
        return made

    def _in_the_way_of(self, spec: ForwardSpec) -> list[Forward]:
        port = spec.listen.port or (self._ports.get(spec.name) if _is_here(spec) else None)
        return [
            forward
            for forward in self._leaving
            if _is_here(forward.spec) == _is_here(spec)
            and (
                forward.listening_on.path == spec.listen.path if spec.listen.path else forward.listening_on.port == port
            )
        ]

    async def _undo(self, stopped: Sequence[Forward]) -> None:
        for forward in self._made:
            self._engine.forwards.drop(forward)
            await forward.wait_until_free()
        for forward in () if self._engine.lifecycle.is_ending else stopped:
            try:
                await forward.listen_again()
            except ListenError as error:
                log.error("The forward %s has lost its port. %s", forward.name, error)
                self._engine.forwards.drop(forward)
        self._engine.forwards_changed()


def _is_here(spec: ForwardSpec) -> bool:
    return spec.kind != "reverse"
