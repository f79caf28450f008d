"""The byte stream under one hop: a TCP connection, a ProxyCommand, or a channel of the hop before."""

import asyncio
import socket
from collections.abc import Callable
from typing import Any

import asyncssh

from tunnelkit.config.addresses import is_ip_address
from tunnelkit.config.secrets import printable
from tunnelkit.errors import GatewayError
from tunnelkit.offload import in_thread
from tunnelkit.ssh.link import Link
from tunnelkit.ssh.proxy import Proxy
from tunnelkit.ssh.route import Hop
from tunnelkit.ssh.wire import Wire

_FAMILIES = {"any": socket.AF_UNSPEC, "inet": socket.AF_INET, "inet6": socket.AF_INET6}
# Nothing is buffered against a jump host's window: the wire takes each byte at once. It only must not be the limit.
_JUMP_WINDOW = 256 * 1024 * 1024

Trace = Callable[[Hop, str, str], None]
"""Told of each step of a dial that has succeeded: the hop, the step's name and what it found."""


class Carrier:
    """Given to asyncssh as its `tunnel`, so that the connection runs over our wire."""

    def __init__(self, hop: Hop, via: Link | None, trace: Trace) -> None:
        self._hop, self._via, self._trace = hop, via, trace
        self.wire = Wire()
        self.proxy: Proxy | None = None
        self.step = "dns"
        """What is being waited for: 'dns', 'tcp' or 'ssh'."""
        self._addresses: list[Any] = []

    async def resolve(self) -> list[str]:
        """The hop's IP addresses; none if it is not reached directly."""
        config = self._hop.config
        if self._via is None and config.proxy_command is None:
            try:
                self._addresses = await look_up(config.hostname, config.port, _FAMILIES[config.address_family])
            except OSError as error:
                raise GatewayError(
                    f"Cannot resolve the name of {self._hop} (DNS: {error.strerror}). "
                    "Check the spelling, your ssh_config, and whether you need a VPN."
                ) from error
            self._trace(self._hop, "dns", ", ".join(address[4][0] for address in self._addresses))
        self.step = "tcp"
        return [address[4][0] for address in self._addresses]

    async def create_connection(self, factory: Callable[[], object], host: str, port: int) -> tuple[Wire, object]:
        self.wire.ssh = factory()
        if self._via is not None:
            await self._through(self._via)
            detail = f"through {self._via.hop}"
        else:
            sock = await self._socket()
            detail = "through ProxyCommand" if self.proxy else f"connected from port {sock.getsockname()[1]}"
            await asyncio.get_running_loop().create_connection(lambda: self.wire, sock=sock)
        self.step = "ssh"
        self._trace(self._hop, "tcp", detail)
        return self.wire, self.wire.ssh

    async def _through(self, via: Link) -> None:
        wire: Any = self.wire
        try:
            address = self._hop.address
            await via.connection.create_connection(lambda: wire, address.host, address.port, window=_JUMP_WINDOW)
        except asyncssh.ChannelOpenError as error:
            if via.is_dead:
                raise via.error from error
            advice = "Check the name and port as the jump host sees them."
            if error.code == asyncssh.OPEN_ADMINISTRATIVELY_PROHIBITED:
                advice = "It prohibits forwarding: see AllowTcpForwarding and PermitOpen in its sshd_config."
            raise GatewayError(
                f"The {via.hop} cannot reach {self._hop}: {printable(error.reason)}. {advice}"
            ) from error

    async def _socket(self) -> socket.socket:
        hop = self._hop
        if hop.config.proxy_command is not None:
            try:
                self.proxy = Proxy(hop.config.proxy_command)
            except OSError as error:
                raise GatewayError(f"Cannot start the ProxyCommand of {hop}: {error}. Check SHELL.") from error
            return self.proxy.socket
        try:
            return await connect_to_any(self._addresses, hop.connect_timeout, hop.config.bind_address)
        except ConnectionRefusedError as error:
            raise GatewayError(
                f"The {hop} refused the connection. Check the port, and that sshd runs there."
            ) from error


async def look_up(host: str, port: int, family: int = socket.AF_UNSPEC) -> list[Any]:
    """`socket.getaddrinfo` for a stream. Raises OSError."""
    if is_ip_address(host):
        return socket.getaddrinfo(host, port, family, socket.SOCK_STREAM, flags=socket.AI_NUMERICHOST)
    try:
        return await in_thread(socket.getaddrinfo, host, port, family, socket.SOCK_STREAM)
    except UnicodeError:
        raise socket.gaierror(socket.EAI_NONAME, "not a valid name") from None


async def connect_to_any(addresses: list[Any], timeout: float, source: str | None = None) -> socket.socket:
    """A socket connected to the first address that answers. The caller enforces `timeout`; it is shared out here."""
    failures: list[OSError] = []
    for number, (family, kind, protocol, _, address) in enumerate(addresses, 1):
        sock = None
        try:
            sock = socket.socket(family, kind, protocol)
            sock.setblocking(False)
            if family in (socket.AF_INET, socket.AF_INET6):
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            if source:
                sock.bind((source, 0))
            # An address that drops packets, as IPv6 often does, must leave time for the others.
            async with asyncio.timeout(None if number == len(addresses) else timeout / min(len(addresses), 4)):
                await asyncio.get_running_loop().sock_connect(sock, address)
            return sock
        except BaseException as error:
            if sock is not None:
                sock.close()
            if not isinstance(error, OSError):
                raise
            failures.append(error)
    raise next((failure for failure in failures if isinstance(failure, ConnectionRefusedError)), failures[-1])
