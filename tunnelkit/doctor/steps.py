"""What `doctor` reports, and how it times a step. The fields are the keys of its JSON."""

import time
from dataclasses import dataclass


@dataclass(frozen=True)
class SettingInForce:
    """A setting in force, and where it came from."""

    name: str
    value: str
    origin: str


@dataclass(frozen=True)
class Step:
    """One step on the way, and how it went."""

    step: str
    """config, note, dns, tcp, host key, login, resume, routing, route, listen, forwarding or target."""
    hop: str | None
    ok: bool
    seconds: float
    detail: str
    """What was found; for a failure, its cause and its fix."""
    settings: tuple[SettingInForce, ...] = ()


class Stopwatch:
    """Owns the time at which the last step ended."""

    def __init__(self) -> None:
        self._since = time.monotonic()

    def lap(self) -> float:
        """Return the seconds since the last lap, or since the stopwatch was made."""
        before = self._since
        self._since = time.monotonic()
        return round(self._since - before, 4)
