"""The time limits on one try at one hop."""

import asyncio
import contextlib
import math
from collections.abc import Callable, Iterator
from enum import Enum

import anyio

LONG_WAIT = 1.5
"""A machine answers sooner than this. Whatever takes longer may be waiting for a person."""


class Wait(Enum):
    """What a try is waiting for. The value completes "Waiting for …", given the hop."""

    NETWORK = "{} to answer"
    PROXY = "the ProxyCommand of {} to connect"
    AGENT = "the ssh-agent to answer for {}; it may want an approval or a touch"
    VERDICT = "{} to accept the login; it may want an approval"


class DialClock:
    """Owns the deadline. The network has `connect_timeout` in all, and every other wait shares `login_timeout`.

    Any task may use it, as the login's callbacks run in asyncssh's own.
    """

    def __init__(self, connect_timeout: float, login_timeout: float, on_long_wait: Callable[[Wait], None]) -> None:
        self.waiting = Wait.NETWORK
        self.long_waits: set[Wait] = set()
        self._network_left = connect_timeout
        self._login_left = login_timeout
        self._on_long_wait = on_long_wait
        self._scope = anyio.CancelScope()
        self._timer: asyncio.TimerHandle | None = None
        self._is_running = False
        self._stops = 0
        self._long_wait = LONG_WAIT
        self._is_undelivered: Callable[[], bool] = lambda: False

    @property
    def has_expired(self) -> bool:
        return self._scope.cancel_called

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Raises TimeoutError if the block runs out of time. It can be entered once."""
        with self._changing():
            self._is_running = True
        try:
            with self._scope:
                yield
        finally:
            with self._changing():
                self._is_running = False
        if self._scope.cancelled_caught:
            raise TimeoutError

    def allow_for_path(self, handshake_seconds: float, is_undelivered: Callable[[], bool]) -> None:
        """A verdict takes fewer round trips than the handshake did, and none is due while our request is on its way."""
        self._long_wait = LONG_WAIT + handshake_seconds
        self._is_undelivered = is_undelivered

    def wait_for(self, what: Wait) -> None:
        """Begin a new wait. Once time is up, `waiting` stays as it was, to name the cause."""
        if not self.has_expired:
            with self._changing():
                self.waiting = what

    @contextlib.contextmanager
    def waiting_for(self, what: Wait) -> Iterator[None]:
        before = self.waiting
        self.wait_for(what)
        try:
            yield
        finally:
            self.wait_for(before)

    @contextlib.contextmanager
    def stopped(self) -> Iterator[None]:
        """Time in this block is free: a slow disk, or a person at a prompt, is no sign of a dead address."""
        with self._changing():
            self._stops += 1
        try:
            yield
        finally:
            with self._changing():
                self._stops -= 1

    @property
    def _is_ticking(self) -> bool:
        return self._is_running and not self._stops and not self.has_expired

    @contextlib.contextmanager
    def _changing(self) -> Iterator[None]:
        """Put aside the time that is left before the change, and set the deadline anew after it."""
        if self._timer is not None:
            self._timer.cancel()
        if self._is_ticking and self.waiting is Wait.NETWORK:
            self._network_left = self._scope.deadline - _now()
        elif self._is_ticking:
            self._login_left = self._scope.deadline - _now()
        yield
        if not self._is_ticking:
            self._scope.deadline = math.inf
        elif self.waiting is Wait.NETWORK:
            self._scope.deadline = _now() + self._network_left
        else:
            self._scope.deadline = _now() + self._login_left
            self._timer = asyncio.get_running_loop().call_later(self._long_wait, self._has_waited_long)

    def _has_waited_long(self) -> None:
        if self.waiting is Wait.VERDICT and self._is_undelivered():
            return self.wait_for(Wait.VERDICT)
        self.long_waits.add(self.waiting)
        self._on_long_wait(self.waiting)


def _now() -> float:
    """anyio's own clock cannot be read from a plain callback."""
    return asyncio.get_running_loop().time()
