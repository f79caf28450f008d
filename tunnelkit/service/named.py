"""Running a tunnel under a name: its remembered ports, its log file and its control socket."""

import contextlib
import logging
import os
from collections.abc import Callable, Iterator

import anyio

from tunnelkit.control.server import ControlServer
from tunnelkit.engine.engine import Engine
from tunnelkit.errors import GatewayError, SettingsError, TunnelError
from tunnelkit.model.status import Status
from tunnelkit.service import logs
from tunnelkit.service.state import Claim, StateFiles

log = logging.getLogger(__name__)

_CLAIM_TRIES = 5
_CLAIM_RETRY = 0.02
"""`ls` holds a name for a moment as it clears a stale record, so one refusal is not final."""


async def claim_name(name: str) -> Claim:
    """Take a name, or raise SettingsError."""
    for _ in range(_CLAIM_TRIES):
        if (claim := StateFiles(name).claim()) is not None:
            return claim
        await anyio.sleep(_CLAIM_RETRY)
    raise SettingsError(f"The tunnel {name} is already running. End it with `tunnelkit close {name}`.")


async def start_remembering(engine: Engine, claim: Claim) -> None:
    """Start a tunnel on the free ports that it had last time, and note those that it has now."""
    await engine.start(claim.files.read().ports)
    free = {spec.name for spec in engine.plan.forwards if spec.kind != "reverse" and not spec.listen.port}
    status = engine.status()
    with claim.changing() as record:
        record.gateway = status.gateway
        record.ports |= {each.name: each.port for each in status.forwards if each.port and each.name in free}


async def keep_named(engine: Engine, claim: Claim, on_ready: Callable[[Status], None]) -> None:
    """Start a tunnel and answer for it until it ends. Raises the cause if it fails. Takes over the claim."""
    # The name is released before the clients are hung up on: that is how `close` knows that it is free.
    with contextlib.closing(ControlServer(engine)) as server, claim:
        try:
            async with server.listening(claim.listen()):
                with logs.to_file(claim), _recorded_as_running(claim):
                    await _keep(engine, claim, on_ready)
        finally:
            claim.remove_socket()


async def _keep(engine: Engine, claim: Claim, on_ready: Callable[[Status], None]) -> None:
    try:
        await start_remembering(engine, claim)
        on_ready(engine.status())
        await engine.wait()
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
