"""Keeping one link alive."""

import logging
import random
from collections.abc import Callable
from typing import Protocol

import anyio

from tunnelkit.errors import TunnelError
from tunnelkit.links.retry import Retry, backoff, retry_rule
from tunnelkit.ssh.gateway import Gateway
from tunnelkit.ssh.link import Link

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
    """What a keeper needs to know of the clients."""

    async def wait_for_client(self) -> None:
        """Return once a client is being held for want of a link."""


class LinkKeeper:
    """Owns one link at a time, and the retries that lead to the next. `on_change` is told when one comes or goes."""

    def __init__(self, gateway: Gateway, demand: Demand, on_change: Callable[[str], None]) -> None:
        self.gateway = gateway
        self.links_made = 0
        self._demand = demand
        self._on_change = on_change
        self._link: Link | None = None
        self._error: TunnelError | None = None
        self._delays = backoff()

    @property
    def link(self) -> Link | None:
        """The link, while it is alive."""
        return None if self._link is None or self._link.is_dead else self._link

    @property
    def error(self) -> TunnelError | None:
        """The latest failure of a link or a dial."""
        return self._link.error if self._link is not None and self._link.is_dead else self._error

    async def run(self, retries: int) -> None:
        """Dial, and dial again whenever the link dies. `retries` are for the first link; later ones have no limit.

        It ends only by being cancelled, or by raising the TunnelError that no retry would cure.
        """
        next(self._delays)
        while True:
            try:
                link = await self.gateway.dial()
            except TunnelError as error:
                retries -= 1
                await self._wait_to_retry(error, has_retries=retries >= 0)
                continue
            born = anyio.current_time()
            await self._keep(link)
            if anyio.current_time() - born > STEADY:
                self._delays = backoff()
            await self._pause(next(self._delays))

    async def _keep(self, link: Link) -> None:
        self._link = link
        self.links_made += 1
        try:
            self._on_change(f"Connected to {self.gateway}.")
            await link.keep_alive()
            self._error = link.error
            self._on_change(f"{self._error} Reconnecting.")
        finally:
            self._link = None
            await link.aclose()

    async def _wait_to_retry(self, error: TunnelError, has_retries: bool) -> None:
        """Raises `error` if there is to be no retry."""
        is_repeat = repr(error) == repr(self._error)
        self._error = error
        rule = retry_rule(error)
        is_first = not self.links_made
        if rule is Retry.NEVER or (is_first and not (rule is Retry.SOON and has_retries)):
            raise error
        log.log(logging.DEBUG if is_repeat else logging.WARNING, "%s Trying again %s.", error, rule.value)
        if rule is Retry.WHEN_KEYS_CHANGE:
            await self._wait_for_new_keys()
        elif is_first:
            await anyio.sleep(max(next(self._delays), MIN_COUNTED_DELAY))
        else:
            await self._pause(next(self._delays))

    async def _pause(self, delay: float) -> None:
        with anyio.move_on_after(delay):
            await anyio.sleep(MAX_DELAY_WHILE_HELD * random.uniform(0.5, 1))
            await self._demand.wait_for_client()

    async def _wait_for_new_keys(self) -> None:
        with anyio.move_on_after(REJECTED_KEY_DELAY):
            await anyio.sleep(KEY_POLL)
            while not await self.gateway.keys_have_changed():
                await anyio.sleep(KEY_POLL)
