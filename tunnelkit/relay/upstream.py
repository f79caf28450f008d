"""The interface between a relay or a stream and its way to a target, with the state that all such ways share."""

import asyncio
import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Callable

from tunnelkit.errors import GatewayError
from tunnelkit.relay.counters import Counters

log = logging.getLogger(__name__)

READ_SIZE = 256 * 1024
"""The most that is written to an upstream in one call."""
UNREPORTED = 96 * 1024
"""How many bytes sshd may have passed on without saying so: it refills a window only after three full packets."""

_BATCH = 192 * 1024
"""Chunks of a backlog are joined for one write to a client until they come to this many bytes."""


class Stderr(bytes):
    """A chunk of a command's stderr, in a backlog that it shares with stdout."""


def _nobody() -> None:
    pass


class Upstream(ABC):
    """A two-way byte stream to a target, whose methods never block.

    An upstream has one owner, which sets `on_change` and looks at the upstream's state whenever that is called. Data
    from the target waits in `backlog`. The target may send more only as the owner reports that data `delivered`.
    """

    def __init__(self, counters: Counters) -> None:
        self.counters = counters
        self.on_change: Callable[[], None] = _nobody
        self.backlog: list[bytes] = []
        self.opened_at = time.monotonic()
        self.eof = False
        """Whether the target has sent all that it will."""
        self.closed = False
        self.cut = False
        """Whether it closed because the way to the target was lost, so that what arrived may not be whole."""
        self.was_reset = False
        """Whether it closed because the target reset it or was never reached. The failure is already counted."""
        self.is_orphan = False
        """Whether its owner has gone, and left it to deliver by itself what was written."""

    @property
    @abstractmethod
    def unsent(self) -> int:
        """How many written bytes are still here, waiting for the other side to have room."""

    @property
    @abstractmethod
    def buffered(self) -> int:
        """How many bytes have arrived from the target and are not yet `delivered`."""

    @property
    @abstractmethod
    def accepts_data(self) -> bool:
        """Whether `write` may be called. It is false once the target has gone or either side has closed."""

    @property
    @abstractmethod
    def error(self) -> GatewayError:
        """Why the upstream was `cut`."""

    @property
    def is_delivered(self) -> bool:
        """Whether the gateway no longer needs the link for anything that was written.

        The answer stays valid after the upstream has closed. Data that the owner itself gave up, by discarding the
        upstream without `flush`, is owed to nobody. An upstream that uses no link is always delivered.
        """
        return True

    @property
    def round_trip(self) -> float:
        """The seconds that a message takes to the gateway and back."""
        return 0.0

    @property
    def quantum(self) -> int:
        """The most bytes to `write` before asking `has_room` again. On a slow link it is far below READ_SIZE."""
        return READ_SIZE

    def take(self) -> bytes:
        """Remove the oldest chunk from the backlog, which must not be empty, and report it `delivered`."""
        data = self.backlog.pop(0)
        self.delivered(len(data))
        return data

    def take_batch(self) -> bytes:
        """Remove the oldest chunks from the backlog, joined. They count as `buffered` until `delivered` is called."""
        count = size = 0
        while size < _BATCH and count < len(self.backlog):
            size += len(self.backlog[count])
            count += 1
        data = b"".join(self.backlog[:count])
        del self.backlog[:count]
        return data

    @abstractmethod
    def delivered(self, size: int) -> None:
        """Report that the owner has passed on `size` bytes of the backlog, so that the target may send more."""

    @abstractmethod
    def has_room(self) -> bool:
        """Tell whether to go on writing. If not, `on_change` is called when the answer may have changed."""

    @abstractmethod
    def write(self, data: bytes | memoryview) -> None:
        """Queue a copy of `data` for the target."""

    @abstractmethod
    def write_eof(self) -> None:
        """Tell the target that nothing more will be written. Further calls do nothing."""

    @abstractmethod
    def close(self) -> None:
        """Send what was written, and then close. Nothing more is received, but the backlog stays.

        Unless `write_eof` was called, the target is reset after the last byte, if the upstream can carry a reset.
        """

    def discard(self, flush: bool = False) -> None:
        """Give the upstream up, and never call its owner again. With `flush` it closes, and otherwise it aborts."""
        self.on_change = _nobody
        self.is_orphan = flush
        self._let_go(flush)

    @abstractmethod
    def _let_go(self, flush: bool) -> None:
        """Do the part of `discard` that depends on the kind of upstream."""

    def _tell_owner(self) -> None:
        """Call `on_change`. An exception must not escape from here, as asyncssh would close the whole link for it."""
        on_change = self.on_change
        try:
            on_change()
        except Exception:
            log.exception("A relay failed, and is reset. This is a bug in tunnelkit: please report it.")
            self.eof = False
            self.cut = True
            self.discard()
            asyncio.get_running_loop().call_soon(on_change)
