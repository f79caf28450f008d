"""A channel whose reader takes every byte at once, as the flow on it is controlled from above."""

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
"""Nothing is buffered against it, so it must only never be the limit."""


class Pipe(Channel):
    """It is charged to no budget and shows in no counter. `on_data` gets what arrives; `on_change` is told after."""

    def __init__(self, link: Link, on_data: Callable[[bytes], None]) -> None:
        super().__init__(link, Budget(0), Counters(), set())
        self.first_window = _WINDOW
        self.on_data = on_data

    async def open(self, opener: Opener, path: str) -> bool:
        """Connect it to a socket on the gateway. False if that is refused. Raises LinkDied or TimeoutError."""
        request = partial(request_channel, self, Endpoint(path=path), opener.sizes(_WINDOW))
        try:
            await opener.see_through(self, request)
        except asyncssh.ChannelOpenError:
            return False
        return True

    def send(self, data: bytes) -> None:
        """What is sent after it has closed is dropped."""
        if self.accepts_data:
            self.ssh.write(data)

    def take_over_window(self, chan: asyncssh.SSHClientChannel[bytes]) -> None:
        """asyncssh may go on refilling it."""
        asyncssh_compat.silence_packets(chan)

    def data_received(self, data: bytes, datatype: object) -> None:
        self.on_data(data)
        self.link.wire.after_read(self._tell_owner)
