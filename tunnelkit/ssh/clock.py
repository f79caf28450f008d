"""The time limit on one try at one hop."""

import contextlib
import math
from collections.abc import Iterator

import anyio


class DialClock:
    """Counts only the time spent waiting for the network. A slow disk, or a person, is no sign of a dead address."""

    def __init__(self, seconds: float) -> None:
        self._left = seconds
        self._scope = anyio.CancelScope()
        self._is_running = False
        self._stops = 0

    @property
    def has_expired(self) -> bool:
        return self._scope.cancel_called

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Raises TimeoutError if the block runs out of time. It can be entered once."""
        self._is_running = True
        self._start()
        try:
            with self._scope:
                yield
        finally:
            self._is_running = False
        if self._scope.cancelled_caught:
            raise TimeoutError

    @contextlib.contextmanager
    def stopped(self) -> Iterator[None]:
        """Time in this block is free. Any task may use it, as the login's callbacks run in asyncssh's own."""
        if self._is_running and not self._stops:
            self._left = self._scope.deadline - anyio.current_time()
            self._scope.deadline = math.inf
        self._stops += 1
        try:
            yield
        finally:
            self._stops -= 1
            self._start()

    def _start(self) -> None:
        if self._is_running and not self._stops:
            self._scope.deadline = anyio.current_time() + self._left
