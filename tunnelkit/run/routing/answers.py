"""The replies to DNS queries about routed names. A query about any other name is not answered here."""

import asyncio
import contextlib
import logging
import socket

import dns.exception
import dns.flags
import dns.message
import dns.rcode
import dns.rdata
import dns.reversename
import dns.rrset
from dns.rdataclass import IN
from dns.rdatatype import AAAA, HTTPS, PTR, SRV, SVCB, A, RdataType
from dns.rdtypes.svcbbase import ParamKey

from tunnelkit.model.addresses import Endpoint, is_host
from tunnelkit.model.routes import Address, Routes, address_of, normal_name
from tunnelkit.run.routing.connections import RoutedConnections
from tunnelkit.run.routing.stand_ins import StandIns

log = logging.getLogger(__name__)

_TTL = 60
_VERSIONS = {A: 4, AAAA: 6}
_ADDRESS_HINTS = (ParamKey.IPV4HINT, ParamKey.IPV6HINT)


class RoutedNames:
    """Answers for routed names: with stand-ins alone or, given the `dns` setting's `server`, with what that says."""

    def __init__(
        self,
        routes: Routes,
        search: list[str],
        server: Endpoint | None,
        stand_ins: StandIns,
        connections: RoutedConnections,
    ) -> None:
        self._routes = routes
        self._search = search
        self._server = server
        self._stand_ins = stand_ins
        self._connections = connections
        self._has_advised_dns = False

    async def answer(self, query: dns.message.Message) -> dns.message.Message | None:
        """Return the reply to a query with one question, or None if the local resolver may be asked."""
        question = query.question[0]
        name = normal_name(question.name.to_text())
        address = None
        if name.endswith((".in-addr.arpa", ".ip6.arpa")):
            with contextlib.suppress(dns.exception.DNSException, ValueError):
                address = address_of(dns.reversename.to_address(question.name))
        if address is not None and (host := self._stand_ins.host_of(address)):
            return (
                _record_reply(query, PTR, f"{host}.")
                if address_of(host) is None
                else _empty_reply(query, dns.rcode.NXDOMAIN)
            )
        if not (self._routes.covers_name(name) if address is None else self._routes.covers_address(address)):
            return _empty_reply(query, dns.rcode.NXDOMAIN) if self._is_searched_for(name) else None
        try:
            self._connections.check_tunnel()
        except OSError:
            return _empty_reply(query, dns.rcode.REFUSED)
        try:
            if self._server is not None:
                return await self._ask_through_gateway(query, self._server)
            if address is not None or not is_host(name):
                return _empty_reply(query, dns.rcode.NXDOMAIN)
            return self._make_up(query, name)
        except (OSError, EOFError, OverflowError, dns.exception.DNSException) as error:
            log.info("%s could not be looked up through the gateway: %s", name, error)
            return _empty_reply(query, dns.rcode.SERVFAIL)

    def _is_searched_for(self, name: str) -> bool:
        """Whether this is a routed name with a search domain appended. A local wildcard record might answer that."""
        stems = (name.removesuffix(f".{domain}") for domain in self._search if name.endswith(f".{domain}"))
        return any(map(self._routes.covers_name, stems))

    def _make_up(self, query: dns.message.Message, name: str) -> dns.message.Message:
        kind = query.question[0].rdtype
        if kind in _VERSIONS:
            return _record_reply(query, kind, str(self._stand_ins.give(name, _VERSIONS[kind])))
        if kind == SRV and not self._has_advised_dns:
            self._has_advised_dns = True
            log.warning("The SRV records of %s were asked for. For those, name a DNS server with --dns.", name)
        return _empty_reply(query, dns.rcode.NOERROR)

    async def _ask_through_gateway(self, query: dns.message.Message, server: Endpoint) -> dns.message.Message:
        ours, theirs = socket.socketpair()
        self._connections.hand_over(theirs, server, is_awaited=False)
        reply = dns.message.from_wire(
            await exchange_over_stream(query.to_wire(), *await asyncio.open_connection(sock=ours))
        )
        reply.flags &= ~dns.flags.AD  # What is changed below is no longer what was signed.
        for section in (reply.answer, reply.authority, reply.additional):
            for index, records in enumerate(section):
                if records.rdclass == IN:
                    section[index] = dns.rrset.from_rdata_list(records.name, records.ttl, [*map(self._routed, records)])
        return reply

    def _routed(self, record: dns.rdata.Rdata) -> dns.rdata.Rdata:
        """Return a record with no address in it that a program would try locally. The gateway's 127.0.0.1 is one."""
        if record.rdtype in (SVCB, HTTPS):
            parameters = record.params.items()  # type: ignore[attr-defined]
            hints = (*_ADDRESS_HINTS, ParamKey.MANDATORY)  # The last may list the first two.
            return record.replace(params={key: value for key, value in parameters if key not in hints})
        if record.rdtype not in _VERSIONS:
            return record
        address: Address | None = address_of(record.to_text())
        if address is not None and self._routes.covers_address(address):
            return record
        return record.replace(address=str(self._stand_ins.give(str(address), _VERSIONS[record.rdtype])))


async def read_message(reader: asyncio.StreamReader) -> bytes:
    """Read one DNS message from a stream, where its length comes first. Raises EOFError or OSError."""
    return await reader.readexactly(int.from_bytes(await reader.readexactly(2)))


async def exchange_over_stream(query: bytes, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> bytes:
    """Send a query, return its reply and close the stream. Raises EOFError or OSError."""
    with contextlib.closing(writer):
        writer.write(len(query).to_bytes(2) + query)
        return await read_message(reader)


def _empty_reply(query: dns.message.Message, code: dns.rcode.Rcode) -> dns.message.Message:
    reply = dns.message.make_response(query, recursion_available=True)
    reply.set_rcode(code)
    return reply


def _record_reply(query: dns.message.Message, kind: RdataType, value: str) -> dns.message.Message:
    reply = dns.message.make_response(query, recursion_available=True)
    if query.question[0].rdtype == kind:
        reply.answer.append(dns.rrset.from_text(query.question[0].name, _TTL, IN, kind, value))
    return reply
