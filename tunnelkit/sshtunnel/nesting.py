"""Knowing which host a forwarder really logs in to, when its gateway's address is another forwarder's local port.

That is how sshtunnel's programs pass through two gateways. The same port may lead to another host a moment later, so a
host key is recorded under the name of the host behind the port, as ssh does with ProxyJump.
"""

import contextlib
from collections.abc import Iterator

from tunnelkit.model.routes import is_loopback
from tunnelkit.sshtunnel.addresses import LOOPBACK, HostPort

_places: dict[HostPort, HostPort] = {}
"""Where each local address leads that a forwarder of this process listens on."""


def real_address(host: str, port: int) -> HostPort:
    """Return where an address leads, which is the address itself unless a forwarder listens there."""
    hosts = (host, LOOPBACK, "0.0.0.0") if host == "0.0.0.0" or is_loopback(host) else (host,)
    return next((place for each in hosts if (place := _places.get((each, port)))), (host, port))


@contextlib.contextmanager
def leading(local: HostPort, gateway: HostPort, remote: HostPort) -> Iterator[None]:
    """Note for the length of the block that a `local` address leads to `remote`, as the `gateway` sees that."""
    _places[local] = place = (real_address(*gateway)[0] if is_loopback(remote[0]) else remote[0], remote[1])
    try:
        yield
    finally:
        if _places.get(local) is place:  # The port is free before the block ends, so another may have it by now.
            del _places[local]
