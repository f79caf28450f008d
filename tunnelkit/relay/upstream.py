"""What a relay or a stream needs of its way to a target."""

from collections.abc import Callable
from typing import Protocol

from tunnelkit.errors import GatewayError
from tunnelkit.relay.counters import Counters

READ_SIZE = 256 * 1024
"""The most that is written to an upstream at once."""


class Upstream(Protocol):
    """A two-way byte stream that never blocks. Its one owner sets `on_change`, and looks at its state when called.

    What has arrived waits in `backlog`. The target is let send more only as that is reported `delivered`.
    """

    on_change: Callable[[], None]
    backlog: list[bytes]
    eof: bool
    """The target has sent all that it will."""
    closed: bool
    cut: bool
    """It closed because the way to the target was lost, so what arrived may not be whole."""
    was_reset: bool
    """It closed because the target reset it, or was never reached. That has been counted."""
    counters: Counters

    @property
    def unsent(self) -> int:
        """How many written bytes wait for the other side to have room."""

    @property
    def buffered(self) -> int:
        """How many bytes have arrived and are not yet delivered."""

    @property
    def accepts_data(self) -> bool:
        """False once the target has gone, or either side has closed."""

    @property
    def error(self) -> GatewayError:
        """Why it was cut."""

    def take(self) -> bytes:
        """The oldest chunk of the backlog, which must not be empty. It counts as delivered."""

    def take_batch(self) -> bytes:
        """The oldest chunks as one. They count as buffered until `delivered` is called."""

    def delivered(self, size: int) -> None: ...

    def has_room(self) -> bool:
        """Whether to go on writing. If not, `on_change` is called when that may have changed."""

    def write(self, data: bytes | memoryview) -> None:
        """It copies the data."""

    def write_eof(self) -> None:
        """Say that nothing more will be written. It may be called again."""

    def close(self) -> None:
        """Send what was written, then close. Nothing more is received; the backlog stays."""

    def discard(self, flush: bool = False) -> None:
        """The owner is done, and is not called again. With `flush`, what was written is still sent."""
