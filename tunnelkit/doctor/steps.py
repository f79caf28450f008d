"""What `doctor` reports, and how it times a step. The dataclasses' fields are the keys of `doctor`'s JSON output."""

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
    """One check that `doctor` has made, and its result."""

    step: str
    """config, note, dns, tcp, host key, login, resume, routing, route, listen, forwarding or target."""
    hop: str | None
    """The jump host or gateway that the step concerns, or None if it concerns no particular one."""
    ok: bool
    seconds: float
    detail: str
    """What was found; for a failure, its cause and its fix."""
    settings: tuple[SettingInForce, ...] = ()


class Stopwatch:
    """Measures the time from the end of one step to the end of the next."""

    def __init__(self) -> None:
        self._since = time.monotonic()

    def lap(self) -> float:
        """Return the seconds since the last lap, or since the stopwatch was made."""
        before = self._since
        self._since = time.monotonic()
        return round(self._since - before, 4)
