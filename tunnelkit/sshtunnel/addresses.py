"""Addresses as sshtunnel writes them: a `(host, port)` tuple, or the path of a local unix socket.

The checks raise AssertionError or ValueError just where sshtunnel does, because programs catch those.
"""

import os
from collections.abc import Sequence
from dataclasses import dataclass

HostPort = tuple[str, int]
BindAddress = HostPort | str
"""Where a tunnel listens: a host and port, or the path of a unix socket."""
LocalAddress = BindAddress | tuple[str]
"""A local address may leave out its port."""

LOOPBACK = "127.0.0.1"
"""The address to listen on if no address is given. sshtunnel listens on every interface, which exposes the target."""

ANY_PORT = 0
"""The port number that asks the kernel for any free port."""

SSH_PORT = 22
"""The port of a gateway or a proxy for which none is given."""


@dataclass(frozen=True)
class Binding:
    """One tunnel: where it listens here, and where it leads from the gateway."""

    local: BindAddress
    remote: HostPort

    def __str__(self) -> str:
        return f"{address_to_str(self.local)} -> {address_to_str(self.remote)}"


def check_host(host: object) -> None:
    """Raise AssertionError unless the host is a string."""
    if not isinstance(host, str):
        raise AssertionError(f"A host must be a string, not {type(host).__name__}.")


def check_port(port: object) -> None:
    """Raise AssertionError unless the port is an integer of 0 or more."""
    if not isinstance(port, int):
        raise AssertionError(f"A port must be an integer, not {type(port).__name__}.")
    if port < 0:
        raise AssertionError(f"A port cannot be negative, as {port} is.")


def check_address(address: object) -> None:
    """Raise AssertionError for a bad host or port, and ValueError for anything else that is not an address."""
    if isinstance(address, tuple):
        check_host(address[0])
        check_port(address[1])
    elif not isinstance(address, str):
        raise ValueError(f"An address must be a (host, port) tuple or a socket's path, not {type(address).__name__}.")
    elif os.name != "posix":
        raise ValueError("This system has no unix sockets. Give a (host, port) tuple.")
    elif not os.path.exists(address) and not os.access(os.path.dirname(address), os.W_OK):
        raise ValueError(f"No socket can be made at {address}. Give a path in a writable folder, or (host, port).")


def check_addresses(address_list: Sequence[object], is_remote: bool = False) -> None:
    """Check each address as `check_address` does. A remote one must be a tuple."""
    for address in address_list:
        if is_remote and not isinstance(address, tuple):
            raise AssertionError(f"A remote address must be a (host, port) tuple, not {type(address).__name__}.")
        if not isinstance(address, tuple | str):
            raise AssertionError(f"A local address must be a tuple or a path, not {type(address).__name__}.")
        check_address(address)


def address_to_str(address: object) -> str:
    """Return `host:port` for a tuple, and the path for a socket."""
    if isinstance(address, tuple):
        return f"{address[0]}:{address[1]}"
    return str(address)


def bracketed(host: str) -> str:
    """Return the host as tunnelkit writes it, with an IPv6 address in brackets."""
    is_bare_ipv6 = host.count(":") > 1 and "[" not in host
    return f"[{host}]" if is_bare_ipv6 else host


def pair_up(local_addresses: Sequence[LocalAddress], remote_addresses: Sequence[HostPort]) -> list[Binding]:
    """Check the addresses and match them by position. A remote one with no partner gets a free port on loopback."""
    if not remote_addresses:
        raise ValueError("The tunnel leads nowhere. Give remote_bind_address or remote_bind_addresses.")
    check_addresses(remote_addresses, is_remote=True)

    listeners = [_completed(address) for address in local_addresses]
    check_addresses(listeners)
    missing = len(remote_addresses) - len(listeners)
    if missing < 0:
        raise ValueError("There are more local addresses than remote ones. Each needs a remote address to lead to.")
    listeners += [(LOOPBACK, ANY_PORT)] * missing
    return [Binding(local, remote) for local, remote in zip(listeners, remote_addresses, strict=True)]


def _completed(address: LocalAddress) -> BindAddress:
    """Fill in what a local address leaves out. An empty host is no address, so it means loopback."""
    if not isinstance(address, tuple):
        return address
    host = LOOPBACK if address[0] == "" else address[0]
    port = ANY_PORT if len(address) == 1 else address[1]
    return (host, port)
