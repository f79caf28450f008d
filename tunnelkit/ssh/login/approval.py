"""Never sending a person push after push. docs/login.md has the rules as a table.

SSH does not say that a login is waiting for somebody, and a server that has hung looks much the same. Giving up on
that one would end a tunnel over an outage. So a failed login is judged by the signs that a person was asked.
"""

from dataclasses import dataclass

from tunnelkit.errors import AuthError, GatewayError, TunnelError
from tunnelkit.ssh.clock import DialClock, Wait
from tunnelkit.ssh.login.login import LoginRefused
from tunnelkit.ssh.notices import Notices

_NOT_REPEATED = "It is not tried again, as each try may ask somebody to approve it."


class NoApproval(GatewayError):
    """A person was asked to approve a login, and did not."""


class LoginStalls(GatewayError):
    """Two logins in a row came to no verdict. A person may have been asked each time."""


@dataclass
class ApprovalMemory:
    """What one hop's logins have shown."""

    was_needed: bool = False
    """The last login that succeeded had to wait for it."""
    last_stalled: bool = False


class Approval:
    """Owns one try's signs that a person was asked."""

    def __init__(self, memory: ApprovalMemory, clock: DialClock, notices: Notices) -> None:
        self._memory = memory
        self._clock = clock
        self._notices = notices
        self.was_announced = False
        """The server sent instructions with no question, as in "A push has been sent"."""

    @property
    def was_sought(self) -> bool:
        """Whether a login that has succeeded showed any sign of it."""
        return self._has_waited or self._notices.proxy_gave_url

    def succeeded(self) -> None:
        self._memory.was_needed = self._has_waited
        self._memory.last_stalled = False

    def judge(self, error: TunnelError, was_turned_away: bool) -> TunnelError:
        """The error to raise in place of `error`. `was_turned_away` is for a server that hung up on purpose."""
        clock = self._clock
        if isinstance(error, AuthError):
            was_declined = self.was_announced or (self._was_asked and self._has_waited)
            is_final = isinstance(error, LoginRefused)
            return LoginRefused(f"{error}\n{_NOT_REPEATED}") if was_declined and not is_final else error
        if not isinstance(error, GatewayError) or clock.waiting is Wait.NETWORK:
            return error
        if clock.waiting is Wait.PROXY:
            # An error may hold a URL too, but a command that fails for want of a network does not wait after one.
            may_have_asked = self._notices.proxy_gave_url and (clock.has_expired or Wait.PROXY in clock.long_waits)
            was_ignored = may_have_asked and clock.has_expired
        else:
            has_waited = clock.has_expired or self._has_waited
            may_have_asked = has_waited or self._was_asked or bool(self._notices.latest)
            was_ignored = self._was_asked and (has_waited or was_turned_away)
        if was_ignored:
            return NoApproval(f"{error}\n{_NOT_REPEATED}")
        if may_have_asked and self._memory.last_stalled:
            return LoginStalls(str(error))
        self._memory.last_stalled |= may_have_asked
        return error

    @property
    def _has_waited(self) -> bool:
        return bool(self._clock.long_waits & {Wait.AGENT, Wait.VERDICT})

    @property
    def _was_asked(self) -> bool:
        return self._memory.was_needed or self.was_announced or self._notices.has_news
