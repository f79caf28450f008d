"""A reverse forward with no target: a SOCKS proxy on the gateway, whose clients reach targets on this side."""

import socket

from tunnelkit.errors import TargetError
from tunnelkit.forward import socks
from tunnelkit.forward.base import Resources
from tunnelkit.forward.handshake import BadRequest, read_in_time
from tunnelkit.forward.reverse import ReverseForward
from tunnelkit.model.addresses import Endpoint, ForwardSpec
from tunnelkit.relay.channel import Channel
from tunnelkit.runtime.tasks import Job, Notifier
from tunnelkit.ssh.link import Link
from tunnelkit.ssh.ssh_config.forwards import permits_remote_open


class ReverseProxy(ReverseForward):
    """A SOCKS proxy on the gateway. Beside its relays, it owns the clients that have yet to name their target."""

    def __init__(self, spec: ForwardSpec, resources: Resources) -> None:
        super().__init__(spec, resources)
        self._greeting: dict[Channel, Job] = {}

    def reset_clients(self) -> None:
        for job in self._greeting.values():
            job.cancel()
        super().reset_clients()

    async def _accept(self, link: Link) -> Channel:
        self._admit()
        channel = self._new_channel(link)
        self._greeting[channel] = self._resources.tasks.spawn(self._greet, channel)
        return channel

    async def _greet(self, channel: Channel) -> None:
        target = None
        try:
            target = await self._negotiate(channel)
        except (BadRequest, TargetError, OSError):
            pass  # The failure has been counted, and the client has been told.
        finally:
            del self._greeting[channel]
            if target is None:
                channel.discard(flush=True)
                self._resources.admission.release()
        if target is not None:
            self._relay(target, channel)

    async def _negotiate(self, channel: Channel) -> socket.socket:
        client = _ChannelClient(channel)
        try:
            request = await read_in_time(socks.read_request, client.read, client.write, self.counters)
        except BadRequest as problem:
            await client.write(problem.reply)
            raise
        try:
            self._check_permitted(request.target, channel.link)
            target = await self._reach(request.target)
        except TargetError as error:
            await client.write(request.refusal(error))
            raise
        await client.write(request.success)
        return target

    def _check_permitted(self, target: Endpoint, link: Link) -> None:
        if not permits_remote_open(link.hop.config.permit_remote_open, target.host, target.port):
            message = f"A client of {self.name} asked for {target}, which PermitRemoteOpen does not allow."
            self.counters.failed("target_prohibited", message)
            raise TargetError(message, "prohibited")


class _ChannelClient:
    """The `read` and `write` of a handshake over a channel. What follows the handshake stays in the backlog."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._changes = Notifier()
        channel.on_change = self._changes.notify

    async def read(self, size: int) -> bytes:
        channel = self._channel
        await self._changes.until(lambda: channel.buffered >= size or channel.eof or channel.closed)
        if channel.buffered < size:
            raise ConnectionResetError
        return channel.take_exactly(size)

    async def write(self, data: bytes) -> None:
        if self._channel.has_opened and self._channel.accepts_data:
            self._channel.write(data)
