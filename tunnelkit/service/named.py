"""Running a tunnel under a name: its remembered ports, its log file and its control socket."""

import contextlib
import logging
import os
from collections.abc import Callable, Iterator

from tunnelkit.control.server import ControlServer
from tunnelkit.engine.engine import Engine
from tunnelkit.errors import GatewayError, TunnelError
from tunnelkit.model.status import Status
from tunnelkit.service import logs
from tunnelkit.service.session import wait_for_end
from tunnelkit.service.state import Claim

log = logging.getLogger(__name__)


async def start_remembering(engine: Engine, claim: Claim) -> None:
    """Start a tunnel on the free ports that it had last time, and note those that it has now."""
    await engine.start(claim.files.read().ports)
    specs = [forward.spec for forward in engine.forwards]
    free = {spec.name for spec in specs if spec.kind != "reverse" and not spec.listen.port}
    status = engine.status()
    with claim.changing() as record:
        record.gateway = status.gateway
        record.ports |= {each.name: each.port for each in status.forwards if each.port and each.name in free}


async def keep_named(engine: Engine, claim: Claim, on_ready: Callable[[Status], None]) -> int:
    """Start a tunnel, answer for it until it ends, and return its exit status. Takes over the claim.

    Raises the cause if it fails.
    """
    # The name is released before the clients are hung up on: that is how `close` knows that it is free.
    with contextlib.closing(ControlServer(engine)) as server, claim:
        try:
            async with server.listening(claim.listen()):
                with logs.to_file(claim), _recorded_as_running(claim):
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
def _recorded_as_running(claim: Claim) -> Iterator[None]:
    with claim.changing() as record:
        record.pid = os.getpid()
    try:
        yield
    finally:
        with contextlib.suppress(TunnelError), claim.changing() as record:
            record.pid = None
