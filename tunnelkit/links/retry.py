"""The rule for which failed dials are tried again, and how soon. docs/survival.md has it as a table."""

import random
from collections.abc import Iterator
from enum import Enum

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
