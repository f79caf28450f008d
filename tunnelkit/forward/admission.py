"""The limit on how many clients a tunnel has at once."""

import asyncio
import os
from collections.abc import Callable
from enum import Enum, auto

from tunnelkit.runtime.limits import descriptor_limit

RESERVE = 32
"""How many descriptors clients leave free for the next dial. Under a small limit it is a quarter of that limit."""


class Shortage(Enum):
    """Why there is no room for another client."""

    CONNECTIONS = auto()
    DESCRIPTORS = auto()


class Admission:
    """Owns the `max_connections` slots, which all forwards share. A slot stands for a descriptor too.

    A forward takes one before its first await, so that clients who come together cannot all pass the same check.
    """

    def __init__(self, limit: int) -> None:
        self.taken = 0
        self._limit = limit
        self._queued = 0
        self._latest_descriptor = 0
        self._waiting: dict[Callable[[], None], None] = {}

    def shortage(self) -> Shortage | None:
        """Return what another client would be short of, or None if there is room for it."""
        if self.taken >= self._limit:
            return Shortage.CONNECTIONS
        # One client is always let in: the program itself may be living close to its limit.
        if self.taken and not self.has_spare_descriptor():
            return Shortage.DESCRIPTORS
        return None

    def take(self) -> None:
        self.taken += 1

    async def wait_for_turn(self) -> None:
        """Hold back a client that has no backlog to wait in, and so has taken a slot that may be beyond the limit."""
        self._queued += 1
        try:
            while self.taken - self._queued >= self._limit:
                released = asyncio.Event()
                self.when_released(released.set)
                await released.wait()
        finally:
            self._queued -= 1

    def note_descriptor(self, number: int) -> None:
        """Note the descriptor that the latest client was given, which shows how many are in use."""
        self._latest_descriptor = number

    def release(self) -> None:
        self.taken -= 1
        waiting = self._waiting
        self._waiting = {}
        for callback in waiting:
            callback()

    def when_released(self, callback: Callable[[], None]) -> None:
        """Call `callback` once, when the next slot comes free."""
        self._waiting[callback] = None

    def has_spare_descriptor(self) -> bool:
        """The system hands out the lowest free number, so a high one shows that all below it are in use."""
        limit = descriptor_limit()
        ceiling = limit - min(RESERVE, limit // 4)
        if self._latest_descriptor < ceiling:
            return True
        try:
            self._latest_descriptor = os.open(os.devnull, os.O_RDONLY)
        except OSError:
            return False
        os.close(self._latest_descriptor)
        return self._latest_descriptor < ceiling
