"""Getting one link from one gateway, and the rule for which failed dials are tried again."""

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
"""Seconds between looks at what only this machine can mend: a route, a DNS answer, or a key that was rejected."""

REJECTED_KEY_DELAY = 600.0
"""Servers ban an address that fails to log in again and again, so the same keys are offered only this often."""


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
    """One gateway's standing with one tunnel: its latest failure, and whether it may be dialled at all."""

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
        self._has_refused_unattended = False

    @property
    def takes_unattended(self) -> bool:
        """Whether a dial that nobody has asked for is sure to disturb no person, and to earn no ban."""
        is_barred = self.is_out or self._keys_rest_until is not None or self._has_refused_unattended
        return not is_barred and not self.gateway.needs_person

    async def insist(
        self, turns: Turns, on_delay: Callable[[TunnelError], None], retries: float | None, follows_demand: bool
    ) -> Link:
        """Dial until there is a link, or raise the error that ends the tries.

        `retries` are for a tunnel's first link; with None there is no limit. `on_delay` gets each error that is to
        be followed by another try. If it `follows_demand`, such a try begins only while a link is wanted.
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
            except GatewayBusy as error:  # This uses up no retry: the pace stops calling a gateway busy soon enough.
                self.error = error
            except TunnelError as error:
                self._judge(error, retries)
                retries = None if retries is None else retries - 1
            assert self.error is not None
            on_delay(self.error)
            has_failed = True
            await anyio.sleep(POLL)
            await self._pool.changes.until(may_begin)  # A dial that fails in reading ssh_config never asks this.

    async def try_unattended(self, turns: Turns) -> Link:
        """Dial once, asking nobody anything. Raises TunnelError.

        A refusal stops such dials, but does not take the gateway out: that is left to a dial that can ask a person.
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
        if self._keys_rest_until is not None:
            with anyio.CancelScope(deadline=self._keys_rest_until):
                while not (may_begin() and await self.gateway.may_be_accepted()):
                    await anyio.sleep(POLL)
            self._keys_rest_until = None
