"""What a relay or a stream needs of its way to a target, and what all such ways have in common."""

import asyncio
import logging
from abc import ABC, abstractmethod
from collections.abc import Callable

from tunnelkit.errors import GatewayError
from tunnelkit.relay.counters import Counters

log = logging.getLogger(__name__)

READ_SIZE = 256 * 1024
"""The most that is written to an upstream at once."""

_BATCH = 16
"""Chunks in one write to a client."""


class Stderr(bytes):
    """A chunk of a command's stderr, in a backlog that it shares with stdout."""


def _nobody() -> None:
    pass


class Upstream(ABC):
    """A two-way byte stream that never blocks. Its one owner sets `on_change`, and looks at its state when called.

    What has arrived waits in `backlog`. The target is let send more only as that is reported `delivered`.
    """

    def __init__(self, counters: Counters) -> None:
        self.counters = counters
        self.on_change: Callable[[], None] = _nobody
        self.backlog: list[bytes] = []
        self.eof = False
        """The target has sent all that it will."""
        self.closed = False
        self.cut = False
        """It closed because the way to the target was lost, so what arrived may not be whole."""
        self.was_reset = False
        """It closed because the target reset it, or was never reached. That has been counted."""

    @property
    @abstractmethod
    def unsent(self) -> int:
        """How many written bytes wait for the other side to have room."""

    @property
    @abstractmethod
    def buffered(self) -> int:
        """How many bytes have arrived and are not yet delivered."""

    @property
    @abstractmethod
    def accepts_data(self) -> bool:
        """False once the target has gone, or either side has closed."""

    @property
    @abstractmethod
    def error(self) -> GatewayError:
        """Why it was cut."""

    def take(self) -> bytes:
        """The oldest chunk of the backlog, which must not be empty. It counts as delivered."""
        data = self.backlog.pop(0)
        self.delivered(len(data))
        return data

    def take_batch(self) -> bytes:
        """The oldest chunks as one. They count as buffered until `delivered` is called."""
        data = b"".join(self.backlog[:_BATCH])
        del self.backlog[:_BATCH]
        return data

    @abstractmethod
    def delivered(self, size: int) -> None: ...

    @abstractmethod
    def has_room(self) -> bool:
        """Whether to go on writing. If not, `on_change` is called when that may have changed."""

    @abstractmethod
    def write(self, data: bytes | memoryview) -> None:
        """It copies the data."""

    @abstractmethod
    def write_eof(self) -> None:
        """Say that nothing more will be written. It may be called again."""

    @abstractmethod
    def close(self) -> None:
        """Send what was written, then close. Nothing more is received; the backlog stays."""

    def discard(self, flush: bool = False) -> None:
        """The owner is done, and is not called again. With `flush`, what was written is still sent."""
        self.on_change = _nobody
        self._let_go(flush)

    @abstractmethod
    def _let_go(self, flush: bool) -> None:
        """The rest of `discard`."""

    def _tell_owner(self) -> None:
        """An exception that escaped from here would reach asyncssh, and close the whole link."""
        on_change = self.on_change
        try:
            on_change()
        except Exception:
            log.exception("A relay failed, and is reset. This is a bug in tunnelkit: please report it.")
            self.eof = False
            self.cut = True
            self.discard()
            asyncio.get_running_loop().call_soon(on_change)
