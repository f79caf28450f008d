"""Asking a running tunnel for its status, with no event loop.

Every other call goes through a `Peer` (peer.py), which needs asyncio. `tunnelkit ls` and `tunnelkit status` make only
this call, and loading an event loop would take them far longer than making it.
"""

import contextlib
import socket
import time

from tunnelkit.control import messages
from tunnelkit.model.status import Status

_READ_SIZE = 64 * 1024
_LEAST_WAIT = 0.1
"""How many seconds a read may take once the time is up, which it may be because another query was waited for first."""


class StatusQuery:
    """A `status` call over a connection to a control socket, which the caller closes.

    Making the query sends the call and starts its `timeout`, so several tunnels can be asked before any is waited for.
    """

    def __init__(self, sock: socket.socket, timeout: float) -> None:
        self._sock = sock
        self._deadline = time.monotonic() + timeout
        with contextlib.suppress(OSError):  # The tunnel has hung up, as `answer` will find.
            sock.sendall(messages.pack({"id": 1, "call": "status", "args": []}))

    def answer(self) -> Status | None:
        """Wait for the status, and return None if the tunnel hangs up first. Raises TimeoutError or TunnelError."""
        received = bytearray()
        with contextlib.suppress(ConnectionError, *messages.MALFORMED):
            while data := self._read():
                received += data
                for message in messages.unpack(received):
                    if "result" in message or "error" in message:
                        status: Status = messages.result_of(message)
                        return status
        return None

    def _read(self) -> bytes:
        self._sock.settimeout(max(self._deadline - time.monotonic(), _LEAST_WAIT))
        return self._sock.recv(_READ_SIZE)
