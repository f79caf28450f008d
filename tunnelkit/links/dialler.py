"""Getting a link (a logged-in SSH connection) from one gateway, and the rule for which failed dials are tried again."""

import logging
from collections.abc import Callable
from enum import Enum
from typing import TYPE_CHECKING

import anyio

from tunnelkit.errors import AuthError, GatewayError, TunnelError
from tunnelkit.ssh.gateway import Gateway
from tunnelkit.ssh.link import Link
from tunnelkit.ssh.login.approval import LoginStalls, NoApproval
from tunnelkit.ssh.login.login import LoginRefused
from tunnelkit.ssh.pace import GatewayBusy
from tunnelkit.ssh.turns import Turns

if TYPE_CHECKING:
    from tunnelkit.links.pool import LinkPool

log = logging.getLogger(__name__)

POLL = 1.0
"""Seconds between checks for a repair that nothing announces: a route, a DNS answer, or a new key."""

REJECTED_KEY_DELAY = 600.0
"""Seconds before rejected keys are offered again. Servers ban an address that keeps failing to log in."""


class Retry(Enum):
    """When to dial again. The value ends the sentence "Trying again …"."""

    SOON = "soon"
    WHEN_KEYS_CHANGE = "when keys change, or in ten minutes"
    NEVER = "never"


def retry_rule(error: TunnelError) -> Retry:
    """Sort a failed dial by whether another could succeed. docs/survival.md has this as a table."""
    if isinstance(error, LoginRefused | NoApproval):
        return Retry.NEVER
    if isinstance(error, AuthError | LoginStalls):
        return Retry.WHEN_KEYS_CHANGE
    return Retry.SOON if isinstance(error, GatewayError) else Retry.NEVER


class Dialler:
    """Dials one gateway for one tunnel, and remembers its latest failure and whether it may be dialled at all."""

    def __init__(self, gateway: Gateway, pool: "LinkPool") -> None:
        self.gateway = gateway
        self.error: TunnelError | None = None
        """Why the latest dial failed, unless one has succeeded since."""
        self.is_out = False
        """Whether the gateway has failed in a way that no retry would cure."""
        self.is_parked = False
        """Whether `insist` is putting off its next try because no link is wanted."""
        self._pool = pool
        self._keys_rest_until: float | None = None
        """After a rejected login, the time until which the same keys are not offered again."""
        self._has_refused_unattended = False

    @property
    def takes_unattended(self) -> bool:
        """Whether this gateway may be dialled for a spare link, with no client waiting for it.

        It may not if the dial could prompt a person, or repeat a failed login and so earn a ban.
        """
        is_barred = self.is_out or self._keys_rest_until is not None or self._has_refused_unattended
        return not is_barred and not self.gateway.needs_person

    async def insist(
        self, turns: Turns, on_delay: Callable[[TunnelError], None], retries: float | None, follows_demand: bool
    ) -> Link:
        """Dial until there is a link, or raise the error that ends the tries.

        `retries` limits the further tries of a tunnel that is starting, and None means no limit. `on_delay` gets each
        error that will be followed by another try. With `follows_demand`, a retry begins only while the pool wants a
        link.
        """
        has_failed = False

        def may_begin() -> bool:
            is_retry = has_failed or self._keys_rest_until is not None
            was_parked, self.is_parked = self.is_parked, is_retry and follows_demand and not self._pool.wants_link
            if self.is_parked and not was_parked:
                self._pool.changes.notify()
            return not self.is_parked

        if self._keys_rest_until is not None and self.error is not None:
            on_delay(self.error)
        while True:
            await self._wait_for_new_keys(may_begin)
            try:
                return self._accept(await self.gateway.dial(turns, may_begin=may_begin))
            except GatewayBusy as error:  # This uses up no retry, as `ssh.pace` raises it only a few times in a row.
                self.error = error
            except TunnelError as error:
                self._judge(error, retries)
                retries = None if retries is None else retries - 1
            assert self.error is not None
            on_delay(self.error)
            has_failed = True
            await anyio.sleep(POLL)
            # A dial waits for `may_begin` too, but one that fails in reading ssh_config does not get that far.
            await self._pool.changes.until(may_begin)

    async def try_unattended(self, turns: Turns) -> Link:
        """Dial once, without prompting anybody. Raises TunnelError.

        After a rejection `takes_unattended` is false, but the gateway stays in use, because a dial that can prompt a
        person may still get in.
        """
        try:
            return self._accept(await self.gateway.dial(turns, unattended=True))
        except TunnelError as error:
            self._has_refused_unattended = retry_rule(error) is not Retry.SOON
            log.log(logging.WARNING if self._has_refused_unattended else logging.DEBUG, "No further link: %s", error)
            raise

    def _accept(self, link: Link) -> Link:
        self.error = None
        self._has_refused_unattended = False
        return link

    def _judge(self, error: TunnelError, retries: float | None) -> None:
        """Note a failure, and raise it if there is to be no retry."""
        self.error = error
        rule = retry_rule(error)
        self.is_out = rule is Retry.NEVER
        if rule is Retry.WHEN_KEYS_CHANGE:
            self._keys_rest_until = anyio.current_time() + REJECTED_KEY_DELAY
        if self.is_out or (retries is not None and not (rule is Retry.SOON and retries > 0)):
            raise error

    async def _wait_for_new_keys(self, may_begin: Callable[[], bool]) -> None:
        """After a rejected login, wait until the keys have changed or REJECTED_KEY_DELAY has passed."""
        if self._keys_rest_until is not None:
            with anyio.CancelScope(deadline=self._keys_rest_until):
                while not (may_begin() and await self.gateway.may_be_accepted()):
                    await anyio.sleep(POLL)
            self._keys_rest_until = None
