"""Taking every DNS query that a program sends to port 53, and delivering the reply as if that server had sent it.

Queries about routed names get their replies from answers.py. Any other query goes on, byte for byte, to the server that
the program asked.
"""

import asyncio
import contextlib
import os
import socket
from collections.abc import Coroutine
from dataclasses import dataclass, field

import dns.exception
import dns.message
import dns.rcode

from tunnelkit.run.routing.answers import RoutedNames, exchange_over_stream, read_message
from tunnelkit.run.routing.connections import Junction
from tunnelkit.run.routing.kernel import TrappedCall
from tunnelkit.run.routing.memory import MAX_DATAGRAM, MAX_MESSAGES, CallerMemory, SocketAddress, family_of
from tunnelkit.run.routing.takeover import LOOPBACK, Recent, SocketFacts, Takeover, inode_of, loopback_for, new_socket
from tunnelkit.runtime import sockets

MAX_QUERIES = 1024
"""How many queries and TCP clients are served at once. More are dropped, and their resolvers ask again."""

_PATIENCE = 30.0
_PLAIN_DATAGRAM = 512
"""The longest reply that a client takes over UDP, unless its query says otherwise."""


@dataclass
class Asker:
    """A program's UDP socket that has been used for a DNS query."""

    inode: int
    path: str
    """Where /proc shows it for as long as it is open."""
    address: tuple[str, int]
    """Where its replies are sent."""
    server: SocketAddress
    """The server that its next datagram seems to come from."""
    capacities: dict[int, int] = field(default_factory=dict)
    """The lengths that `disguise` has set to 0, by where they are stored."""

    @property
    def is_open(self) -> bool:
        """Whether the port is still the program's. Otherwise another user could have taken it, to ask in its name."""
        try:
            return os.stat(self.path).st_ino == self.inode
        except OSError as error:
            return isinstance(error, PermissionError)  # Its process lives, and hides its descriptors.

    def disguise(self, memory: CallerMemory, address_at: int, length_at: int) -> None:
        """Make a receiving call that is about to proceed report `server` as the datagram's source.

        musl, c-ares and dig drop a reply from anywhere else. So the server's address is stored in the program's buffer
        now, and the buffer's length is set to 0. The kernel then leaves the buffer alone, and stores the true length.
        """
        # A call that found no datagram has left the 0 behind, and the program may repeat it as it is.
        capacity = int.from_bytes(memory.read(length_at, 4), "little") or self.capacities.get(length_at, 0)
        if len(self.capacities) > MAX_MESSAGES:
            self.capacities.clear()
        self.capacities[length_at] = capacity
        memory.write(address_at, self.server.raw[:capacity])
        memory.write(length_at, bytes(4))


class DnsResponder:
    """Owns the loopback port that programs' DNS sockets are led to, and the queries that are being answered."""

    def __init__(self, names: RoutedNames, takeover: Takeover, junction: Junction) -> None:
        self.askers: Recent[int, Asker] = Recent()
        """By inode."""
        self._by_address: Recent[tuple[str, int], Asker] = Recent()
        self._names = names
        self._takeover = takeover
        self._junction = junction
        self._streams: Recent[int, None] = Recent()
        self._tasks: set[asyncio.Task[None]] = set()
        self._sock = socket.socket(socket.AF_INET, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
        self._sock.bind((LOOPBACK, 0))
        self._port = self._sock.getsockname()[1]
        asyncio.get_running_loop().add_reader(self._sock.fileno(), self._receive)

    def connect(self, call: TrappedCall, facts: SocketFacts, server: SocketAddress) -> None:
        """Connect a program's UDP or TCP socket to the responder, in place of the server. Raises OSError."""
        if facts.inode in self._streams:  # The program is asking how its `connect` went.
            return
        with self._takeover.take(call, facts) as sock:
            if facts.type == socket.SOCK_DGRAM:
                sock.connect(loopback_for(sock, self._port))
                self._remember(call, sock, server)
            else:
                self._start(self._serve_stream(self._junction.join(sock), server))
                self._streams[inode_of(sock)] = None

    def connect_unseen(self, call: TrappedCall, server: SocketAddress) -> None:
        """Do the same for a process that hides its descriptors, taking its socket for what resolvers use first."""
        with new_socket(family_of(server.raw), socket.SOCK_DGRAM | socket.SOCK_NONBLOCK) as sock:
            sock.connect(loopback_for(sock, self._port))
            call.replace_descriptor(call.descriptor, sock.fileno(), os.O_CLOEXEC)
            self._remember(call, sock, server)

    def send(self, call: TrappedCall, facts: SocketFacts, server: SocketAddress, query: bytes) -> None:
        """Take a query that a program has addressed to a server, on a socket that need not be connected."""
        asker = self.askers.get(facts.inode)
        if asker is None:
            with self._takeover.take(call, facts) as sock:
                if not sock.getsockname()[1]:
                    sock.bind(("", 0))
                asker = self._remember(call, sock, server)
        asker.server = server
        self._start(self._serve_datagram(query, asker, server))

    def _remember(self, call: TrappedCall, sock: socket.socket, server: SocketAddress) -> Asker:
        host, port = sock.getsockname()[:2]
        host = host.removeprefix("::ffff:")
        address = (LOOPBACK if host in ("0.0.0.0", "::") else host, port)
        asker = Asker(inode_of(sock), f"/proc/{call.process()}/fd/{call.descriptor}", address, server)
        self.askers[asker.inode] = self._by_address[address] = asker
        return asker

    def _receive(self) -> None:
        with contextlib.suppress(OSError):
            query, source = self._sock.recvfrom(MAX_DATAGRAM)
            if (asker := self._by_address.get(source)) is not None:
                self._start(self._serve_datagram(query, asker, asker.server))

    def _start(self, work: Coroutine[None, None, None]) -> None:
        if len(self._tasks) >= MAX_QUERIES:
            return work.close()
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _serve_datagram(self, query: bytes, asker: Asker, server: SocketAddress) -> None:
        with contextlib.suppress(OSError, dns.exception.DNSException):
            async with asyncio.timeout(_PATIENCE):
                reply = await self._reply_to(query, server, is_stream=False)
            if asker.is_open:
                asker.server = server
                self._sock.sendto(reply, asker.address)

    async def _serve_stream(self, sock: socket.socket, server: SocketAddress) -> None:
        sockets.reset_on_close(sock, False)
        reader, writer = await asyncio.open_connection(sock=sock)
        with contextlib.closing(writer), contextlib.suppress(OSError, EOFError, dns.exception.DNSException):
            while True:
                async with asyncio.timeout(_PATIENCE):
                    reply = await self._reply_to(await read_message(reader), server, is_stream=True)
                    writer.write(len(reply).to_bytes(2) + reply)
                    await writer.drain()

    async def _reply_to(self, wire: bytes, server: SocketAddress, is_stream: bool) -> bytes:
        """Raises DNSException for all but a query with one question, as anything else might hide a routed name."""
        query = dns.message.from_wire(wire, keyring=False)
        if len(query.question) != 1:
            raise dns.exception.FormError
        reply = await self._names.answer(query)
        if reply is None:
            try:
                return await _ask_locally(wire, server, is_stream)
            except (OSError, EOFError):  # The resolver then tries its next server at once, as it would have.
                reply = dns.message.make_response(query)
                reply.set_rcode(dns.rcode.SERVFAIL)
        limit = MAX_DATAGRAM if is_stream else max(query.payload, _PLAIN_DATAGRAM)
        return reply.to_wire(max_size=limit, prefer_truncation=True, want_shuffle=False)


async def _ask_locally(query: bytes, server: SocketAddress, is_stream: bool) -> bytes:
    if is_stream:
        return await exchange_over_stream(query, *await asyncio.open_connection(server.host, server.port))
    family, kind, _, _, address = socket.getaddrinfo(server.host, server.port, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind | socket.SOCK_NONBLOCK) as sock:
        sock.connect(address)
        sock.send(query)
        return await asyncio.get_running_loop().sock_recv(sock, MAX_DATAGRAM)
