"""The streams that a tunnel holds open for another process. borrowed.py is the other side.

Each call moves one chunk and is answered when that is done, so a reader that stalls holds back its writer.
"""

import contextlib
from collections.abc import Iterator
from typing import cast

import anyio

from tunnelkit.errors import GatewayError, TunnelError
from tunnelkit.relay.remote import RemoteCommand
from tunnelkit.relay.stream import LinkLost, Stream
from tunnelkit.relay.upstream import READ_SIZE

MAX_STREAMS = 1024
"""For each caller."""


class LentStreams:
    """Owns one caller's streams, by the numbers that the caller gave them."""

    def __init__(self) -> None:
        self._streams: dict[int, Stream] = {}

    def check_room(self) -> None:
        if len(self._streams) >= MAX_STREAMS:
            raise TunnelError(f"A running tunnel lends a process at most {MAX_STREAMS} streams at once. Use a forward.")

    def add(self, number: int, stream: Stream) -> None:
        self._streams[number] = stream

    @contextlib.contextmanager
    def using(self, number: int) -> Iterator[Stream]:
        """The stream, with its errors as ones that can travel."""
        if number not in self._streams:
            raise GatewayError("The stream has been closed.")
        try:
            yield self._streams[number]
        except LinkLost as error:  # The caller's own stream adds the rest of the message.
            raise GatewayError(str(error.__cause__)) from None
        except anyio.ClosedResourceError:
            raise GatewayError("The running tunnel was closed.") from None

    @contextlib.contextmanager
    def using_command(self, number: int) -> Iterator[RemoteCommand]:
        with self.using(number) as stream:
            yield cast(RemoteCommand, stream)

    async def receive(self, number: int) -> bytes:
        """What has arrived, or nothing after the target's EOF."""
        data = b""
        with self.using(number) as stream, contextlib.suppress(anyio.EndOfStream):
            data = await stream.receive(READ_SIZE)
            with contextlib.suppress(TunnelError, anyio.ClosedResourceError):  # The next call meets it again.
                while stream.readable and len(data) < READ_SIZE:
                    data += await stream.receive(READ_SIZE - len(data))
        return data

    async def close(self, number: int) -> None:
        if number in self._streams:
            await self._streams.pop(number).aclose()

    async def close_all(self) -> None:
        with anyio.CancelScope(shield=True):
            for number in list(self._streams):
                await self.close(number)
