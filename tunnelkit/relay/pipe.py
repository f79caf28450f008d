"""A channel with no flow control of its own, for a protocol that controls the flow itself, as `resume` does."""

from functools import partial

import asyncssh

from tunnelkit.model.addresses import Endpoint
from tunnelkit.relay.budget import Budget
from tunnelkit.relay.channel import Channel
from tunnelkit.relay.counters import Counters
from tunnelkit.relay.opener import Opener, request_channel
from tunnelkit.ssh import asyncssh_compat
from tunnelkit.ssh.link import Link

_WINDOW = 64 * 1024 * 1024
"""No data is buffered against this window, so it only has to be too large ever to be the limit."""


class Pipe(Channel):
    """A channel that calls `on_change` after each batch of chunks. Its owner must then empty the backlog.

    A pipe is charged to no budget and shows in no counter.
    """

    def __init__(self, link: Link) -> None:
        super().__init__(link, Budget(0), Counters(), set())
        self.first_window = _WINDOW
        self._is_small = False  # The protocol puts its own small senders first, and asks for room only for the others.

    async def open(self, opener: Opener, path: str) -> bool:
        """Connect to a socket on the gateway. Returns False if that is refused. Raises LinkDied or TimeoutError."""
        request = partial(request_channel, self, Endpoint(path=path), opener.sizes(_WINDOW))
        try:
            await opener.see_through(self, request)
        except asyncssh.ChannelOpenError:
            return False
        return True

    def room(self) -> int:
        """Return how many bytes to send at once. If that is 0, `on_change` is called when it may have changed."""
        return self.quantum if self.has_room() else 0

    def send(self, data: bytes) -> None:
        """Queue `data` for the gateway, or drop it if the pipe has closed."""
        if self.accepts_data:
            self.ssh.write(data)

    def take_over_window(self, chan: asyncssh.SSHClientChannel[bytes]) -> None:
        """Leave the refills to asyncssh."""
        asyncssh_compat.silence_packets(chan)

    def data_received(self, data: bytes, datatype: object) -> None:
        self.backlog.append(data)
        self.link.wire.after_read(self._tell_owner)
