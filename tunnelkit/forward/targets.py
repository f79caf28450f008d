"""How a local forward chooses the target for a client. proxy.py and instances.py have the other two ways."""

import socket
from functools import partial
from typing import Protocol

from tunnelkit.model.addresses import Endpoint
from tunnelkit.relay.counters import Counters
from tunnelkit.relay.opener import Opener
from tunnelkit.relay.upstream import Upstream
from tunnelkit.runtime import sockets
from tunnelkit.ssh.link import Link


class TargetSource(Protocol):
    """The part of a local forward that chooses each client's target, and opens the way to it."""

    async def open_for(self, client: socket.socket) -> Upstream:
        """Return an upstream for this client, which the caller then owns.

        Raises TunnelError or OSError, having counted any failure that is not the client's own doing.
        """

    async def check(self, link: Link) -> None:
        """Make sure that the target answers on this link. Raises TargetError or LinkDied."""


class FixedTarget:
    """A target source that leads every client to the same target."""

    def __init__(self, target: Endpoint, opener: Opener, counters: Counters) -> None:
        self._target = target
        self._opener = opener
        self._counters = counters

    async def open_for(self, client: socket.socket) -> Upstream:
        return await self._opener.open(self._target, self._counters, partial(sockets.was_reset, client), eager=True)

    async def check(self, link: Link) -> None:
        channel = await self._opener.open_on(link, self._target, Counters())
        channel.discard()
