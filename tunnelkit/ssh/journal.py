"""The file through which one user's processes tell each other of their dials, so that `pace` can count them all.

It is `dials.v1` in the state folder, and has one line of JSON for each `Event` of the last two minutes. A process reads
and changes it only under a kernel lock, which ends with the process. The file is advice: a line that makes no sense is
dropped, and a process that cannot use the file goes by its own memory.
"""

import contextlib
import json
import os
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import BinaryIO, NamedTuple

from tunnelkit.config.state_folder import state_anchor, state_folder

if sys.platform != "win32":
    import fcntl

_MAX_AGE = 120.0
_MAX_EVENTS = 400
_MAX_BYTES = 256 * 1024
_MAX_STREAK = 1_000_000

_PATIENCE = 0.2
"""The most seconds to wait for the lock. Its holder needs under a millisecond, unless it has been stopped."""


class Event(NamedTuple):
    """One step of one dial to one host. It holds no secret, and nothing that a server has said."""

    kind: str
    """`began`, `accepted`, `closed` for the end of the link, `ended` for the end of a dial that gave none, or how the
    dial failed: `rejected` for its login, and otherwise the name of its `Reach`."""
    at: float
    """The time by the wall clock."""
    dial: str
    """A random name for the dial."""
    host: str
    login: str
    manner: str
    """The digests of the dial's `Stop`. `manner` is empty for a failure that other dials need not expect to repeat."""
    took: float = 0.0
    """The seconds from the connection to its failure."""
    streak: int = 0
    """How many failures in a row this one makes."""


class Journal:
    """One process's view of the file. It is not safe for threads."""

    def __init__(self) -> None:
        self.unsent: deque[Event] = deque(maxlen=_MAX_EVENTS)
        """This process's events, until the file can be written."""
        self._known: dict[bytes, Event | None] = {}
        self._patience = _PATIENCE

    @contextlib.contextmanager
    def exchange(self, clock: Callable[[], float], is_trouble: bool) -> Iterator[list[Event]]:
        """Lock the file, give the other processes' new events, and write `unsent` after the block, which must be brief.

        Only trouble makes the state folder, so a program that uses no named tunnel leaves no file while all is well.
        """
        with contextlib.ExitStack() as held:
            lines = None
            with contextlib.suppress(OSError):
                file = self._lock(held, is_trouble)
                lines = file.read(_MAX_BYTES).splitlines()[-_MAX_EVENTS:]
            if lines is None:
                yield []
                return
            before, now = self._known, clock()
            self._known = {line: before[line] if line in before else _parse(line) for line in lines}
            recent = {line: each for line, each in self._known.items() if each and -1 < now - each.at < _MAX_AGE}
            yield [each for line, each in recent.items() if line not in before]
            if self.unsent:
                ours = {json.dumps(each).encode(): each for each in self.unsent}
                self._known |= ours
                with contextlib.suppress(OSError):
                    file.seek(0)
                    file.write(b"\n".join([*recent, *ours][-_MAX_EVENTS:]) + b"\n")
                    file.truncate()
                    self.unsent.clear()

    def _lock(self, held: contextlib.ExitStack, may_make_folder: bool) -> BinaryIO:
        """Open and lock the file for as long as `held` lasts, or raise OSError."""
        if sys.platform == "win32":
            raise OSError("Windows has no flock.")
        # Under sudo, HOME may be another user's, who could not use a folder or a file that we had made there.
        if may_make_folder and os.stat(state_anchor()).st_uid == os.geteuid():
            os.makedirs(state_folder(), mode=0o700, exist_ok=True)
        if os.stat(state_folder()).st_uid != os.geteuid():
            raise PermissionError
        descriptor = os.open(os.path.join(state_folder(), "dials.v1"), os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        file = held.enter_context(open(descriptor, "r+b", buffering=0))  # noqa: SIM115
        file.seek(0)  # This refuses a pipe, which a read would wait on.
        deadline = time.monotonic() + self._patience
        while True:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                if time.monotonic() >= deadline:
                    self._patience = 0  # A holder that has been stopped delays this process only once.
                    raise
                time.sleep(0.001)
        self._patience = _PATIENCE
        held.callback(fcntl.flock, file, fcntl.LOCK_UN)  # Closing would not unlock it if another thread had forked.
        return file


def _parse(line: bytes) -> Event | None:
    with contextlib.suppress(ValueError, TypeError, RecursionError):
        event = Event(*json.loads(line))
        is_typed = list(map(type, event)) == list(Event.__annotations__.values())
        return event if is_typed and event.took >= 0 and 0 <= event.streak < _MAX_STREAK else None
    return None
