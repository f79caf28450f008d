"""Getting one link from one gateway, with the retries that its failures call for."""

import logging
import random
from collections.abc import Callable
from typing import Protocol, Self

import anyio

from tunnelkit.errors import TunnelError
from tunnelkit.links.retry import Retry, backoff, retry_rule
from tunnelkit.ssh.gateway import Gateway
from tunnelkit.ssh.link import Link
from tunnelkit.ssh.turns import Turns

log = logging.getLogger(__name__)

MAX_DELAY_WHILE_HELD = 1.0
"""A client that is waiting for a link cuts the backoff to this."""
MIN_COUNTED_DELAY = 1.0
"""`connect_retries` are few, so they are worth more when they are at least this far apart."""
REJECTED_KEY_DELAY = 600.0
"""Servers ban an address that fails to log in again and again, so the same keys are offered only this often."""
KEY_POLL = 1.0
STEADY = 1.0
"""A link that dies younger than this counts as a failed dial. A server that hangs up at once is then not hammered."""


class Demand(Protocol):
    """What dialling needs to know of the clients."""

    @property
    def wants_link(self) -> bool:
        """False only for a tunnel that dials on demand, while nobody waits."""

    async def wait_for_client(self) -> None:
        """Return once a client is being held for want of a link."""


class Dialler:
    """Owns one gateway's standing: its latest failure, its backoff, and whether it may be dialled at all."""

    def __init__(self, gateway: Gateway, demand: Demand) -> None:
        self.gateway = gateway
        self.error: TunnelError | None = None
        """Why the latest dial failed, unless one has succeeded since."""
        self.is_out = False
        self._demand = demand
        self._delays = backoff()
        next(self._delays)
        self._pause_first = 0.0
        self.keys_rest_until: float | None = None
        self._has_refused_unattended = False

    @property
    def takes_unattended(self) -> bool:
        """Whether a dial that nobody has asked for is sure to disturb no person, and to earn no ban."""
        is_barred = self.is_out or self.keys_rest_until is not None or self._has_refused_unattended
        return not is_barred and not self.gateway.needs_person

    def for_demand(self, demand: Demand) -> Self:
        """Another with the same standing, so that what this one may not try is not tried by that one either."""
        other = type(self)(self.gateway, demand)
        other.error = self.error
        other.is_out = self.is_out
        other.keys_rest_until = self.keys_rest_until
        return other

    def link_died(self, age: float) -> None:
        if age > STEADY:
            self._delays = backoff()
        self._pause_first = next(self._delays)

    async def insist(self, turns: Turns, on_delay: Callable[[], None], retries: float | None) -> Link | None:
        """Dial until there is a link. Gives None once none is wanted, and raises the error that ends the tries.

        `retries` are for a tunnel's first link; with None there is no limit. `on_delay` is told before each wait.
        """
        while True:
            if self.keys_rest_until is not None or self._pause_first:
                on_delay()
                await self._wait_to_retry(is_counted=retries is not None)
                if not self._demand.wants_link:
                    return None
            try:
                return self._accept(await self.gateway.dial(turns))
            except TunnelError as error:
                self._note_failure(error, retries)
            retries = None if retries is None else retries - 1

    async def try_unattended(self, turns: Turns) -> Link:
        """Dial once. Raises TunnelError. Judging a refusal is left to a dial at which a person can be asked."""
        try:
            return self._accept(await self.gateway.dial(turns, unattended=True))
        except TunnelError as error:
            self._has_refused_unattended = retry_rule(error) is not Retry.SOON
            log.log(logging.WARNING if self._has_refused_unattended else logging.DEBUG, "No further link: %s", error)
            raise

    def _accept(self, link: Link) -> Link:
        self.error = None
        self._pause_first = 0
        self._has_refused_unattended = False
        return link

    def _note_failure(self, error: TunnelError, retries: float | None) -> None:
        """Raises `error` if there is to be no retry for now."""
        is_repeat = repr(error) == repr(self.error)
        self.error = error
        rule = retry_rule(error)
        self.is_out = rule is Retry.NEVER
        if rule is Retry.WHEN_KEYS_CHANGE:
            self.keys_rest_until = anyio.current_time() + REJECTED_KEY_DELAY
        if self.is_out or (retries is not None and not (rule is Retry.SOON and retries > 0)):
            raise error
        log.log(logging.DEBUG if is_repeat else logging.WARNING, "%s Trying again %s.", error, rule.value)
        self._pause_first = max(next(self._delays), 0.0 if retries is None else MIN_COUNTED_DELAY)

    async def _wait_to_retry(self, is_counted: bool) -> None:
        if self.keys_rest_until is not None:
            await self._wait_for_new_keys(self.keys_rest_until)
        elif is_counted:
            await anyio.sleep(self._pause_first)
        else:
            await self._pause(self._pause_first)
        self._pause_first = 0

    async def _pause(self, delay: float) -> None:
        with anyio.move_on_after(delay):
            await anyio.sleep(MAX_DELAY_WHILE_HELD * random.uniform(0.5, 1))
            await self._demand.wait_for_client()

    async def _wait_for_new_keys(self, deadline: float) -> None:
        with anyio.CancelScope(deadline=deadline):
            await anyio.sleep(KEY_POLL)
            while not await self.gateway.keys_have_changed():
                if not self._demand.wants_link:
                    return
                await anyio.sleep(KEY_POLL)
        self.keys_rest_until = None
