"""Running a tunnel under a name: its remembered ports, its log file and its control socket."""

import contextlib
import logging
import os
from collections.abc import Callable, Iterator, Mapping

from tunnelkit.control.commands import PortMemory
from tunnelkit.control.server import ControlServer
from tunnelkit.engine.engine import Engine
from tunnelkit.errors import GatewayError, TunnelError
from tunnelkit.model.status import Status
from tunnelkit.service import logs
from tunnelkit.service.session import wait_for_end
from tunnelkit.service.state import Claim

log = logging.getLogger(__name__)


class RecordedPorts(PortMemory):
    """A tunnel's free ports, in its record."""

    def __init__(self, engine: Engine, claim: Claim) -> None:
        self._engine = engine
        self._claim = claim

    def recall(self) -> Mapping[str, int]:
        return self._claim.files.read().ports

    def note(self) -> None:
        forwards = [each for each in self._engine.forwards if each.spec.kind != "reverse" and not each.is_lent]
        free = {each.name: each.listening_on.port for each in forwards if not each.spec.listen.port}
        with self._claim.changing() as record:
            record.gateway = self._engine.plan.shown_gateway
            record.ports |= {name: port for name, port in free.items() if port}


async def start_remembering(engine: Engine, claim: Claim) -> None:
    """Start a tunnel on the free ports that it had last time, and note those that it has now."""
    ports = RecordedPorts(engine, claim)
    await engine.start(ports.recall())
    ports.note()


async def keep_named(engine: Engine, claim: Claim, on_ready: Callable[[Status], None]) -> int:
    """Start a tunnel, answer for it until it ends, and return its exit status. Takes over the claim.

    Raises the cause if it fails.
    """
    # The name is released before the clients are hung up on: that is how `close` knows that it is free.
    with contextlib.closing(ControlServer(engine, RecordedPorts(engine, claim))) as server, claim:
        try:
            async with server.listening(claim.listen()):
                with logs.to_file(claim), _recorded_as_running(engine, claim):
                    return await _keep(engine, claim, on_ready)
        finally:
            claim.remove_socket()


async def _keep(engine: Engine, claim: Claim, on_ready: Callable[[Status], None]) -> int:
    try:
        await start_remembering(engine, claim)
        on_ready(engine.status())
        return await wait_for_end(engine)
    except TunnelError as error:
        if engine.lifecycle.is_ending and engine.lifecycle.failure is None:
            raise GatewayError(f"The tunnel {claim.files.name} was closed before it was ready.") from None
        log.error("%s", error, extra={"file_only": True})
        raise
    finally:
        await engine.close()


@contextlib.contextmanager
def _recorded_as_running(engine: Engine, claim: Claim) -> Iterator[None]:
    with claim.changing() as record:
        record.pid = os.getpid()
        record.gateway = engine.plan.shown_gateway
    claim.note_ending(None)
    try:
        yield
    finally:
        claim.note_ending(str(engine.lifecycle.failure or engine.lifecycle.why_closed))
        with contextlib.suppress(TunnelError), claim.changing() as record:
            record.pid = None
