"""The control socket of a named tunnel."""

import asyncio
import socket

import anyio

from tunnelkit.control.host import Host
from tunnelkit.control.local import PortMemory
from tunnelkit.control.peer import Peer
from tunnelkit.engine.engine import Engine
from tunnelkit.runtime.tasks import TaskScope

MAX_CLIENTS = 512
"""The most control connections at once. Any further one is closed as soon as it is accepted."""

_ACCEPT_RETRY = 0.1


class ControlServer:
    """Accepts connections on a tunnel's control socket, and gives each a `Host` that answers its calls to `engine`.

    It starts accepting when it is made, and owns `listener` and the connections until its maker calls `aclose`. An
    unexpected exception in one of its tasks fails the tunnel.
    """

    def __init__(self, listener: socket.socket, engine: Engine, memory: PortMemory) -> None:
        self._engine = engine
        self._memory = memory
        self._peers: set[Peer] = set()
        self._tasks = TaskScope(engine.crash)
        self._accepting = self._tasks.spawn(self._accept_all, listener)

    async def aclose(self) -> None:
        """Stop listening, send the answers that are ready, and hang up on every caller."""
        self._accepting.cancel()
        try:
            async with anyio.create_task_group() as group:
                for peer in self._peers:
                    group.start_soon(peer.finish)
        finally:
            self._tasks.cancel()

    async def _accept_all(self, listener: socket.socket) -> None:
        with listener:
            listener.setblocking(False)
            while True:
                try:
                    sock, _ = await asyncio.get_running_loop().sock_accept(listener)
                except OSError:  # The process is out of descriptors, and the caller waits in the backlog.
                    await anyio.sleep(_ACCEPT_RETRY)
                else:
                    self._tasks.spawn(self._serve, sock)

    async def _serve(self, sock: socket.socket) -> None:
        if len(self._peers) >= MAX_CLIENTS:
            return sock.close()
        peer = Peer(sock, lambda name, arguments: host.answer(name, arguments))
        host: Host = Host(self._engine, peer, self._memory)
        self._peers.add(peer)
        try:
            await peer.wait_closed()
        finally:
            self._peers.remove(peer)
            peer.close()
            await host.release()
