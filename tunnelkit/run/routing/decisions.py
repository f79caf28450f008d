"""What the supervisor answers each trapped call with.

A call proceeds only once its address has been read and found not to be routed. Every other path, errors included, ends
with an answer of the supervisor's own, so the kernel never sends anything to a routed address.
"""

import contextlib
import errno
import logging
import os
import socket
from collections.abc import Callable

from tunnelkit.model.addresses import Endpoint
from tunnelkit.model.routes import DNS_PORT, Routes, describe_way
from tunnelkit.model.secrets import printable
from tunnelkit.run.routing.call_filter import CREDENTIAL_CALLS, Abi
from tunnelkit.run.routing.connections import RoutedConnections
from tunnelkit.run.routing.kernel import TrappedCall
from tunnelkit.run.routing.memory import CallerMemory, Memories, SocketAddress, Unreadable, family_of
from tunnelkit.run.routing.resolver import read_resolver_config
from tunnelkit.run.routing.responder import DnsResponder
from tunnelkit.run.routing.stand_ins import StandIns
from tunnelkit.run.routing.takeover import Recent, Takeover, inspect

log = logging.getLogger(__name__)

_NAME_SERVICES = (b"/run/nscd/socket", b"/run/systemd/resolve/io.systemd.Resolve")
"""glibc asks these for names if they are there, and no DNS packet is seen. Without them it sends the packet itself."""
_AVAHI = b"/run/avahi-daemon/socket"
"""glibc asks this one only for names that end in `.local`."""
_MAX_OPTION = 16
_HIDDEN = "it has changed its user or made itself non-dumpable, so tunnelkit may not look into it"


class Decisions:
    """Answers the calls of all the command's processes. There is a `responder` only if names are routed."""

    def __init__(
        self,
        abi: Abi,
        routes: Routes,
        stand_ins: StandIns,
        takeover: Takeover,
        connections: RoutedConnections,
        responder: DnsResponder | None,
    ) -> None:
        self._routes = routes
        self._stand_ins = stand_ins
        self._takeover = takeover
        self._connections = connections
        self._responder = responder
        self._memories = Memories()
        self._has_other_users = False
        self._reported: Recent[tuple[int, str], None] = Recent()
        self._targets: Recent[bytes, Endpoint] = Recent()
        """The routed addresses that have been connected to, as programs wrote them. It saves parsing them again."""
        has_local_names = any(name == "*" or name.endswith(".local") for name in routes.names)
        self._name_services = (*_NAME_SERVICES, *[_AVAHI] * has_local_names) if responder else ()
        handlers: dict[str, Callable[[TrappedCall], None]] = {
            "connect": self._connect,
            "sendto": self._send_to,
            "sendmsg": lambda call: self._send_messages(call, None, call.integer(2)),
            "sendmmsg": lambda call: self._send_messages(call, call.integer(2), call.integer(3)),
            "recvfrom": lambda call: self._receive(call, None),
            "recvmsg": lambda call: self._receive(call, 1),
            "recvmmsg": lambda call: self._receive(call, call.integer(2)),
            "setsockopt": self._set_option,
            "epoll_create": lambda call: takeover.epolls.create(call, 0),
            "epoll_create1": lambda call: takeover.epolls.create(call, call.integer(0)),
            **dict.fromkeys(("prctl", *CREDENTIAL_CALLS), self._before_hiding),
        }
        self._handlers = {abi.numbers[name]: handler for name, handler in handlers.items() if name in abi.numbers}

    def decide(self, call: TrappedCall) -> None:
        """Answer a call, or arrange for it to be answered. It raises nothing."""
        try:
            with call.as_its_user() if self._has_other_users else contextlib.nullcontext():
                self._handlers[call.number](call)
        except Unreadable:
            self._report(call, f"is refused every call with an address: {_HIDDEN}")
            call.fail(errno.EACCES)
        except OSError as error:
            call.fail(error.errno or errno.EIO)
        except Exception:
            log.exception("A call could not be routed, and is refused. This is a bug in tunnelkit: please report it.")
            call.fail(errno.EIO)

    def _connect(self, call: TrappedCall) -> None:
        with self._memories.open(call) as memory:
            raw = memory.read_address(call.arguments[1], call.integer(2))
        if known := self._targets.get(raw):
            return self._connect_routed(call, known)
        if family_of(raw) == socket.AF_UNIX and raw[2:].partition(b"\0")[0].endswith(self._name_services):
            return call.fail(errno.ENOENT)
        to = SocketAddress.parse(raw, family_of(raw))
        if to is None:
            return call.proceed()
        if target := self._target_of(to):
            if to.port != DNS_PORT:
                self._targets[raw] = target
            self._connect_routed(call, target)
        elif to.port == DNS_PORT and self._responder is not None:
            self._connect_to_dns(call, to, self._responder)
        else:
            self._log_direct(call, to)
            call.proceed()

    def _connect_routed(self, call: TrappedCall, target: Endpoint) -> None:
        try:
            facts = inspect(call)
            if facts.type == socket.SOCK_STREAM:
                self._connections.connect(call, facts, target)
            else:  # It is not reported, because resolvers connect a UDP socket to every address, just to sort them.
                call.fail(errno.ENETUNREACH)
        except OSError as error:
            why = _HIDDEN if isinstance(error, PermissionError) else error.strerror
            self._report(call, f"cannot connect to {target}: {why}")
            raise

    def _connect_to_dns(self, call: TrappedCall, server: SocketAddress, responder: DnsResponder) -> None:
        try:
            facts = inspect(call)
        except PermissionError:
            responder.connect_unseen(call, server)
        else:
            if not facts.type:
                return call.proceed()
            responder.connect(call, facts, server)
        call.succeed()

    def _send_to(self, call: TrappedCall) -> None:
        with self._memories.open(call) as memory:
            to = self._diverted(call, memory.read_address(call.arguments[4], call.integer(5)), call.integer(3))
            if to is None:
                return call.proceed()
            call.succeed(self._send(call, to, memory, [(call.arguments[1], call.arguments[2])]))

    def _send_messages(self, call: TrappedCall, count: int | None, flags: int) -> None:
        """Answer `sendmmsg` with its `count`, or `sendmsg`."""
        with self._memories.open(call) as memory:
            headers = memory.read_headers(call.arguments[1], 1 if count is None else count)
            places = [memory.read_address(each.address, each.address_length) for each in headers]
            ours = [self._diverted(call, raw, flags) for raw in places if raw]
            if not any(ours):
                return call.proceed()
            if not places[0] or ours[0] is None:  # The kernel cannot be told to send only some of the messages.
                return call.fail(errno.ENETUNREACH)
            size = self._send(call, ours[0], memory, memory.read_pieces(headers[0]))
            if count is None:
                return call.succeed(size)
            memory.write(headers[0].sent_at, size.to_bytes(4, "little"))
            call.succeed(1)  # The program calls again for the other messages.

    def _diverted(self, call: TrappedCall, raw: bytes, flags: int) -> SocketAddress | None:
        """Return the address of a sending call, if the kernel must not be left to send there. Raises OSError."""
        to = SocketAddress.parse(raw, family_of(raw) or socket.AF_INET)  # Linux takes AF_UNSPEC for AF_INET here.
        if to is None or not (self._target_of(to) or (to.port == DNS_PORT and self._responder)):
            return None
        if flags & socket.MSG_FASTOPEN:  # A kernel without TCP Fast Open says this, and programs then use `connect`.
            raise OSError(errno.EOPNOTSUPP, "TCP Fast Open is not routed")
        return None if inspect(call).type == socket.SOCK_STREAM else to  # Otherwise TCP ignores the address.

    def _send(self, call: TrappedCall, to: SocketAddress, memory: CallerMemory, pieces: list[tuple[int, int]]) -> int:
        """Take a DNS query and return its size. No other datagram can be carried, so that raises OSError."""
        target = self._target_of(to)
        if target is not None or self._responder is None or (facts := inspect(call)).type != socket.SOCK_DGRAM:
            self._report(call, f"cannot send a datagram to {target or to.host}: only TCP is routed")
            raise OSError(errno.ENETUNREACH, "only TCP is routed")
        query = memory.read_datagram(pieces)
        self._responder.send(call, facts, to, query)
        return len(query)

    def _receive(self, call: TrappedCall, count: int | None) -> None:
        """Answer `recvfrom`, or a call with `count` message headers. Each proceeds, as receiving can leak nothing."""
        assert self._responder is not None
        try:
            asker = self._responder.askers.get(os.stat(call.descriptor_path).st_ino) if self._responder.askers else None
            if asker is not None:
                with self._memories.open(call) as memory:
                    if count is None:
                        asker.disguise(memory, call.arguments[4], call.arguments[5])
                    for header in memory.read_headers(call.arguments[1], count or 0):
                        if header.address:
                            asker.disguise(memory, header.address, header.address_length_at)
        except (OSError, Unreadable):
            pass  # If the fault is in the call's arguments, the kernel reports it.
        call.proceed()

    def _set_option(self, call: TrappedCall) -> None:
        with contextlib.suppress(OSError, Unreadable), self._memories.open(call) as memory:
            value = memory.read(call.arguments[3], min(call.integer(4), _MAX_OPTION))
            self._takeover.note_option(call, call.integer(2), value)
        call.proceed()

    def _before_hiding(self, call: TrappedCall) -> None:
        self._has_other_users = os.geteuid() == 0
        with contextlib.suppress(OSError):
            self._memories.keep(call)
        call.proceed()

    def _target_of(self, to: SocketAddress) -> Endpoint | None:
        """Return what the gateway should connect to, or None if the address is not routed."""
        if host := self._stand_ins.host_of(to.address):
            return Endpoint(host, to.port)
        if not self._routes.covers_address(to.address):
            return None
        # This machine's own DNS server may lie in a routed network. The file is read each time, as a laptop moves.
        if to.port == DNS_PORT and to.address in read_resolver_config({}).servers:
            return None
        return Endpoint(str(to.address), to.port)

    def _log_direct(self, call: TrappedCall, to: SocketAddress) -> None:
        if log.isEnabledFor(logging.INFO):
            with contextlib.suppress(OSError):
                if inspect(call).type == socket.SOCK_STREAM:
                    log.info("%s", describe_way(Endpoint(to.host, to.port), is_routed=False))

    def _report(self, call: TrappedCall, problem: str) -> None:
        """Log a process's problem, once."""
        with contextlib.suppress(OSError):
            name, process = call.status("Name"), call.process()
            call.check_waiting()
            if (process, problem) not in self._reported:
                self._reported[process, problem] = None
                log.warning("%s (process %s) %s.", printable(name), process, problem)
