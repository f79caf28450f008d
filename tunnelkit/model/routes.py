"""Deciding whether a host is reached through the gateway or from this machine. Nothing here does I/O."""

import ipaddress
import socket
from ipaddress import IPv4Address, IPv6Address

Address = IPv4Address | IPv6Address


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
        return address.is_loopback or address.is_unspecified
    name = normal_name(host)
    return name in ("localhost", "localhost.localdomain") or name.endswith(".localhost")
