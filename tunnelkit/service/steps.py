"""What `doctor` reports. The fields are the keys of its JSON."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Choice:
    """A setting in force, and where it came from."""

    name: str
    value: str
    origin: str


@dataclass(frozen=True)
class Step:
    """One step on the way, and how it went."""

    step: str
    """config, note, dns, tcp, host key, login, resume, listen, forwarding or target."""
    hop: str | None
    ok: bool
    seconds: float
    detail: str
    """What was found; for a failure, its cause and its fix."""
    settings: tuple[Choice, ...] = ()
