"""The phases of a tunnel. Every change of phase is in one table, and a change that is not there is a bug."""

from enum import Enum, auto

from tunnelkit.errors import TunnelError, UndeliveredError
from tunnelkit.model.status import State


class Phase(Enum):
    """A stage in the life of a tunnel. Links come and go without changing it."""

    NEW = auto()
    STARTING = auto()
    """The tunnel has not been ready yet."""
    RUNNING = auto()
    FAILED = auto()
    """The tunnel keeps its ports, but will have no link again."""
    CLOSING = auto()
    CLOSED = auto()


TRANSITIONS = {
    Phase.NEW: {Phase.STARTING, Phase.FAILED, Phase.CLOSING},
    Phase.STARTING: {Phase.RUNNING, Phase.FAILED, Phase.CLOSING},
    Phase.RUNNING: {Phase.FAILED, Phase.CLOSING},
    Phase.FAILED: {Phase.CLOSING},
    Phase.CLOSING: {Phase.CLOSED},
    Phase.CLOSED: set(),
}


class IllegalTransition(RuntimeError):
    """The engine tried a change of phase that the table does not have."""


class Lifecycle:
    """A tunnel's phase, and why it ended."""

    def __init__(self) -> None:
        self.phase = Phase.NEW
        self.failure: TunnelError | None = None
        self.loss: UndeliveredError | None = None
        """What the tunnel's close cut off, if anything."""
        self.why_closed = "It was closed."
        """What to tell a person who finds later that the tunnel has ended without a failure."""

    @property
    def is_ending(self) -> bool:
        return self.phase in (Phase.CLOSING, Phase.CLOSED)

    def can_enter(self, phase: Phase) -> bool:
        return phase in TRANSITIONS[self.phase]

    def enter(self, phase: Phase) -> None:
        if not self.can_enter(phase):
            raise IllegalTransition(f"A tunnel cannot go from {self.phase.name} to {phase.name}.")
        self.phase = phase

    def fail(self, error: TunnelError) -> None:
        self.enter(Phase.FAILED)
        self.failure = error

    def state(self, of_links: State) -> State:
        """Return the state that users see, given that of the tunnel's links."""
        if self.phase is Phase.CLOSED:
            return "closed"
        return of_links if self.failure is None else "failed"
