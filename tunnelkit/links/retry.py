"""Waits between tries at a lane."""

import random
from collections.abc import Iterator

FIRST_DELAY = 0.1
MAX_DELAY = 5.0


def backoff() -> Iterator[float]:
    """Seconds to wait before each try: none, then more and more, jittered so that tunnels do not dial in step."""
    yield 0
    ceiling = FIRST_DELAY
    while True:
        yield random.uniform(ceiling / 2, ceiling)
        ceiling = min(ceiling * 2, MAX_DELAY)
