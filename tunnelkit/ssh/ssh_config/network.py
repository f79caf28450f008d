"""The resolver's contact with the network: it looks up names and lists this machine's addresses. Every call blocks."""

import os
import socket
import struct
import sys
from collections.abc import Iterator
from ipaddress import IPv4Address, IPv6Address, ip_address

from tunnelkit.errors import GatewayError

if sys.platform != "win32":
    import fcntl

FAMILIES = {"any": socket.AF_UNSPEC, "inet": socket.AF_INET, "inet6": socket.AF_INET6}
"""The socket family for each value of AddressFamily."""

# These come from <net/if.h> and <sys/ioctl.h>. A `struct ifreq` is a name, then a union that starts with the flags.
_SIOCGIFFLAGS = 0x8913 if sys.platform == "linux" else 0xC0206911
_IFREQ = struct.Struct("16sH22x")
_IFF_UP = 1


def look_up(name: str, family: str) -> str | None:
    """Return the name at the end of `name`'s CNAME records, or None if it does not resolve.

    As in ssh, a name server that does not answer counts as a name that does not resolve. A failure of this machine,
    such as a lack of descriptors, raises GatewayError.
    """
    try:
        # The name goes as bytes, because Python would put text through IDNA and ssh does not.
        found = socket.getaddrinfo(
            os.fsencode(name), None, FAMILIES[family], socket.SOCK_STREAM, 0, socket.AI_CANONNAME
        )
    except (socket.gaierror, UnicodeError):
        return None
    except OSError as error:
        raise GatewayError(f"Cannot look up {name} just now: {error.strerror}. Try again.") from error
    _, _, _, target, _ = found[0]
    return target or name


def interface_addresses(name: str) -> list[str]:
    """Return the addresses of an interface, for `BindInterface`. The list is empty if it is missing or down.

    As in ssh, loopback and link-local addresses come last, so bind to the first that has the right family. A link-local
    IPv6 address has its zone, as in `fe80::1%eth0`. Blocks, and raises OSError if the system cannot list interfaces.
    """
    addresses = [address for interface, address in local_addresses() if interface == name]
    addresses.sort(key=lambda address: address.is_loopback or (address.version == 6 and address.is_link_local))
    return [str(address) for address in addresses]


def local_addresses() -> Iterator[tuple[str, IPv4Address | IPv6Address]]:
    """Yield each address of each interface that is up, after that interface's name. Raises OSError."""
    # This import is lazy because it runs a program to find the C library, and few configs need it.
    import ifaddr

    for adapter in ifaddr.get_adapters():
        for entry in adapter.ips if _is_up(adapter.name) else ():
            text, _, scope = (entry.ip, 0, 0) if isinstance(entry.ip, str) else entry.ip
            zone = scope if sys.platform == "win32" else adapter.name
            yield adapter.nice_name, ip_address(f"{text}%{zone}" if scope else text)


def _is_up(name: str) -> bool:
    """Return whether an interface is up. One that is down can keep its address, and ifaddr lists it all the same."""
    if sys.platform == "win32":
        return True
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        try:
            reply = fcntl.ioctl(probe, _SIOCGIFFLAGS, _IFREQ.pack(os.fsencode(name), 0))
        except OSError:
            return False  # The interface has gone since it was listed.
    _, flags = _IFREQ.unpack(reply)
    return bool(flags & _IFF_UP)
