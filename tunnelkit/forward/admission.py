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
        self._line: dict[asyncio.Event, None] = {}
        """The turns of the clients whose slots are beyond the limit, oldest first."""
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

    def take_in_line(self) -> asyncio.Event:
        """Take a slot that may be beyond the limit, for a client that has no backlog to wait in.

        The event is set when it is that client's turn. A client that gives up first must `leave_line`.
        """
        self.taken += 1
        turn = asyncio.Event()
        self._line[turn] = None
        self._advance_line()
        return turn

    def leave_line(self, turn: asyncio.Event) -> None:
        """Stop waiting for a turn, whether or not it has come. The slot is still to be released."""
        self._line.pop(turn, None)

    def note_descriptor(self, number: int) -> None:
        """Note the descriptor that the latest client was given, which shows how many are in use."""
        self._latest_descriptor = number

    def release(self) -> None:
        self.taken -= 1
        self._advance_line()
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

    def _advance_line(self) -> None:
        while self._line and self.taken - len(self._line) < self._limit:
            turn = next(iter(self._line))
            del self._line[turn]
            turn.set()
