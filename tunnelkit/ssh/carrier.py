"""Connecting to one hop, which is a gateway or a jump host.

The carrier is the byte stream that SSH runs over: a TCP connection, a ProxyCommand, or a channel of the hop before.
"""

import asyncio
import errno
import socket
from collections.abc import Callable
from enum import Enum, auto
from typing import cast

import anyio
import asyncssh

from tunnelkit.errors import GatewayError
from tunnelkit.model.secrets import printable
from tunnelkit.runtime import files, network
from tunnelkit.runtime.fork import keep_from_forks
from tunnelkit.runtime.threads import in_thread
from tunnelkit.ssh.chain import Hop
from tunnelkit.ssh.contact import Contact, Reach
from tunnelkit.ssh.link import Link
from tunnelkit.ssh.memory import HopMemory
from tunnelkit.ssh.proxy import Proxy
from tunnelkit.ssh.ssh_config.network import FAMILIES, interface_addresses
from tunnelkit.ssh.wire import Wire

_JUMP_WINDOW = 256 * 1024 * 1024
"""The receive window of a channel through a jump host. Each byte is consumed at once, so it costs no memory."""

_NO_ROUTE = (errno.ENETUNREACH, errno.EHOSTUNREACH, errno.ENETDOWN)

Trace = Callable[[Hop, str, str], None]
"""A function that is told of each step of a dial that succeeds: the hop, the step's name and what it found."""


class Stage(Enum):
    """How far the connection has got: it is looking up the name, connecting, or speaking SSH."""

    DNS = auto()
    TCP = auto()
    SSH = auto()


class Carrier:
    """Opens the byte stream to one hop, and joins it to asyncssh through a `Wire`. asyncssh gets it as its `tunnel`.

    It owns both until the login succeeds and a link takes them over, or until `abort`.
    """

    def __init__(
        self,
        memory: HopMemory,
        via: Link | None,
        supplied: socket.socket | None,
        contact: Contact,
        trace: Trace,
        on_speech: Callable[[str], None],
    ) -> None:
        """Prepare to reach a hop, through the jump host's link `via` or the `supplied` socket if either is given.

        How far the connection gets is recorded in `contact`. `on_speech` is called with a ProxyCommand's stderr.
        """
        self._hop = memory.hop
        self._on_speech = on_speech
        self._is_first_login = not memory.has_logged_in
        self._via = via
        self._supplied = supplied
        self._trace = trace
        self._contact = contact
        self.wire = Wire()
        self.proxy: Proxy | None = None
        self.stage = Stage.DNS

    @property
    def beneath(self) -> Link | Proxy | None:
        """The jump host's link or the ProxyCommand that the wire runs over, if there is one."""
        return self._via or self.proxy

    async def resolve(self) -> list[str]:
        """Look up the hop's IP addresses. A hop that is not reached directly has none. Raises GatewayError."""
        config = self._hop.config
        if self._via is None and self._supplied is None and config.proxy_command is None:
            try:
                found = await network.look_up(config.hostname, config.port, FAMILIES[config.address_family])
            except OSError as error:
                if error.errno in files.OUT_OF_DESCRIPTORS:
                    raise
                raise GatewayError(
                    f"Cannot resolve the name of {self._hop} (DNS: {error.strerror}). "
                    "Check the spelling, your ssh_config, and whether you need a VPN."
                ) from error
            self._contact.addresses = found
            self._trace(self._hop, "dns", ", ".join(address.host for address in found))
        self.stage = Stage.TCP
        return [address.host for address in self._contact.addresses]

    async def create_connection(
        self, factory: Callable[[], asyncssh.SSHClientConnection], host: str, port: int
    ) -> tuple[Wire, asyncssh.SSHClientConnection]:
        """Connect the wire to the hop, and to the connection that `factory` makes. asyncssh calls this."""
        self.wire.ssh = factory()
        if self._via is not None:
            await self._through(self._via)
            detail = f"through {self._via.hop}"
        else:
            sock, detail = await self._socket()
            # The call takes only one turn of the loop. It is shielded because uvloop, if cancelled, would close the
            # socket and not tell the wire.
            with anyio.CancelScope(shield=True):
                await asyncio.get_running_loop().create_connection(lambda: self.wire, sock=sock)
        self.stage = Stage.SSH
        self._trace(self._hop, "tcp", detail)
        return self.wire, self.wire.ssh

    def note_reach(self, error: BaseException) -> None:
        """Record in the contact, for the pacing of later dials, how far the connection got before `error` ended it."""
        if self.stage is not Stage.SSH:
            return
        if self.wire.ssh.get_extra_info("server_version"):
            self._contact.reach = Reach.GREETED
        elif (
            not isinstance(error, TimeoutError)
            and self._supplied is None
            and (self.wire.received or self.proxy is None)
        ):
            self._contact.reach = Reach.DROPPED

    async def abort(self) -> None:
        """Give up the connection, but not the link to the hop before. This completes even if it is cancelled."""
        self.wire.abort()
        if hasattr(self.wire, "ssh"):
            self.wire.ssh.abort()
        if self.proxy is not None:
            await self.proxy.aclose()

    async def _through(self, via: Link) -> None:
        session = cast(asyncssh.SSHTCPSession[bytes], self.wire)
        address = self._hop.address
        self._contact.begin()
        try:
            await via.connection.create_connection(lambda: session, address.host, address.port, window=_JUMP_WINDOW)
        except asyncssh.ChannelOpenError as error:
            if via.is_dead:
                raise via.error from error
            advice = "Check the name and port as the jump host sees them."
            if error.code == asyncssh.OPEN_ADMINISTRATIVELY_PROHIBITED:
                advice = "It prohibits forwarding: see AllowTcpForwarding and PermitOpen in its sshd_config."
            raise GatewayError(
                f"The {via.hop} cannot reach {self._hop}: {printable(error.reason)}. {advice}"
            ) from error

    async def _socket(self) -> tuple[socket.socket, str]:
        """Return a socket that is connected to the hop, and a description of it for the trace."""
        hop = self._hop
        if self._supplied is not None:
            if self._supplied.fileno() < 0:
                raise GatewayError(
                    f"The connection that the program supplied for {hop} has ended. It serves only once."
                )
            self._contact.begin()
            keep_from_forks(sock := socket.socket(fileno=self._supplied.detach()))
            return sock, "supplied by the program"
        if hop.config.proxy_command is not None:
            try:
                self.proxy = Proxy(hop.config.proxy_command, self._on_speech, may_use_terminal=self._is_first_login)
            except OSError as error:
                if files.is_passing(error):
                    raise files.Unavailable(f"Cannot start the ProxyCommand of {hop}", error) from None
                raise GatewayError(f"Cannot start the ProxyCommand of {hop}: {error}. Check SHELL.") from error
            self._contact.begin()
            sock = await self.proxy.passed_socket() if hop.config.proxy_use_fdpass else self.proxy.socket
            return sock, "through ProxyCommand"
        sources = await self._sources()
        self._contact.begin()
        try:
            sock = await network.connect(self._contact.addresses, sources)
            return sock, f"connected from port {sock.getsockname()[1]}"
        except ConnectionRefusedError as error:
            raise GatewayError(
                f"The {hop} refused the connection. Check the port, and that sshd runs there."
            ) from error
        except OSError as error:
            # A firewall's refusal can also read as "no route to host", so the routing table has the last word.
            has_no_route = error.errno in _NO_ROUTE and not self._contact.sources()
            if has_no_route or error.errno in (errno.EADDRNOTAVAIL, *files.OUT_OF_DESCRIPTORS):
                self._contact.reach = Reach.NOTHING_SENT
            raise

    async def _sources(self) -> list[str]:
        """Return the local addresses to connect from. If there are none, the system chooses."""
        config = self._hop.config
        if config.bind_address or not config.bind_interface:
            return [config.bind_address] if config.bind_address else []
        addresses = await in_thread(interface_addresses, config.bind_interface)
        if not addresses:
            raise GatewayError(
                f"Cannot connect to {self._hop}: its BindInterface, {config.bind_interface}, is down or has no address."
            )
        return addresses
