"""Finding out whether a host is routed, and at which addresses, for a proxy or for `doctor`.

A name is routed if a route fits it, or if this machine's resolver gives it an address that a route covers. A name that
a route fits is never told to that resolver.
"""

import socket
from collections.abc import Awaitable, Callable
from typing import NamedTuple

import anyio
from anyio.streams.buffered import BufferedByteReceiveStream

from tunnelkit.errors import TargetError
from tunnelkit.model.addresses import Endpoint, parse_endpoint
from tunnelkit.model.routes import Routes, address_of
from tunnelkit.relay.stream import Stream
from tunnelkit.runtime.threads import in_thread

Connect = Callable[[Endpoint], Awaitable[Stream]]
"""Opens a stream through the gateway."""


class Location(NamedTuple):
    """Where a host is."""

    is_routed: bool
    hosts: list[str]
    """What to connect to, from the gateway or else from this machine, in order of preference. It is never empty."""


async def locate(host: str, routes: Routes, dns: str | None, connect: Connect, timeout: float) -> Location:
    """Look a name or an address up. `dns` is the setting of that name. Raises TunnelError."""
    if (address := address_of(host)) is not None:
        return Location(routes.covers_address(address), [str(address)])
    if routes.covers_name(host):
        return Location(True, await _ask_server(host, parse_endpoint(dns), connect, timeout) if dns else [host])
    try:
        found = [str(each[4][0]) for each in await in_thread(socket.getaddrinfo, host, None, 0, socket.SOCK_STREAM)]
    except OSError as error:
        raise TargetError(f"{host} is not routed, and this machine cannot look it up: {error.strerror}.") from None
    routed = list(filter(routes.covers, found))
    return Location(bool(routed), routed or found)


async def _ask_server(name: str, server: Endpoint, connect: Connect, timeout: float) -> list[str]:
    """Return a name's IPv4 addresses or, if it has none, its IPv6 ones. The server is asked over TCP."""
    import dns.exception  # dnspython takes a tenth of a second to load, and most tunnels never need it.
    import dns.message

    for kind in ("A", "AAAA"):
        stream = await connect(server)
        try:
            with anyio.fail_after(timeout):
                query = dns.message.make_query(name, kind)
                await stream.send(query.to_wire(prepend_length=True))
                reader = BufferedByteReceiveStream(stream)
                size = int.from_bytes(await reader.receive_exactly(2))
                reply = dns.message.from_wire(await reader.receive_exactly(size))
        except (TimeoutError, anyio.IncompleteRead, anyio.ClosedResourceError, dns.exception.DNSException):
            raise TargetError(f"The DNS server {server} gave no usable answer for {name}.") from None
        finally:
            stream.abort()
        if found := [str(each) for records in reply.answer if records.rdtype.name == kind for each in records]:
            return found
    raise TargetError(f"The DNS server {server} has no address for {name}.")
