"""The messages between `run` and its supervisor. Each is a JSON list that starts with its kind, and may carry a file.

From `run`:
    start                   with a file that holds the `Orders`, which may be too long for a message
    answered NUMBER ERRNO   the target of that connection has answered, or the connection has failed with ERRNO

From the supervisor:
    unable WHY              this machine cannot route, and the command has not started
    not_run ERRNO           the command cannot be executed
    started PID             with a pidfd of the command
    connection HOST PORT NUMBER
                            with a socket to relay to that target; NUMBER is null unless a program waits for an answer
    log LEVEL TEXT
    ended STATUS IS_LAST    the command has ended; IS_LAST says that it left no process, so the supervisor ends too

Both ends are of the same release, as `run` starts the supervisor from its own installation.
"""

import asyncio
import contextlib
import json
import os
import socket
from collections import deque
from collections.abc import Callable
from typing import Any, TypedDict

MAX_WAITING = 4096
"""How many messages may wait for the other process before `is_full`."""

_MAX_MESSAGE = 16384
_FILE = (1, 1)
"""SOL_SOCKET and SCM_RIGHTS, which mark a descriptor that travels with a message."""
_BATCH = 64
"""How many messages are taken at once. Connections that start together share the packets that open them."""

Receiver = Callable[[list[Any], int | None], None]
"""Is given each message, and takes over its descriptor."""


class Orders(TypedDict):
    """What the supervisor is to run, and how."""

    words: list[str]
    environment: dict[str, str]
    blocked_signals: list[int]
    routes: list[str]
    dns: str | None
    log_level: int


class MessagePipe:
    """One end of a SOCK_SEQPACKET pair, which it owns. It never blocks, and keeps messages in order."""

    def __init__(self, sock: socket.socket, on_message: Receiver, on_close: Callable[[], None]) -> None:
        self.is_closed = False
        """Whether either end has closed. If it was the other one, all its messages have been received."""
        self._on_close = on_close
        self.flushed = asyncio.Event()
        """Set while no message waits to be sent."""
        self.flushed.set()
        self._sock = sock
        self._on_message = on_message
        self._waiting: deque[tuple[bytes, int | None]] = deque()
        self._loop = asyncio.get_running_loop()
        sock.setblocking(False)
        self._loop.add_reader(sock.fileno(), self._receive)

    @property
    def is_full(self) -> bool:
        """Whether the other process has fallen so far behind that no more work should be sent to it."""
        return len(self._waiting) >= MAX_WAITING

    def send(self, *message: object, descriptor: int | None = None) -> None:
        """Send a message, and take over the descriptor that goes with it. After a close, both are dropped."""
        self._waiting.append((json.dumps(message).encode(), descriptor))
        if self.flushed.is_set():
            self._flush()

    def close(self) -> None:
        """Hang up. It may be called again."""
        if not self.is_closed:
            self.is_closed = True
            self._loop.remove_reader(self._sock.fileno())
            self._loop.remove_writer(self._sock.fileno())
            self._sock.close()
            self.flushed.set()
            self._flush()
            self._on_close()

    def _flush(self) -> None:
        while self._waiting:
            data, descriptor = self._waiting[0]
            try:
                self._sock.sendmsg([data], [] if descriptor is None else [(*_FILE, descriptor.to_bytes(4, "little"))])
            except BlockingIOError:
                self.flushed.clear()
                return self._loop.add_writer(self._sock.fileno(), self._flush)
            except OSError:
                pass  # The other process has gone, which `_receive` notices.
            self._waiting.popleft()
            if descriptor is not None:
                os.close(descriptor)
        if not self.flushed.is_set():
            self._loop.remove_writer(self._sock.fileno())
            self.flushed.set()

    def _receive(self) -> None:
        # ECONNRESET says that the other process left messages unread. What it sent itself can still be read after that.
        with contextlib.suppress(BlockingIOError, ConnectionResetError):
            for _ in range(_BATCH):
                data, extras, _flags, _source = self._sock.recvmsg(
                    _MAX_MESSAGE, socket.CMSG_SPACE(4), socket.MSG_CMSG_CLOEXEC
                )
                if not data:
                    return self.close()
                self._on_message(json.loads(data.decode()), int.from_bytes(extras[0][2], "little") if extras else None)
