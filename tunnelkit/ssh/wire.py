"""What lies between an asyncssh connection and the socket, or jump host's channel, that carries it.

asyncssh writes each packet by itself, and ignores backpressure. The wire batches its writes, and gauges the link in
both directions, so that channels know how much to send and to ask for.
"""

import asyncio
import time
from collections.abc import Callable
from typing import Any, cast

import asyncssh

from tunnelkit.runtime import sockets
from tunnelkit.runtime.gauge import ReceivingGauge
from tunnelkit.runtime.horizon import Horizon
from tunnelkit.ssh.throttle import Throttle

_READ = 512 * 1024
_HIGH_WATER = 256 * 1024
"""With more than this waiting for the kernel to take it, channels stop reading from their clients."""


class Wire(asyncio.BufferedProtocol):
    """Acts as an asyncio protocol towards the socket or channel (the carrier), and as a transport towards asyncssh.

    The methods without a docstring implement those two interfaces. The wire never looks inside the bytes.
    """

    ssh: asyncssh.SSHClientConnection
    """The asyncssh connection that the bytes are for. Whoever connects the wire sets it first."""
    _carrier: asyncio.Transport

    def __init__(self) -> None:
        self.closed = False
        self.ended = asyncio.Event()
        """An event that is set once asyncssh knows that the connection is gone, and has told every channel."""
        self.incoming = ReceivingGauge(Horizon())
        self.throttle = Throttle(lambda: max(self.unsent - self._batched, 0))
        self.handshake_seconds = 0.0
        """The time from the first byte to the proof of the host key, which is at least two round trips."""
        self.last_step_seconds = 0.0
        """How long the handshake's last request took to be answered: one round trip, with nothing else in its way."""
        self.spoke_last = False
        """Whether nothing has arrived since the latest write."""
        self.is_held = False
        """Whether output is held back, as it is while a login waits for its turn. Whoever clears it calls `flush`."""
        self._loop = asyncio.get_running_loop()
        self._batch: list[bytes] = []
        self._batched = 0
        self._first_byte_at = 0.0
        self._spoke_at = 0.0
        self._buffer = memoryview(bytearray(_READ))
        self._after_read: dict[Callable[[], None], None] | None = None

    @property
    def received(self) -> int:
        """How many bytes have arrived."""
        return self.incoming.confirmed

    @property
    def sent(self) -> int:
        """How many bytes have been passed to the carrier."""
        return self.throttle.gauge.sent

    @property
    def unsent(self) -> int:
        """How many bytes the other machine has not got yet, here and in the kernel."""
        sock = None if self.closed else self.get_extra_info("socket")
        return self.get_write_buffer_size() + sockets.unsent(sock) if sock else 0

    def note_end_of_handshake(self) -> None:
        """Take the handshake's times, from which the length of the path is estimated."""
        now = time.monotonic()
        self.handshake_seconds = now - self._first_byte_at
        self.last_step_seconds = now - self._spoke_at

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._carrier = cast(asyncio.Transport, transport)
        self._carrier.set_write_buffer_limits(_HIGH_WATER)
        if self.closed:  # The dial was given up while the jump host was still opening the channel.
            self._carrier.abort()
        else:
            self.ssh.connection_made(cast(asyncio.Transport, self))

    def session_started(self) -> None:
        """Do nothing. A jump host's channel expects its session to have this method."""

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._buffer

    def buffer_updated(self, nbytes: int) -> None:
        self.data_received(self._buffer[:nbytes])
        if nbytes == _READ and not self._carrier.is_closing():
            # uvloop would go on for 16 MiB, while the clients, and the other links' frames for a stream, had to wait.
            self._carrier.pause_reading()
            self._loop.call_soon(self._read_on)

    def _read_on(self) -> None:
        if not self._carrier.is_closing():
            self._carrier.resume_reading()

    def data_received(self, data: bytes | memoryview, datatype: object = None) -> None:
        now = time.monotonic()
        self._first_byte_at = self._first_byte_at or now
        self.incoming.arrive(len(data), now)
        self.spoke_last = False
        callbacks = self._after_read = {}
        if not self.closed:
            self.ssh.data_received(data)  # type: ignore[arg-type]  # asyncssh copies it.
        self._after_read = None
        for callback in callbacks:
            callback()

    def after_read(self, callback: Callable[[], None]) -> None:
        """Call `callback` when asyncssh has processed all of the current read. Repeated requests make one call."""
        if self._after_read is None:
            callback()
        else:
            self._after_read[callback] = None

    def eof_received(self) -> bool:
        self.connection_lost(None)
        return True  # asyncssh will abort the carrier itself.

    def connection_lost(self, exc: Exception | None) -> None:
        if not self.closed:
            self.ssh.connection_lost(exc)

    def pause_writing(self) -> None:
        self.throttle.pause()

    def resume_writing(self) -> None:
        self.throttle.resume()

    def write(self, data: bytes) -> None:
        if not self._batch:
            self._loop.call_soon(self.flush)
        self._batch.append(data)
        self._batched += len(data)
        if self._batched >= self.throttle.gauge.quantum:  # Anything less waits for the end of the loop's turn.
            self.flush()

    def flush(self) -> None:
        """Pass what asyncssh has written on to the carrier, unless the wire is held."""
        if self._batch and not self.is_held:
            data = b"".join(self._batch)
            self.spoke_last = True
            self._spoke_at = time.monotonic()
            self._batched = 0
            self._batch.clear()
            if not self._carrier.is_closing():
                self._carrier.write(data)
            self.throttle.add(len(data))

    def abort(self) -> None:
        """Drop the carrier. asyncssh calls this before it tells its channels, so they can see that the link is dead."""
        if not self.closed:
            self.closed = True
            self._loop.call_soon(self.ended.set)
            if hasattr(self, "_carrier"):
                self.flush()
                self._carrier.abort()

    def get_write_buffer_size(self) -> int:
        return self._batched + self._carrier.get_write_buffer_size()

    def get_extra_info(self, name: str, default: object = None) -> Any:
        return self._carrier.get_extra_info(name, default)
