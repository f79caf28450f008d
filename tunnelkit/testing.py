"""An SSH gateway for tests. It runs in this process, on loopback, with keys that last as long as it does.

```python
with Gateway({"db:5432": f"127.0.0.1:{port}"}) as gateway:
    with tunnelkit.open(gateway.address, "db:5432", **gateway.settings) as tunnel:
        gateway.drop_links()
```
"""

import asyncio
import contextlib
import ipaddress
import socket
import subprocess
import sys
from collections.abc import Mapping
from functools import partial
from typing import Any, ClassVar, Self

import anyio
import asyncssh

from tunnelkit.config.options import Options
from tunnelkit.errors import ListenError, SettingsError, TargetError
from tunnelkit.forward.admission import Admission
from tunnelkit.forward.binding import tcp_socket
from tunnelkit.forward.listener import Listener
from tunnelkit.forward.reverse import connect_here
from tunnelkit.model.addresses import Endpoint, is_ip_address, parse_endpoint
from tunnelkit.relay.counters import Counters
from tunnelkit.relay.upstream import READ_SIZE
from tunnelkit.resume import launch
from tunnelkit.runtime import sockets
from tunnelkit.runtime.loops import LoopStopped, LoopThread
from tunnelkit.runtime.tasks import TaskScope
from tunnelkit.runtime.threads import in_thread
from tunnelkit.ssh import asyncssh_compat

__all__ = ["Gateway"]

_CONNECT_TIMEOUT = 60.0
_DELIVERY_TIMEOUT = 5.0
"""The seconds that a stopping gateway waits for targets to take what it still holds for them."""


class Gateway:
    """An SSH server for tests, which runs for the length of a `with` or `async with` block.

    It has a thread of its own, so it serves blocking and async tests alike. It forwards in both directions, but only
    to loopback addresses and unix sockets, and it runs no commands. On leaving the block, targets have 5 s to take
    what the gateway still holds for them, and are then reset.

    `routes` maps targets, as the code under test names them, to the local servers that stand in for them. Raises
    SettingsError if one of those servers is not local.
    """

    host = "127.0.0.1"
    """The address that the gateway listens on."""

    _session_options: ClassVar[Mapping[str, object]] = {}
    _thread: LoopThread
    _server: asyncssh.SSHAcceptor
    _bridges: TaskScope

    def __init__(self, routes: Mapping[str, str] | None = None) -> None:
        self._routes = {parse_endpoint(name): parse_endpoint(place) for name, place in (routes or {}).items()}
        for place in self._routes.values():
            if not _is_local(place):
                raise SettingsError(f"A test gateway leads only to loopback addresses and sockets, not to {place}.")
        self._host_key = asyncssh.generate_private_key("ssh-ed25519")
        self._user_key = asyncssh.generate_private_key("ssh-ed25519")
        self._links: set[asyncssh.SSHServerConnection] = set()
        self.port = 0
        """The port that the gateway listens on. It is chosen when the block is first entered, and then kept."""

    @property
    def address(self) -> str:
        """The gateway argument to give to `tunnelkit.open` or to the command."""
        return f"test@{self.host}:{self.port}"

    @property
    def settings(self) -> Options:
        """The keyword arguments that log in to this gateway, trust only it, and ignore the user's ssh_config."""
        return {
            "key": self._user_key.export_private_key().decode(),
            "host_key": self._host_key.get_fingerprint(),
            "ssh_config": "none",
            "jump": "none",
        }

    @property
    def environ(self) -> dict[str, str]:
        """The `settings` as TUNNELKIT_* variables, for a command or for code that passes no settings."""
        return {f"TUNNELKIT_{name.upper()}": str(value) for name, value in self.settings.items()}

    def drop_links(self) -> None:
        """Cut every link, as a network failure would. The gateway goes on accepting new ones."""
        self._thread.run(self._drop)

    def __enter__(self) -> Self:
        self._thread = LoopThread()
        self._thread.run(self._listen)
        return self

    def __exit__(self, *error: object) -> None:
        with contextlib.suppress(LoopStopped):  # In a forked child, the gateway is the parent's to stop.
            self._thread.run(self._stop)
        self._thread.stop()

    async def __aenter__(self) -> Self:
        return self.__enter__()

    async def __aexit__(self, *error: object) -> None:
        await in_thread(self.__exit__)  # A target that is still being written to may run on the caller's loop.

    async def _listen(self) -> None:
        # We make the socket, because uvloop's own address look-up would start threads that crash a forked child.
        sock = tcp_socket(self.host, self.port)
        # A bug in copying data closes the server, so that the test notices it.
        self._bridges = TaskScope(lambda error: self._server.close())
        self._server = await asyncssh_compat.listen(
            sock=sock,
            server_factory=lambda: _LinkServer(self._routes, self._links, self._bridges),
            server_host_keys=[self._host_key],
            authorized_client_keys=asyncssh.import_authorized_keys(self._user_key.export_public_key().decode()),
            config=None,
            gss_host=None,
            **self._session_options,
        )
        self.port = sock.getsockname()[1]

    async def _stop(self) -> None:
        self._server.close()
        await self._drop()
        with anyio.move_on_after(_DELIVERY_TIMEOUT):
            await self._bridges.wait()
        await self._bridges.aclose()

    async def _drop(self) -> None:
        links = list(self._links)
        for link in links:
            link.abort()
        for link in links:
            await link.wait_closed()


async def _run_far_end(session: asyncssh.SSHServerProcess[bytes]) -> None:
    """Run the far end of `resume` for a session, and refuse every other command."""
    if session.command != launch.COMMAND:
        return session.exit(1)
    command = [sys.executable, "-I", "-S", "-c", launch.PROGRAM]
    child = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    await session.redirect(stdin=child.stdin, stdout=child.stdout, send_eof=True)
    status = await in_thread(child.wait)
    await session.stdout.drain()
    session.exit(status)
    await session.wait_closed()


class DemoGateway(Gateway):
    """The gateway of `tunnelkit demo`, which also runs the helper process (the far end) that `resume` needs.

    That process connects to targets by itself, so `routes` does not apply to resumable connections.
    """

    _session_options: ClassVar[Mapping[str, object]] = {
        "process_factory": _run_far_end,
        "encoding": None,
        "server_version": launch.DEMO_SERVER,
    }


class _LinkServer(asyncssh.SSHServer):
    """The gateway's side of one link. asyncssh calls its methods, which decide on each request to forward."""

    _link: asyncssh.SSHServerConnection

    def __init__(
        self, routes: Mapping[Endpoint, Endpoint], links: set[asyncssh.SSHServerConnection], bridges: TaskScope
    ) -> None:
        self._routes = routes
        self._links = links
        self._bridges = bridges

    def connection_made(self, conn: asyncssh.SSHServerConnection) -> None:
        self._link = conn
        self._links.add(conn)

    def connection_lost(self, exc: Exception | None) -> None:
        self._links.discard(self._link)

    def connection_requested(self, dest_host: str, dest_port: int, orig_host: str, orig_port: int) -> Any:
        return self._connect(Endpoint(dest_host, dest_port))

    def unix_connection_requested(self, dest_path: str) -> Any:
        return self._connect(Endpoint(path=dest_path))

    def server_requested(self, listen_host: str, listen_port: int) -> Any:
        return _ReverseListener(self._link, self._bridges, Endpoint(listen_host, listen_port)).start()

    def unix_server_requested(self, listen_path: str) -> Any:
        return _ReverseListener(self._link, self._bridges, Endpoint(path=listen_path)).start()

    async def _connect(self, target: Endpoint) -> "_Bridge":
        place = self._routes.get(target, target)
        if not _is_local(place):
            raise asyncssh.ChannelOpenError(asyncssh.OPEN_CONNECT_FAILED, "it is not among this test gateway's routes")
        try:
            sock = await connect_here(place, _CONNECT_TIMEOUT)
        except TargetError as error:
            raise asyncssh.ChannelOpenError(asyncssh.OPEN_CONNECT_FAILED, str(error)) from None
        if self._link.is_closed():  # The channel will never open, so no bridge would close the socket.
            sock.close()
        return _Bridge(sock, self._bridges)


class _ReverseListener(asyncssh.SSHListener):
    """The port or socket of one reverse forward. asyncssh closes it when the forward is cancelled or the link ends."""

    def __init__(self, link: asyncssh.SSHServerConnection, bridges: TaskScope, asked: Endpoint) -> None:
        super().__init__()
        self._link = link
        self._bridges = bridges
        self._asked = asked
        self._port = 0
        self._listener = Listener(Admission(sys.maxsize), None, Counters(), self._accept)

    async def start(self) -> Self | None:
        """Listen, or return None to refuse. Like sshd by default, it takes loopback in place of any other address."""
        where = self._asked if _is_local(self._asked) else Endpoint("localhost", self._asked.port)
        try:
            self._port = (await self._listener.bind(where)).port
        except ListenError:
            return None
        return self

    def get_port(self) -> int:
        return self._port

    def close(self) -> None:
        self._listener.close()

    def _accept(self, sock: socket.socket) -> None:
        self._bridges.spawn(self._announce, sock)

    async def _announce(self, sock: socket.socket) -> None:
        """Open a channel to the SSH client for a connection that was accepted."""
        bridge: Any = partial(_Bridge, sock, self._bridges)
        try:
            if self._asked.path:
                await self._link.create_unix_connection(bridge, self._asked.path)
            else:
                await self._link.create_connection(bridge, self._asked.host, self._port, *sock.getpeername()[:2])
        except (asyncssh.Error, OSError):
            sock.close()


class _Bridge(asyncssh.SSHTCPSession[bytes]):
    """Copies between one channel and one socket as sshd does. It owns the socket once the channel has opened.

    asyncssh's own forwarder loses data in three ways. It drops what a target sends before the channel is open, the
    reply of a target that has stopped reading, and what it holds for a slow target when the link closes. Here the
    socket is not read until the channel is open, and each direction ends by itself.
    """

    _channel: Any

    def __init__(self, sock: socket.socket, tasks: TaskScope) -> None:
        self._sock = sock
        self._tasks = tasks
        self._received = asyncio.Queue[bytes]()
        """The chunks that wait for the socket, and then an empty one. The channel's window bounds them."""
        self._has_room = asyncio.Event()
        self._has_room.set()
        self._reading = anyio.CancelScope()

    def connection_made(self, chan: Any) -> None:
        self._channel = chan
        asyncssh_compat.take_over_window(chan)
        self._tasks.spawn(self._run)

    def data_received(self, data: bytes, datatype: object) -> None:
        self._received.put_nowait(data)

    def eof_received(self) -> bool:
        self._received.put_nowait(b"")
        return True

    def connection_lost(self, exc: Exception | None) -> None:
        self._received.put_nowait(b"")
        self._reading.cancel()

    def pause_writing(self) -> None:
        self._has_room.clear()

    def resume_writing(self) -> None:
        self._has_room.set()

    async def _run(self) -> None:
        with self._sock, contextlib.closing(self._channel):
            async with anyio.create_task_group() as group:
                group.start_soon(self._copy_to_channel)
                await self._copy_to_socket()

    async def _copy_to_socket(self) -> None:
        sockets.reset_on_close(self._sock)  # If this is cancelled, the peer must not take a part for the whole.
        with contextlib.suppress(OSError):
            while data := await self._received.get():
                await asyncio.get_running_loop().sock_sendall(self._sock, data)
                asyncssh_compat.grant(self._channel, len(data))
            sockets.reset_on_close(self._sock, False)
            self._sock.shutdown(socket.SHUT_WR)

    async def _copy_to_channel(self) -> None:
        with self._reading, contextlib.suppress(OSError):
            while data := await asyncio.get_running_loop().sock_recv(self._sock, READ_SIZE):
                self._channel.write(data)
                await self._has_room.wait()
        self._channel.write_eof()


def _is_local(place: Endpoint) -> bool:
    if is_ip_address(place.host):
        return ipaddress.ip_address(place.host).is_loopback
    return bool(place.path) or place.host == "localhost"
