"""The time limits on one attempt to connect and log in to a host.

Time is counted in ticks, so that a suspended laptop or a blocked event loop does not look like a slow server.
"""

import contextlib
from collections.abc import Iterator
from enum import Enum
from typing import NoReturn

from tunnelkit.ssh.chain import Hop

TICK = 0.05
"""The seconds that one call of `DialClock.tick` stands for."""


class Wait(Enum):
    """What an attempt is waiting for. Formatted with the host, the value completes the sentence "Waiting for …"."""

    NETWORK = "{} to answer"
    PROXY = "the ProxyCommand of {} to connect"
    AGENT = "the ssh-agent or a token to answer for {}; it may want an approval or a touch"
    VERDICT = "{} to accept the login; it may want an approval"


class DialClock:
    """Counts an attempt's time. The network gets `connect_timeout` in all, and the other waits share `login_timeout`.

    One task of the attempt calls `tick`. Any task may use the other members, as asyncssh runs the login's callbacks in
    tasks of its own.
    """

    def __init__(self, hop: Hop) -> None:
        self.waiting = Wait.NETWORK
        self.waited = 0.0
        """How many seconds the current wait has lasted."""
        self.spent = dict.fromkeys(Wait, 0.0)
        """How many seconds each kind of wait has taken in all."""
        self.expired_after: float | None = None
        """The limit that has run out, if one has."""
        self._hop = hop
        self._stops = 0

    def tick(self) -> None:
        """Count TICK seconds, unless the clock is stopped. Raises TimeoutError when time is up."""
        if self._stops:
            return
        self.waited += TICK
        self.spent[self.waiting] += TICK
        if self.spent[Wait.NETWORK] > self._hop.connect_timeout:
            self.expire(self._hop.connect_timeout)
        if sum(self.spent.values()) - self.spent[Wait.NETWORK] > self._hop.settings.login_timeout:
            self.expire(self._hop.settings.login_timeout)

    def expire(self, limit: float) -> NoReturn:
        """Raise TimeoutError, because `limit` seconds have run out."""
        self.expired_after = limit
        raise TimeoutError

    def wait_for(self, what: Wait) -> None:
        """Begin a new wait. Once time is up, `waiting` stays as it was, so that the error can name it."""
        if self.expired_after is None:
            self.waiting = what
            self.waited = 0.0

    @contextlib.contextmanager
    def waiting_for(self, what: Wait) -> Iterator[None]:
        """Wait for `what` during the block, and then for the same thing as before."""
        before = self.waiting
        self.wait_for(what)
        try:
            yield
        finally:
            self.wait_for(before)

    @contextlib.contextmanager
    def stopped(self) -> Iterator[None]:
        """Count no time during the block, because a slow disk or a person at a prompt is not the server's fault."""
        self._stops += 1
        try:
            yield
        finally:
            self._stops -= 1
