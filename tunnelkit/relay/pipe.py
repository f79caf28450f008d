"""A channel with no flow control of its own, for a protocol that controls the flow itself, as `resume` does."""

from collections.abc import Callable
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
    """A channel that hands each chunk to `on_data` as it arrives, and calls `on_change` after each batch of them.

    A pipe is charged to no budget and shows in no counter.
    """

    def __init__(self, link: Link, on_data: Callable[[bytes], None]) -> None:
        super().__init__(link, Budget(0), Counters(), set())
        self.first_window = _WINDOW
        self.on_data = on_data

    async def open(self, opener: Opener, path: str) -> bool:
        """Connect to a socket on the gateway. Returns False if that is refused. Raises LinkDied or TimeoutError."""
        request = partial(request_channel, self, Endpoint(path=path), opener.sizes(_WINDOW))
        try:
            await opener.see_through(self, request)
        except asyncssh.ChannelOpenError:
            return False
        return True

    def send(self, data: bytes) -> None:
        """Queue `data` for the gateway, or drop it if the pipe has closed."""
        if self.accepts_data:
            self.ssh.write(data)

    def take_over_window(self, chan: asyncssh.SSHClientChannel[bytes]) -> None:
        """Leave the refills to asyncssh."""
        asyncssh_compat.silence_packets(chan)

    def data_received(self, data: bytes, datatype: object) -> None:
        self.on_data(data)
        self.link.wire.after_read(self._tell_owner)
