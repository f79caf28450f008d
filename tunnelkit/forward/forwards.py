"""Forwards: a listener and the target that it leads to. Those that listen on this machine are here."""

import asyncio
import socket
from collections.abc import Awaitable, Callable

from tunnelkit.addressing import Addressed
from tunnelkit.config.addresses import ForwardSpec
from tunnelkit.errors import TunnelError
from tunnelkit.forward import socks
from tunnelkit.forward.channel import Channel
from tunnelkit.forward.counters import Counters, summed
from tunnelkit.forward.hub import FLUSH_PATIENCE, Hub
from tunnelkit.forward.listener import Listener
from tunnelkit.forward.relay import Relay
from tunnelkit.ssh.link import Link
from tunnelkit.status import ForwardStatus


class Forward(Addressed):
    """One of a tunnel's forwards: `name`, `target`, `kind`, `host`, `port`, `address`, `url` and `aclose()`."""

    def __init__(self, hub: Hub, spec: ForwardSpec, on_close: Callable[["Forward"], None]) -> None:
        super().__init__(spec.name, spec.kind, str(spec.target) if spec.target else None, spec.listen)
        self._hub, self._spec, self._on_close = hub, spec, on_close
        self._counters = Counters(spec.name)
        self._settled_on: Link | None = None
        self._settling = asyncio.Lock()
        self._problem: TunnelError | None = None

    async def aclose(self) -> None:
        """Stop listening, pass on what its clients have sent, and reset those still there. Others are untouched."""
        try:
            self._stop_listening(serve_waiting=True)
            await self._hub.flush(max(self._hub.settings.drain, FLUSH_PATIENCE), self._counters)
        finally:
            self._hub.reset(self._counters)
            self._on_close(self)

    def _status(self) -> ForwardStatus:
        host, port = (None, None) if self._listen.path else (self.host, self.port)
        return ForwardStatus(self.name, self.target, host, port, self.address, self.kind, **summed([self._counters]))

    async def _settle(self, link: Link) -> None:
        """Do what this forward needs done once on each link. Raises TunnelError; returns early if the link dies."""
        async with self._settling:
            if self._settled_on is not link:
                try:
                    await self._set_up_on(link)
                except TunnelError as error:
                    self._problem = error
                    raise
                self._settled_on, self._problem = link, None

    async def _listen_here(self, remembered_port: int) -> None:
        """Bind whatever this forward has on this machine."""

    async def _set_up_on(self, link: Link) -> None:
        raise NotImplementedError

    def _stop_listening(self, serve_waiting: bool = False) -> None:
        raise NotImplementedError


class LocalForward(Forward):
    """Leads to one target or, for SOCKS, to whichever each client names."""

    def __init__(self, hub: Hub, spec: ForwardSpec, on_close: Callable[[Forward], None]) -> None:
        super().__init__(hub, spec, on_close)
        self._listener = Listener(hub, self._counters, self._serve)

    async def _listen_here(self, remembered_port: int) -> None:
        self._listen = await self._listener.bind(self._spec.listen, remembered_port)

    async def _set_up_on(self, link: Link) -> None:
        if self._hub.settings.check and self._spec.target is not None:
            channel = await self._hub.connect_on(link, self._spec.target, Counters())
            if channel is not None:
                channel.discard()

    def _stop_listening(self, serve_waiting: bool = False) -> None:
        self._listener.close(serve_waiting)

    def _serve(self, client: socket.socket) -> None:
        self._hub.serve(client, self._counters, self._open_for)

    def _open_for(self, relay: Relay) -> Awaitable[Channel]:
        if self._spec.target is None:
            return socks.open_for(self._hub, relay)
        return self._hub.connect(self._spec.target, self._counters, relay.sock)
