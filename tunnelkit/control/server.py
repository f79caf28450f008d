"""The control socket of a named tunnel."""

import asyncio
import contextlib
import socket
from collections.abc import AsyncIterator, Sequence
from functools import partial

from tunnelkit.control.commands import COMMANDS, Caller, PortMemory
from tunnelkit.control.peer import Peer
from tunnelkit.engine.engine import Engine
from tunnelkit.errors import TunnelError
from tunnelkit.model.events import Audience, Prompt
from tunnelkit.runtime.tasks import ClientSet

MAX_CLIENTS = 512


class ControlServer:
    """Owns the socket's clients. They outlast the listening, so that a caller of `close` can be hung up on last."""

    def __init__(self, engine: Engine, memory: PortMemory) -> None:
        self._engine = engine
        self._memory = memory
        self._clients = ClientSet(self._serve, MAX_CLIENTS)

    @contextlib.asynccontextmanager
    async def listening(self, sock: socket.socket) -> AsyncIterator[None]:
        with contextlib.closing(await asyncio.start_server(self._clients.accept, sock=sock)):
            yield

    def close(self) -> None:
        self._clients.close()

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        async def ask(prompt: Prompt) -> str | None:
            return await peer.prompt(prompt)

        caller = Caller(self._engine, self._memory, Audience(ask, lambda notice: peer.notify("notice", *notice)))
        peer = Peer(reader, writer, partial(_answer, caller))
        with caller.held:
            try:
                await peer.wait_closed()
            finally:
                peer.close()
                await caller.streams.close_all()


async def _answer(caller: Caller, name: str, arguments: Sequence[object]) -> object:
    command = COMMANDS.get(name)
    if command is None or not command.on_socket:
        raise TunnelError(f"The running tunnel is too old to know {name!r}. Close it, and open it again.")
    return await caller.call(command, *arguments)
