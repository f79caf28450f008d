"""Routes: the patterns that decide whether a host is reached through the gateway. Nothing here does I/O.

A route is a name (`db.internal`), a suffix (`*.internal`, at any depth), `*` for every name, an address or a network.
Names match only names, and networks only addresses. Loopback matches nothing, so it always stays on this machine.
"""

import contextlib
import functools
import ipaddress
import re
import socket
from collections.abc import Iterable
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network

from tunnelkit.model.addresses import Endpoint, is_host

Address = IPv4Address | IPv6Address

DNS_PORT = 53

_NAME_PATTERN = re.compile(r"\*|(\*\.)?([a-z0-9_-]+\.)*(?![0-9]+$)[a-z0-9_-]+")
_FORMS = (
    "expected a name (db.internal), a suffix ('*.internal'), '*' for every name, an address (10.0.0.5) "
    "or a network (10.0.0.0/8, fd00::/8), with no port or scheme"
)
_MAPPED_PREFIX = 96
"""How many bits of an IPv4-mapped address come before the IPv4 address."""


class Routes:
    """A set of routes, from patterns that `parse_route` has returned."""

    def __init__(self, patterns: Iterable[str]) -> None:
        patterns = list(patterns)
        self.networks = [ipaddress.ip_network(pattern) for pattern in patterns if "/" in pattern]
        self.names = frozenset(pattern for pattern in patterns if "/" not in pattern)
        """The names and suffixes, as they are spelt."""

    def __bool__(self) -> bool:
        return bool(self.names or self.networks)

    def covers(self, host: str) -> bool:
        """Whether a name or an address is routed. A name is not looked up."""
        address = address_of(host)
        return self.covers_name(host) if address is None else self.covers_address(address)

    def covers_address(self, address: Address) -> bool:
        """Whether a network route holds this address, which must not be IPv4-mapped."""
        return any(address in network for network in self.networks) and not _is_loopback_address(address)

    def covers_name(self, name: str) -> bool:
        """Whether a name or a suffix fits this name."""
        name = normal_name(name)
        if not name or is_loopback(name):
            return False
        return name in self.names or self.covers_domain(name.partition(".")[2])

    def covers_domain(self, domain: str) -> bool:
        """Whether a suffix fits every name under this domain."""
        labels = normal_name(domain).split(".")
        return any(".".join(["*", *labels[start:]]) in self.names for start in range(len(labels) + 1))


@functools.lru_cache(64)
def routes_of(patterns: tuple[str, ...]) -> Routes:
    """Return the routes of a `route` setting. They are cached, as a proxy needs them for every client."""
    return Routes(patterns)


def describe_way(target: Endpoint, is_routed: bool) -> str:
    """Return the line with which `-v` says where a connection went."""
    return f"Routed: {target}, through the gateway." if is_routed else f"Not routed: {target}, from this machine."


def parse_route(text: str) -> str:
    """Return a route in its normal spelling, in which an address is a network. Raises ValueError with the forms."""
    network = _network(text.removeprefix("[").removesuffix("]"))
    pattern = "" if network is None else str(network)
    if network is None:
        with contextlib.suppress(UnicodeError):
            pattern = normal_name(text.encode("idna").decode())
        is_name = _NAME_PATTERN.fullmatch(pattern) and is_host(pattern.replace("*", "a")) and not address_of(pattern)
        if not is_name or (pattern == "*" and text != "*"):  # `*.` is what `*.$DOMAIN` gives if that is unset.
            raise ValueError(_FORMS)
    if all(map(_is_loopback_address, (network[0], network[-1]))) if network else is_loopback(pattern):
        raise ValueError("loopback is never routed; for a port of the gateway itself, use a forward to localhost:PORT")
    return pattern


def address_of(host: str) -> Address | None:
    """Return the address that a host spells, or None if it is a name.

    Every spelling that the C library accepts counts, such as `127.1`, and an IPv4-mapped address is its IPv4 address.
    """
    try:
        address = ipaddress.ip_address(host if ":" in host else socket.inet_aton(host))
    except (OSError, ValueError):
        return None
    return (isinstance(address, IPv6Address) and address.ipv4_mapped) or address


def normal_name(name: str) -> str:
    """Return a host's name in the form in which names are compared: in lower case, with no final dot."""
    return name.lower().removesuffix(".")


def is_loopback(host: str) -> bool:
    """Whether a name or address means the machine that uses it. Connecting to 0.0.0.0 or :: reaches loopback too."""
    address = address_of(host)
    if address is not None:
        return _is_loopback_address(address)
    name = normal_name(host)
    return name in ("localhost", "localhost.localdomain") or name.endswith(".localhost")


def _is_loopback_address(address: Address) -> bool:
    return address.is_loopback or address.is_unspecified


def _network(text: str) -> IPv4Network | IPv6Network | None:
    try:
        network = ipaddress.ip_network(text, strict=False)
    except ValueError:
        return None
    if isinstance(network, IPv6Network) and (mapped := network[0].ipv4_mapped):
        return IPv4Network((mapped, network.prefixlen - _MAPPED_PREFIX))
    return None if "%" in text else network  # A zone names an interface of this machine.
