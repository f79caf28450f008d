"""The handle of a tunnel whose engine runs on this loop."""

import asyncio
import socket
import time
from collections.abc import Callable, Sequence
from dataclasses import replace

import anyio

from tunnelkit.config.plan import Plan
from tunnelkit.control.handle import Remote, TunnelHandle
from tunnelkit.control.routed import RoutedSockets
from tunnelkit.engine.engine import Engine
from tunnelkit.engine.reload import reload
from tunnelkit.errors import GatewayError, TunnelError
from tunnelkit.forward.base import BaseForward
from tunnelkit.model.addresses import Endpoint, ForwardSpec, Target
from tunnelkit.model.events import Audience, EventHandler, PromptHandler
from tunnelkit.model.ports import KnownPort
from tunnelkit.model.status import ForwardStatus, Reloaded, Status
from tunnelkit.relay.stream import Stream

_LEAST_PATIENCE = 30.0
"""How long `wait_ready` waits through an outage if the `hold` setting is 0."""


class PortMemory:
    """Where a tunnel keeps, between starts, the ports chosen for forwards that have no fixed one.

    This base class keeps nothing. A named tunnel uses `RecordedPorts`.
    """

    def recall(self) -> Sequence[KnownPort]:
        """Return the ports that forwards have had, the latest first. Call it before a change, and `note` after."""
        return ()

    def note(self) -> None:
        """Store the ports that the tunnel has now. A failure is logged, because the change has already been made."""


class LocalHandle(TunnelHandle):
    """A handle that calls an engine directly. `close` closes the engine; `release` leaves it running.

    `TunnelHandle` documents the methods.
    """

    def __init__(self, engine: Engine, memory: PortMemory | None = None) -> None:
        self.engine = engine
        self.plan = self.asked = engine.plan
        self.lent: set[BaseForward] = set()
        """The forwards that `release` removes."""
        self._memory = memory or PortMemory()
        self._since = time.monotonic()
        self._routed = RoutedSockets(engine, self.lent)

    @classmethod
    async def open(cls, plan: Plan, on_event: EventHandler | None, on_prompt: PromptHandler | None) -> "LocalHandle":
        """Start a tunnel, and return its handle once it is ready. If this raises, nothing is left to close."""
        engine = Engine(plan, on_event, on_prompt)
        await engine.start()
        return cls(engine)

    async def status(self) -> Status:
        return self.engine.status()

    def follow_status(self) -> Callable[[], Status]:
        return self.engine.status

    async def wait_ready(self) -> bool:
        engine = self.engine
        while True:
            with anyio.move_on_after(engine.plan.settings.hold or _LEAST_PATIENCE):
                try:
                    await engine.wait_ready()
                except TunnelError:
                    return False
                return True
            if engine.state != "connecting":  # A first login has no time limit here: it may be waiting for a person.
                raise GatewayError(f"The tunnel {engine.plan.name} is running but not ready. {engine.status().reason}")

    async def add(self, specs: Sequence[ForwardSpec], *, keep: bool = False) -> list[ForwardStatus]:
        added = await self.engine.add(*specs, remembered=self._memory.recall() if keep else ())
        for forward in added:
            forward.is_lent = not keep
        if keep:
            plan = self.engine.plan
            self.engine.plan = replace(plan, added=(*plan.added, *(forward.spec for forward in added)))
            self._memory.note()
        else:
            self.lent.update(added)
        return [forward.status() for forward in added]

    async def remove(self, names: Sequence[str]) -> None:
        forwards = [forward for forward in self.engine.forwards if forward.name in names]
        self.lent.difference_update(forwards)
        self.engine.plan = self.engine.plan.after_removing([each.name for each in forwards if not each.is_lent])
        await self.engine.remove(*forwards)

    async def reload(self, plan: Plan, audience: Audience) -> Reloaded:
        """Give the tunnel a new plan, and return what changed. Raises TunnelError.

        If the change needs a login, `audience` gets that login's prompts and notices.
        """
        try:
            return await reload(self.engine, plan, self._memory.recall(), audience)
        finally:
            self._memory.note()  # A reload that raises UndeliveredError has changed the forwards too.

    async def probe(self, target: Target) -> None:
        await self.engine.probe(target)

    async def connect(self, target: Target) -> Stream:
        return await self.engine.connect(target)

    def carry(self, sock: socket.socket, target: Endpoint) -> None:
        self._routed.carry(sock, target, None)

    async def carry_and_wait(self, sock: socket.socket, target: Endpoint) -> None:
        outcome: asyncio.Queue[TunnelError | None] = asyncio.Queue()
        self._routed.carry(sock, target, outcome.put_nowait)
        if error := await outcome.get():
            raise error

    async def open_remote(self, command: str | Sequence[str], kind: type[Remote], with_agent: bool = True) -> Remote:
        return await self.engine.open_remote(command, kind, with_agent)

    async def note_for(self, error_text: str) -> str | None:
        return self.engine.reporter.note_for(error_text)

    async def settle(self) -> None:
        await self.engine.settle(self._since)

    async def wait(self) -> None:
        await self.engine.wait()

    async def release(self) -> None:
        """Remove the forwards that were added without `keep`. Raises UndeliveredError after they have gone."""
        if forwards := [forward for forward in self.engine.forwards if forward in self.lent]:
            await self.engine.remove(*forwards)

    async def close(self, *, drain: bool = False) -> None:
        await self.engine.close(drain=drain)
