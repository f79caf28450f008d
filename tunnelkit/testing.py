"""An SSH gateway for tests: in this process, on loopback, with keys that last as long as it does.

with Gateway({"db:5432": f"127.0.0.1:{port}"}) as gateway:
    with tunnelkit.open(gateway.address, "db:5432", **gateway.settings) as tunnel:
        gateway.drop_links()
"""

import contextlib
import ipaddress
import os
import subprocess
import sys
from collections.abc import Mapping
from typing import Any, Self

import asyncssh

from tunnelkit.config.options import Options
from tunnelkit.errors import SettingsError
from tunnelkit.forward.binding import tcp_socket
from tunnelkit.model.addresses import Endpoint, is_ip_address, parse_endpoint
from tunnelkit.resume import launch
from tunnelkit.runtime.loops import LoopStopped, LoopThread
from tunnelkit.runtime.threads import in_thread

__all__ = ["Gateway"]


class Gateway:
    """Use it in `with` or `async with`; it runs in its own thread, so it serves blocking and async tests alike.

    It forwards, in both directions, only to loopback addresses and unix sockets, and runs no commands.
    `routes` maps targets as the code under test names them to the local servers that stand in for them.
    """

    host = "127.0.0.1"
    _thread: LoopThread
    _server: asyncssh.SSHAcceptor

    def __init__(self, routes: Mapping[str, str] | None = None) -> None:
        self._routes = {parse_endpoint(name): parse_endpoint(place) for name, place in (routes or {}).items()}
        for place in self._routes.values():
            if not _is_local(place):
                raise SettingsError(f"A test gateway leads only to loopback addresses and sockets, not to {place}.")
        self._host_key = asyncssh.generate_private_key("ssh-ed25519")
        self._user_key = asyncssh.generate_private_key("ssh-ed25519")
        self._links: set[asyncssh.SSHServerConnection] = set()
        self.port = 0

    @property
    def address(self) -> str:
        """The gateway argument of `tunnelkit.open` or of the command."""
        return f"test@{self.host}:{self.port}"

    @property
    def settings(self) -> Options:
        """What logs in to this gateway, trusts only it, and leaves the user's ssh_config alone."""
        return {
            "key": self._user_key.export_private_key().decode(),
            "host_key": self._host_key.get_fingerprint(),
            "ssh_config": "none",
            "jump": "none",
        }

    @property
    def environ(self) -> dict[str, str]:
        """The same as TUNNELKIT_* variables, for a command or for code that passes no settings."""
        return {f"TUNNELKIT_{name.upper()}": str(value) for name, value in self.settings.items()}

    def drop_links(self) -> None:
        """Cut every link, as a network failure would. New ones are accepted."""
        self._thread.run(self._drop)

    def __enter__(self) -> Self:
        if os.path.expanduser("~") == "~":
            raise SettingsError("The test gateway needs a home folder, though it never uses it. Set HOME to any path.")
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
        self.__exit__()

    async def _listen(self) -> None:
        # The socket is ours, because uvloop's own look-up would start threads that crash a forked child.
        sock = tcp_socket(self.host, self.port)
        self._server = await asyncssh.listen(
            sock=sock,
            server_factory=lambda: _Server(self._routes, self._links),
            server_host_keys=[self._host_key],
            authorized_client_keys=asyncssh.import_authorized_keys(self._user_key.export_public_key().decode()),
            config=None,
            gss_host=None,
            **self._session_options(),
        )
        self.port = sock.getsockname()[1]

    def _session_options(self) -> dict[str, Any]:
        return {}

    async def _stop(self) -> None:
        self._server.close()
        await self._drop()

    async def _drop(self) -> None:
        links = list(self._links)
        for link in links:
            link.abort()
        for link in links:
            await link.wait_closed()


class DemoGateway(Gateway):
    """For `tunnelkit demo`. It runs one command, the far end of `resume`, which knows nothing of `routes`."""

    def _session_options(self) -> dict[str, Any]:
        return {"process_factory": _run_far_end, "encoding": None}


async def _run_far_end(session: asyncssh.SSHServerProcess[bytes]) -> None:
    if session.command != launch.COMMAND:
        return session.exit(1)
    command = [sys.executable, "-I", "-S", "-c", launch.PROGRAM]
    child = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    await session.redirect(stdin=child.stdin, stdout=child.stdout, send_eof=True)
    status = await in_thread(child.wait)
    await session.stdout.drain()
    session.exit(status)
    await session.wait_closed()


class _Server(asyncssh.SSHServer):
    """The gateway's side of one link."""

    def __init__(self, routes: Mapping[Endpoint, Endpoint], links: set[asyncssh.SSHServerConnection]) -> None:
        self._routes = routes
        self._links = links
        self._link: asyncssh.SSHServerConnection

    def connection_made(self, conn: asyncssh.SSHServerConnection) -> None:
        self._link = conn
        self._links.add(conn)

    def connection_lost(self, exc: Exception | None) -> None:
        self._links.discard(self._link)

    def connection_requested(self, dest_host: str, dest_port: int, orig_host: str, orig_port: int) -> Any:
        return self._forward(Endpoint(dest_host, dest_port))

    def unix_connection_requested(self, dest_path: str) -> Any:
        return self._forward(Endpoint(path=dest_path))

    def server_requested(self, listen_host: str, listen_port: int) -> bool:
        return _is_local(Endpoint(listen_host, listen_port))

    def unix_server_requested(self, listen_path: str) -> bool:
        return True

    async def _forward(self, target: Endpoint) -> asyncssh.SSHForwarder:
        place = self._routes.get(target, target)
        if not _is_local(place):
            raise asyncssh.ChannelOpenError(asyncssh.OPEN_CONNECT_FAILED, "it is not among this test gateway's routes")
        try:
            if place.path:
                return await self._link.forward_unix_connection(place.path)
            return await self._link.forward_connection(place.host, place.port)
        except asyncssh.ChannelOpenError:
            raise asyncssh.ChannelOpenError(asyncssh.OPEN_CONNECT_FAILED, "Connection refused") from None


def _is_local(place: Endpoint) -> bool:
    if is_ip_address(place.host):
        return ipaddress.ip_address(place.host).is_loopback
    return bool(place.path) or place.host == "localhost"
