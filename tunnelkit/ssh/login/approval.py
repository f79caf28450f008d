"""Telling a login that waits for a person from one whose server has frozen. docs/login.md has the rules as a table.

SSH does not say that somebody is being asked to approve a login. To retry such a login would send that person one push
notification after another, but to give up on a frozen server would end a tunnel over an outage. So a slow or failed
login is judged by the signs that a person was asked, and by the signs that nobody can have been.
"""

import math

from tunnelkit.errors import AuthError, GatewayError, TunnelError
from tunnelkit.ssh.clock import DialClock, Wait
from tunnelkit.ssh.login.login import Login, LoginRefused
from tunnelkit.ssh.login.person import Person
from tunnelkit.ssh.memory import HopMemory
from tunnelkit.ssh.wire import Wire

LONG_WAIT = 1.5
"""A machine answers within this many seconds. Whatever takes longer may be waiting for a person."""

_NOT_REPEATED = "It is not tried again, as each try may ask somebody to approve it."


class NoApproval(GatewayError):
    """A person was asked to approve a login, and did not."""


class LoginStalls(GatewayError):
    """Two logins in a row ended with neither acceptance nor rejection. A person may have been asked each time."""


class Approval:
    """Watches one login for signs that a person is involved, and keeps its conclusions in `memory` for the next."""

    def __init__(self, memory: HopMemory, login: Login, person: Person, clock: DialClock, wire: Wire) -> None:
        self.long_waits: set[Wait] = set()
        """The waits that took so long that they may have been for a person."""
        self._memory = memory
        self._login = login
        self._person = person
        self._clock = clock
        self._wire = wire

    def watch(self) -> None:
        """Note whether the current wait has become long. Call it after each tick of the clock.

        Raises TimeoutError if a server that cannot be asking a person has used up its `patience`.
        """
        clock, patience = self._clock, self._memory.patience
        if self._awaits_machine:
            if clock.waited > patience:
                self._memory.patience *= 2  # The server may only have become slower, and must still be waited for.
                clock.expire(patience)
        elif clock.waiting is Wait.VERDICT and self._wire.unsent:  # No answer is due before the request has arrived.
            clock.wait_for(Wait.VERDICT)
        elif clock.waiting is not Wait.NETWORK and clock.waited > LONG_WAIT + self._wire.handshake_seconds:
            self.long_waits.add(clock.waiting)
            self._person.explain_wait(clock.waiting)

    def succeeded(self) -> None:
        """Record whether the accepted login needed a person and, if it did not, how long the next one may take."""
        memory = self._memory
        was_automatic = self._login.is_by_key_alone and Wait.VERDICT not in self.long_waits
        usual = round(self._clock.spent[Wait.VERDICT])
        memory.patience = memory.hop.connect_timeout + 2 * usual if was_automatic else math.inf
        memory.needed_approval = self._has_waited
        memory.needs_person = self._has_waited or self._person.proxy_gave_url or self._login.needed_person
        memory.has_stalled = False
        memory.told.difference_update(Wait)

    def abandoned(self) -> None:
        """Note that the login was cancelled. A first login may have sent somebody a push with no sign of it here."""
        has_begun = self._clock.waiting in (Wait.VERDICT, Wait.AGENT) and not self._wire.is_held
        is_unknown = not self._memory.has_logged_in and not self._awaits_machine
        self._memory.needs_person |= self._person.proxy_gave_url or (has_begun and is_unknown)

    def judge(self, error: TunnelError, was_turned_away: bool) -> TunnelError:
        """Return the error to raise for a failed login: `error`, or one that stops retries if a person was being asked.

        `was_turned_away` says that the server ended the connection with a disconnect message, and so on purpose.
        """
        has_expired = self._clock.expired_after is not None
        if isinstance(error, AuthError):
            was_declined = self._login.was_push_announced or (self._was_asked and self._has_waited)
            is_final = isinstance(error, LoginRefused)
            return LoginRefused(f"{error}\n{_NOT_REPEATED}") if was_declined and not is_final else error
        if not isinstance(error, GatewayError) or self._clock.waiting is Wait.NETWORK or self._awaits_machine:
            return error
        if self._clock.waiting is Wait.PROXY:
            # An error message may hold a URL too, but a command that fails for want of a network does not then wait.
            may_have_asked = self._person.proxy_gave_url and (has_expired or Wait.PROXY in self.long_waits)
            was_ignored = may_have_asked and has_expired
        else:
            has_waited = has_expired or self._has_waited
            may_have_asked = has_waited or self._was_asked or bool(self._person.latest_notice)
            was_ignored = self._was_asked and (has_waited or was_turned_away)
        if was_ignored:
            return NoApproval(f"{error}\n{_NOT_REPEATED}")
        if may_have_asked and self._memory.has_stalled:
            return LoginStalls(str(error))
        self._memory.has_stalled |= may_have_asked
        return error

    @property
    def _awaits_machine(self) -> bool:
        """Whether the login is waiting for a server that cannot be asking a person, however long it takes.

        OpenSSH asks people through PAM, which only a password or keyboard-interactive sets off. Any other server counts
        as such if it has accepted a key at once before, and has said nothing new since.
        """
        if self._clock.waiting is not Wait.VERDICT or not self._login.is_by_key_alone:
            return False
        is_known = self._memory.patience < math.inf and not self._person.has_news
        return is_known or "-OpenSSH" in self._wire.ssh.get_extra_info("server_version", "")

    @property
    def _has_waited(self) -> bool:
        """Whether the agent or the server took long enough to have been asking a person."""
        return bool(self.long_waits & {Wait.AGENT, Wait.VERDICT})

    @property
    def _was_asked(self) -> bool:
        """Whether there is a sign, other than a long wait, that this login asked a person for approval."""
        return self._memory.needed_approval or self._login.was_push_announced or self._person.has_news
