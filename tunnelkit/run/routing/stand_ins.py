"""Stand-in addresses: what a program is told when it looks up a routed name. It does no I/O.

A program connects to an address, and not to a name. The stand-in is how the supervisor learns, in `connect`, which name
was meant. No packet is ever sent to one.
"""

import random
from ipaddress import IPv4Address, IPv6Address

from tunnelkit.model.routes import Address

MAX_HOSTS = 32768

_FIRST_IPV4 = int(IPv4Address("198.19.0.0"))
"""198.18.0.0/15 is reserved for benchmarks. Proxies that also use it for stand-ins fill it from the lower half."""
_ADDRESSES = 65536


class StandIns:
    """The stand-ins of one command. Only an address that was given out is one, and it never changes its meaning."""

    def __init__(self) -> None:
        self._first_ipv6 = (0xFD << 88 | random.getrandbits(88)) << 32  # A unique local prefix, as RFC 4193 makes them.
        self._numbers: dict[str, int] = {}
        self._hosts: dict[Address, str] = {}

    def give(self, host: str, version: int) -> Address:
        """Return the IPv4 or IPv6 stand-in for a name or an address, as the gateway knows it. Raises OverflowError."""
        if host not in self._numbers:
            if len(self._numbers) >= MAX_HOSTS:
                raise OverflowError(f"More than {MAX_HOSTS} routed names have been looked up.")
            # It is random, so that an address that a program saved during an earlier run does not lead to another host.
            number = 0
            while number % 256 in (0, 255) or IPv4Address(_FIRST_IPV4 + number) in self._hosts:
                number = random.randrange(_ADDRESSES)
            self._numbers[host] = number
            self._hosts |= {IPv4Address(_FIRST_IPV4 + number): host, IPv6Address(self._first_ipv6 + number): host}
        number = self._numbers[host]
        return IPv4Address(_FIRST_IPV4 + number) if version == 4 else IPv6Address(self._first_ipv6 + number)

    def host_of(self, address: Address) -> str | None:
        """Return what an address stands for, or None if it is not a stand-in."""
        return self._hosts.get(address)
