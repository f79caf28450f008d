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
        """Add the port. It is on loopback whatever `bind` says, as it serves one command."""
        password = secrets.token_hex(16)
        name = PRIVATE_PREFIX + secrets.token_hex(3)
        private = PrivateProxy(password, tunnel.asked.settings.route, tunnel.asked.settings.dns)
        (forward,) = await tunnel.add([ForwardSpec("socks", Endpoint("127.0.0.1"), None, name, private=private)])
        return cls(forward, password, bool(private.route))

    def variables(self, forwards: Sequence[ForwardStatus]) -> dict[str, str]:
        """Return the variables that send a command's requests to the proxy, but not those for the tunnel's `forwards`.

        ALL_PROXY is an HTTP URL too, because several clients fail at the mere sight of a SOCKS one.
        """
        values = dict.fromkeys(_PROXY_VARIABLES, f"http://{self.forward.address}")
        # The proxy keeps all of loopback on this machine, so naming the usual spellings only saves them a detour. But
        # a forward on another address must be named. IPv6 addresses are left out, as some clients fail on them here.
        ours = [each.address for each in forwards if each.kind == "local" and each.host and ":" not in each.host]
        # With routes, the inherited list might send one of them past the proxy, and the rest goes directly anyway.
        inherited = None if self.has_routes else _inherited("no_proxy")
        values["no_proxy"] = ",".join(filter(None, [inherited, "localhost", "127.0.0.1", *ours]))
        return values | {name.upper(): value for name, value in values.items()}

    def with_password(self, variables: Mapping[str, str]) -> dict[str, str]:
        """Put the password into each URL of the proxy. Arguments never get it, because any user can read those."""
        address = self.forward.address
        url = re.compile(rf"(?<=://){re.escape(address)}\b")
        return {key: url.sub(f"tunnelkit:{self.password}@{address}", value) for key, value in variables.items()}


def past_other_proxies(routes: Routes) -> dict[str, str]:
    """Return the variables that keep a routed command from sending its routes to a proxy that the user has set."""
    if not routes or not any(map(_inherited, _PROXY_VARIABLES)):
        return {}
    names = [name.removeprefix("*") for name in sorted(routes.names)]
    networks = [str(each).removesuffix("/32") for each in routes.networks if each.version == 4]
    listed = [_inherited("no_proxy"), *names, *networks]
    value = "*" if "*" in (*routes.names, listed[0]) else ",".join(filter(None, listed))  # It counts only alone.
    return {"no_proxy": value, "NO_PROXY": value}


def _inherited(name: str) -> str | None:
    return os.environ.get(name) or os.environ.get(name.upper())
