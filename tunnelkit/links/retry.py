"""The rule for which failed dials are tried again, and how soon. docs/survival.md has it as a table."""

import math
import random
from collections.abc import Iterator
from enum import Enum

import anyio

from tunnelkit.errors import AuthError, GatewayError, TunnelError
from tunnelkit.ssh.login.approval import LoginStalls, NoApproval
from tunnelkit.ssh.login.login import LoginRefused

FIRST_DELAY = 0.1
MAX_DELAY = 5.0


class Retry(Enum):
    """When to dial again. The value ends the sentence "Trying again …"."""

    SOON = "soon"
    WHEN_KEYS_CHANGE = "when keys change, or in ten minutes"
    NEVER = "never"


def retry_rule(error: TunnelError) -> Retry:
    if isinstance(error, LoginRefused | NoApproval):
        return Retry.NEVER
    if isinstance(error, AuthError | LoginStalls):
        return Retry.WHEN_KEYS_CHANGE
    return Retry.SOON if isinstance(error, GatewayError) else Retry.NEVER


def backoff() -> Iterator[float]:
    """Seconds to wait before each try: none, then more and more, jittered so that tunnels do not dial in step."""
    yield 0
    ceiling = FIRST_DELAY
    while True:
        yield random.uniform(ceiling / 2, ceiling)
        ceiling = min(ceiling * 2, MAX_DELAY)


class Allowance:
    """Lets a `burst` through at once, and after that one in each `interval` of seconds."""

    def __init__(self, burst: int, interval: float) -> None:
        self._head_room = (burst - 1) * interval
        self._interval = interval
        self._paid_up_at = -math.inf

    async def spend(self) -> None:
        await anyio.sleep_until(self._paid_up_at - self._head_room)
        self._paid_up_at = max(self._paid_up_at, anyio.current_time()) + self._interval
