"""The proxy that `run --proxy` adds to a tunnel for one command, and the variables that point the command at it."""

import os
import re
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from tunnelkit.control.handle import TunnelHandle
from tunnelkit.model.addresses import Endpoint, ForwardSpec, PrivateProxy
from tunnelkit.model.routes import Routes
from tunnelkit.model.status import ForwardStatus
from tunnelkit.run.variables import PRIVATE_PREFIX

_PROXY_VARIABLES = ("http_proxy", "https_proxy", "all_proxy")


@dataclass(frozen=True, repr=False)
class CommandProxy:
    """A proxy port with a random password. It lasts until the handle that it was added through is closed."""

    forward: ForwardStatus
    password: str
    has_routes: bool

    @classmethod
    async def add_to(cls, tunnel: TunnelHandle) -> Self:
        """Add the proxy's port to a tunnel, and return the proxy. Raises TunnelError.

        The port is on loopback whatever the `bind` setting says, because it serves only one local command.
        """
        password = secrets.token_hex(16)
        name = PRIVATE_PREFIX + secrets.token_hex(3)
        private = PrivateProxy(password, tunnel.asked.settings.route, tunnel.asked.settings.dns)
        (forward,) = await tunnel.add([ForwardSpec("socks", Endpoint("127.0.0.1"), None, name, private=private)])
        return cls(forward, password, bool(private.route))

    def variables(self, forwards: Sequence[ForwardStatus]) -> dict[str, str]:
        """Return http_proxy and the related variables, which send a command's requests to the proxy.

        no_proxy exempts the addresses of the tunnel's `forwards`. ALL_PROXY is an HTTP URL too, because several clients
        fail if it holds a SOCKS URL. The URLs lack the password until `with_password` adds it.
        """
        values = dict.fromkeys(_PROXY_VARIABLES, f"http://{self.forward.address}")
        # The proxy itself connects to loopback addresses on this machine, so listing localhost and 127.0.0.1 only saves
        # a detour. A forward that listens on another address must be listed, or requests for it would go to the
        # gateway. IPv6 addresses are left out, as some clients cannot parse them in no_proxy.
        ours = [each.address for each in forwards if each.kind == "local" and each.host and ":" not in each.host]
        # With routes, the user's own no_proxy is dropped, as it might make a routed host bypass the proxy. The proxy
        # connects directly to hosts that are not routed anyway.
        inherited = None if self.has_routes else _inherited("no_proxy")
        values["no_proxy"] = ",".join(filter(None, [inherited, "localhost", "127.0.0.1", *ours]))
        return values | {name.upper(): value for name, value in values.items()}

    def with_password(self, variables: Mapping[str, str]) -> dict[str, str]:
        """Return `variables` with the user name and password put into each URL of the proxy.

        Only variables get the password. Any user of the machine can read a command's arguments.
        """
        address = self.forward.address
        url = re.compile(rf"(?<=://){re.escape(address)}\b")
        return {key: url.sub(f"tunnelkit:{self.password}@{address}", value) for key, value in variables.items()}


def past_other_proxies(routes: Routes) -> dict[str, str]:
    """Return no_proxy and NO_PROXY with the routes added, or nothing if there is no route or the user has no proxy.

    Without this, the command would send its requests for routed hosts to the user's proxy, and not through the tunnel.
    """
    if not routes or not any(map(_inherited, _PROXY_VARIABLES)):
        return {}
    names = [name.removeprefix("*") for name in sorted(routes.names)]
    networks = [str(each).removesuffix("/32") for each in routes.networks if each.version == 4]
    listed = [_inherited("no_proxy"), *names, *networks]
    # Clients take `*` to mean every host only if it is the whole value.
    value = "*" if "*" in (*routes.names, listed[0]) else ",".join(filter(None, listed))
    return {"no_proxy": value, "NO_PROXY": value}


def _inherited(name: str) -> str | None:
    return os.environ.get(name) or os.environ.get(name.upper())
