"""Running a tunnel under a name: its remembered ports, its log file and its control socket."""

import asyncio
import contextlib
import logging
import os
import time
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from typing import Any

from tunnelkit.config.request import Request
from tunnelkit.config.settings import SETTINGS
from tunnelkit.errors import GatewayError, SettingsError, TunnelError
from tunnelkit.service import logs
from tunnelkit.service.slot import Slot
from tunnelkit.status import Status
from tunnelkit.tunnel import Tunnel
from tunnelkit.worker.peer import Peer

log = logging.getLogger(__name__)

MAX_CONTROL_CLIENTS = 512
_LEAST_PATIENCE = 30.0
_CLAIM_TRIES = 5


def claim(slot: Slot) -> int:
    """Take a name's lock, or raise."""
    for _ in range(_CLAIM_TRIES):  # `ls` holds the lock for a moment as it clears a stale record
        if (lock := slot.lock()) is not None:
            return lock
        time.sleep(0.02)
    raise SettingsError(f"The tunnel {slot.name} is already running. End it with `tunnelkit close {slot.name}`.")


async def start_remembering(tunnel: Tunnel, slot: Slot) -> None:
    """Start a tunnel on the free ports that it had last time, and note those that it has now."""
    await tunnel._start(slot.read().ports)
    free = {spec.name for spec in tunnel._request.forwards if spec.kind != "reverse" and not spec.listen.port}
    with slot.changing() as record:
        record.gateway = tunnel._request.gateway
        record.ports |= {f.name: f.port for f in tunnel.status().forwards if f.port and f.name in free}


async def keep_named(tunnel: Tunnel, slot: Slot, lock: int, on_ready: Callable[[Status], None]) -> None:
    """Start a tunnel and answer for it until it ends. Raises the cause if it fails. Takes over the lock."""
    async with _controlled(tunnel, slot, lock):
        with logs.to_file(slot), _recorded_as_running(slot):
            try:
                await start_remembering(tunnel, slot)
                on_ready(tunnel.status())
                await tunnel.wait()
            except TunnelError as error:
                if tunnel._closing and tunnel._failure is None:
                    raise GatewayError(f"The tunnel {slot.name} was closed before it was ready.") from None
                log.error("%s", error, extra={"file_only": True})
                raise
            finally:
                await tunnel.aclose()


@contextlib.contextmanager
def _recorded_as_running(slot: Slot) -> Iterator[None]:
    def note(pid: int | None) -> None:
        with slot.changing() as record:
            record.pid = pid

    note(os.getpid())
    try:
        yield
    finally:
        with contextlib.suppress(TunnelError):
            note(None)


@contextlib.asynccontextmanager
async def _controlled(tunnel: Tunnel, slot: Slot, lock: int) -> AsyncIterator[None]:
    clients: set[asyncio.Task[None]] = set()

    def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        if len(clients) >= MAX_CONTROL_CLIENTS:
            writer.close()
            return
        clients.add(client := asyncio.create_task(_serve(tunnel, reader, writer)))
        client.add_done_callback(clients.discard)

    try:
        with open(lock):  # released before the clients are hung up on: that is how `close` knows that the name is free
            try:
                with contextlib.closing(await asyncio.start_server(accept, sock=slot.listen())):
                    yield
            finally:
                slot.unlink_socket()
    finally:
        for client in clients:
            client.cancel()


async def _serve(tunnel: Tunnel, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    async def answer(name: str, *args: Any) -> object:
        if name == "describe":
            return {"file": tunnel._request.file, "settings": list(SETTINGS)}
        if name == "borrow":
            held.enter_context(tunnel._borrowed())
            return await _lend(tunnel, args[0] and Request.from_json(args[0]), args[1])
        if name == "close":  # it goes on if the caller is interrupted
            await asyncio.shield(tunnel.aclose(drain=True))
        elif name != "status":
            raise TunnelError(f"The running tunnel is too old to know {name!r}. Close it, and open it again.")
        return tunnel.status()

    with contextlib.ExitStack() as held, contextlib.closing(Peer(reader, writer, answer)) as peer:
        await peer.wait_closed()


async def _lend(tunnel: Tunnel, wanted: Request | None, ignored: Sequence[str]) -> Status | None:
    """The status once it is ready, or None if it ends instead."""
    own = tunnel._request
    differences = [name for name in own.differences(wanted or own) if name not in ignored]
    if differences and not tunnel._closing:
        raise SettingsError(
            f"The tunnel {own.name} is already running with other settings: {', '.join(differences)}. "
            f"Use another name, or end it with `tunnelkit close {own.name}`."
        )
    while True:
        try:
            async with asyncio.timeout(own.settings.hold or _LEAST_PATIENCE):
                await tunnel._wait_ready()
            return tunnel.status()
        except TunnelError:
            return None
        except TimeoutError:
            if (status := tunnel.status()).state != "connecting":  # a first login may be waiting for a person
                raise GatewayError(f"The tunnel {own.name} is running but not ready. {status.reason}") from None
