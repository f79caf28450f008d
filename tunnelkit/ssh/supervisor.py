"""Keeping a link alive. Every change of state, and the rule for what is retried, is here.

connecting → up ⇄ reconnecting → failed | closed
"""

import asyncio
import contextlib
import copy
import logging
import random
import time
from collections.abc import Callable, Iterator
from typing import Literal

from tunnelkit.errors import AuthError, GatewayError, TunnelError
from tunnelkit.ssh.dial import Dialler
from tunnelkit.ssh.link import Link
from tunnelkit.ssh.login import LoginRefused
from tunnelkit.status import State

log = logging.getLogger(__name__)

MAX_DELAY = 5.0
MAX_DELAY_WHILE_HELD = 1.0
REJECTED_KEY_DELAY = 600.0  # servers ban an address that fails to log in again and again
KEY_POLL = 1.0
_STEADY = 1.0  # a link that dies younger than this is treated like a failed dial

_NEXT: dict[State, tuple[State, ...]] = {
    "connecting": ("up", "failed", "closed"),
    "up": ("reconnecting", "failed", "closed"),
    "reconnecting": ("up", "failed", "closed"),
    "failed": ("closed",),
    "closed": (),
}


def retry_rule(error: TunnelError) -> Literal["soon", "when keys change", "never"]:
    if isinstance(error, GatewayError):
        return "soon"
    if isinstance(error, AuthError) and not isinstance(error, LoginRefused):
        return "when keys change"
    return "never"


def backoff() -> Iterator[float]:
    """Seconds to wait before each try: none, then more and more, jittered so that tunnels do not dial in step."""
    yield 0
    ceiling = 0.1
    while True:
        yield random.uniform(ceiling / 2, ceiling)
        ceiling = min(ceiling * 2, MAX_DELAY)


class Supervisor:
    def __init__(self, on_change: Callable[[State, str], None]) -> None:
        self.state: State = "connecting"
        self.link: Link | None = None
        self.error: TunnelError | None = None
        """The latest failure of a link or a dial."""
        self.reconnects = 0
        self._on_change = on_change
        self._held = 0
        self._changed = asyncio.Event()
        self._hurry = asyncio.Event()

    async def run(self, dialler: Dialler, retries: int) -> None:
        """Dial, and dial again whenever the link dies, until cancelled or `failed`. `retries` are for the first."""
        gateway, delays = dialler.route[-1], backoff()
        next(delays)
        try:
            while True:
                try:
                    link = await dialler.dial()
                except TunnelError as error:
                    repeated, self.error, rule = str(error) == str(self.error), error, retry_rule(error)
                    if self.state == "connecting":
                        retries -= 1
                        rule = rule if rule == "soon" and retries >= 0 else "never"
                    if rule == "never":
                        raise
                    log.log(logging.DEBUG if repeated else logging.WARNING, "%s Trying again %s.", error, rule)
                    if rule != "soon":
                        await self._wait_for_new_keys(dialler)
                    elif self.state == "connecting":  # counted tries are worth more when they are further apart
                        await asyncio.sleep(max(next(delays), MAX_DELAY_WHILE_HELD))
                    else:
                        await self._pause(next(delays))
                    continue
                born = time.monotonic()
                try:
                    self.link, self.reconnects = link, self.reconnects + (self.state == "reconnecting")
                    self._enter("up", f"Connected to {gateway}.")
                    await link.keep_alive()
                    self.link, self.error = None, link.error
                    self._enter("reconnecting", f"{self.error} Reconnecting.")
                finally:
                    self.link = None
                    await link.aclose()
                if time.monotonic() - born > _STEADY:
                    delays = backoff()
                await self._pause(next(delays))
        except TunnelError as error:
            self.fail(error)
        except Exception as error:  # a fault of ours must end in `failed`, not in clients that wait for ever
            log.exception("The link supervisor failed.")
            self.fail(TunnelError(f"Unexpected {type(error).__name__}. This is a bug in tunnelkit: please report it."))

    def fail(self, error: TunnelError) -> None:
        if "failed" in _NEXT[self.state]:
            self.error = error
            self._enter("failed", str(error))

    def close(self) -> None:
        self._enter("closed", "The tunnel is closed.")

    async def wait_for_link(self, deadline: float | None) -> Link:
        """The live link. Waits for one until `deadline` on the loop's clock; raises the cause if none will come."""
        self._held += 1
        self._hurry.set()
        try:
            async with asyncio.timeout_at(deadline):
                while self.link is None or self.link.is_dead or self.state != "up":
                    if self.state == "failed":
                        assert self.error is not None
                        raise copy.copy(self.error)
                    if self.state == "closed":
                        raise GatewayError("The tunnel is closed. Use it inside its `with` block.")
                    await self._changed.wait()
                return self.link
        except TimeoutError:
            raise GatewayError(f"The link stayed down for longer than `hold`. {self.error or ''}".strip()) from None
        finally:
            self._held -= 1

    def _enter(self, state: State, message: str) -> None:
        if state in _NEXT[self.state]:
            self.state = state
            self._changed.set()
            self._changed.clear()
            self._on_change(state, message)

    async def _pause(self, delay: float) -> None:
        await asyncio.sleep(min(delay, MAX_DELAY_WHILE_HELD * random.uniform(0.5, 1)))
        self._hurry.clear()
        if not self._held and delay > MAX_DELAY_WHILE_HELD:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(delay - MAX_DELAY_WHILE_HELD):
                    await self._hurry.wait()

    async def _wait_for_new_keys(self, dialler: Dialler) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(REJECTED_KEY_DELAY):
                await asyncio.sleep(KEY_POLL)
                while not await dialler.keyring.changed():
                    await asyncio.sleep(KEY_POLL)
