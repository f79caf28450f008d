"""Keeping a tunnel's links (its SSH connections to gateways) alive.

Whenever a link comes, goes or falls silent, the keeper decides whether to dial, and which gateways. A link that has
been replaced is retired: it takes no new clients, and is closed once its connections have ended.
"""

import contextlib
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import anyio

from tunnelkit.errors import TunnelError
from tunnelkit.links.dialler import POLL, Dialler, Retry, retry_rule
from tunnelkit.links.outage import OutageLog
from tunnelkit.links.race import combined_error, race
from tunnelkit.links.silence import SilenceWatch
from tunnelkit.runtime.tasks import TaskScope, alongside
from tunnelkit.ssh.gateway import Gateway
from tunnelkit.ssh.link import Link
from tunnelkit.ssh.turns import Turns

if TYPE_CHECKING:
    from tunnelkit.links.pool import LinkPool

log = logging.getLogger(__name__)

_DRAIN_POLL = 1.0
"""Seconds between checks of whether a retired link still carries a connection."""


@dataclass(frozen=True)
class LinkChange:
    """News of a tunnel's links: one came or went, or the tunnel woke or went idle. It is to be logged at `level`."""

    message: str
    gateway: str | None = None
    """The label of the gateway, if the news is of a new link."""
    is_failover: bool = False
    is_trouble: bool = False
    """Whether the change is a lost link or a failover."""
    level: int = logging.INFO


class LinkKeeper:
    """Makes a tunnel's dials, and owns the links that it puts in `pool`. New clients go to the `current` gateway.

    Each link is watched by a job of `tasks`. The keeper aims for `wanted` links, and tells the pool of every change.
    """

    def __init__(self, pool: "LinkPool", tasks: TaskScope, wanted: int) -> None:
        self.diallers: Sequence[Dialler] = []
        self.current: Dialler | None = None
        self.reconnects = 0
        self.failovers = 0
        self.is_idle = not pool.wants_link
        self.has_connected = False
        """Whether there has been a link since the tunnel started, or was last idle."""
        self._wanted = wanted
        self._unreplaced = 0
        """How many links were lost or retired, and have no successor yet. Each successor counts as a reconnect."""
        self._pool = pool
        self._tasks = tasks
        self._retries: float | None = None
        self._loss: TunnelError | None = None
        self._taken_out: list[TunnelError] = []
        """Why gateways were taken out of use, until that has been logged."""
        self._outage = OutageLog()

    @property
    def error(self) -> TunnelError | None:
        """Why there is no link: the loss of the last one or, once its gateway was dialled, the dials' failures."""
        lost = next((link.error for link in self._pool.members if link.is_dead and not link.is_retired), self._loss)
        if lost is not None and self.current is not None and self.current.error is None:
            return lost
        return combined_error(self.diallers)

    async def run(self, retries: float | None) -> None:
        """Keep the pool supplied with links until cancelled, or raise the TunnelError that no retry would cure.

        `retries` limits the further tries for the first link. Later links have no limit.
        """
        self._retries = retries
        while True:
            remedy = self._remedy
            async with self._pool.as_long_as(lambda: self._remedy == remedy):  # noqa: B023
                await remedy()

    async def keep_beside(self, gateway: Gateway) -> TunnelError:
        """Until cancelled, keep a retired link to a gateway that the tunnel has moved away from.

        Resumable connections need such a link, as their far end is on that machine. If the gateway fails in a way
        that no retry would cure, this returns the error.
        """
        dialler = next((each for each in self.diallers if each.gateway is gateway), Dialler(gateway, self._pool))

        def is_needed() -> bool:
            # A tunnel without a link that answers dials all its gateways anyway. Dialling too would log in twice.
            is_dialled_anyway = dialler in self.diallers and self._remedy in (self._get_link, self._rescue)
            is_lost = all(link.is_silent and not gateway.needs_person for link in self._pool.links_to(gateway))
            return is_lost and dialler is not self.current and not is_dialled_anyway

        while not (dialler.is_out and dialler.error):
            await self._pool.changes.until(is_needed)
            with contextlib.suppress(TunnelError):  # The dialler keeps the error and sets `is_out`, ending the loop.
                async with self._pool.as_long_as(is_needed):
                    link = await dialler.insist(Turns(), partial(log.debug, "%s"), None, follows_demand=False)
                    link.is_retired = True
                    self._watch(dialler, link)
                    self._pool.tell()
        return dialler.error

    def retire_all(self) -> list[Link]:
        """Give new clients to no link, and return the links for the caller to close.

        A tunnel that dials on demand then dials no more until a client comes.
        """
        for link in self._pool.members:
            link.is_retired = True
        self.is_idle = not self._pool.wants_link
        self._pool.changes.notify()
        return self._pool.all_links

    @contextlib.asynccontextmanager
    async def moving_to(self, diallers: Sequence[Dialler]) -> AsyncIterator[Link]:
        """Race a new set of gateways, with no retries, and yield the first link. Raises TunnelError if none comes.

        When the block ends, these gateways replace the old ones, whose links are retired. If no link comes, or the
        block raises, the tunnel stays as it was.
        """
        won: list[tuple[Dialler, Link]] = []
        try:
            await race(diallers, partial(self._insist, 0), lambda *winner: won.append(winner))
            if not won:
                raise combined_error(diallers) or TunnelError("No gateway has given a link.")
            yield won[0][1]
            self.diallers = diallers
            self.current = None  # This keeps the move from counting as a failover.
            self._adopt(*won.pop(0))
        finally:
            for _, link in won:
                self._tasks.spawn(link.aclose)

    @property
    def _remedy(self) -> Callable[[], Awaitable[None]]:
        """The coroutine function to run for the present state of the links. `run` cancels it when this changes."""
        serving = self._pool.links
        if not serving:
            return self._get_link
        assert self.current is not None
        answering = sum(not link.is_silent for link in serving)
        if not answering:
            return anyio.sleep_forever if self.current.gateway.needs_person else self._rescue
        return self._add_one if answering < self._wanted and self.current.takes_unattended else anyio.sleep_forever

    @property
    def _in_order(self) -> list[Dialler]:
        """The gateways in use: first the one that worked last, and then the others in order of preference."""
        return sorted((each for each in self.diallers if not each.is_out), key=lambda each: each is not self.current)

    async def _get_link(self) -> None:
        """Race the gateways until there is a link, or none is wanted. Raises TunnelError if all have given up."""
        pool = self._pool
        # A dead link stays a member until `_keep` has announced its loss, which must come before news of a dial.
        await pool.changes.until(lambda: all(link.is_retired for link in pool.members))
        if self.is_idle or not pool.wants_link:
            await self._stay_idle()
        diallers = self._in_order
        for dialler in diallers:
            dialler.is_parked = False
        # On demand, a dialler parks instead of retrying while no client waits. The race ends once all have parked.
        async with pool.as_long_as(lambda: {each.is_parked for each in diallers if not each.is_out} != {True}):
            if not await race(diallers, partial(self._insist, self._retries), self._adopt) and self.error:
                raise self.error

    async def _insist(
        self, retries: float | None, dialler: Dialler, turns: Turns, let_next_start: Callable[[], None]
    ) -> Link:
        """Dial one gateway of a race until it gives a link or its retries are spent, and log its failures."""

        def on_delay(error: TunnelError) -> None:
            let_next_start()
            rule = retry_rule(error)
            level = self._outage.trouble((dialler, rule), is_grave=rule is not Retry.SOON)
            log.log(level, "%s Trying again %s.", error, rule.value)

        try:
            return await dialler.insist(turns, on_delay, retries, follows_demand=retries is None)
        except TunnelError as error:
            self._pool.changes.notify()  # The gateways that are left may all be parked.
            if dialler.is_out and dialler in self.diallers and self._in_order:
                self._taken_out.append(error)
                # With no retries the race is soon over, and then either `_adopt` or the race's error reports this.
                if retries != 0:
                    self._tell_of_those_taken_out()
            raise

    async def _stay_idle(self) -> None:
        """Dial nothing until a client comes. Only a tunnel that dials on demand does this."""
        self.is_idle = True
        self.has_connected = False
        self._unreplaced = 0
        self._loss = None
        self._outage.end()
        self._pool.tell(LinkChange("Idle: the ports are open, and the next client dials."))
        await self._pool.changes.until(lambda: self._pool.wants_link)
        self.is_idle = False
        self._pool.tell(LinkChange("Connecting for a client."))

    async def _rescue(self) -> None:
        """Dial one more link, as all are silent. Whichever link answers first then serves new clients."""
        while diallers := [each for each in self._in_order if each.takes_unattended]:
            log.log(self._outage.trouble("silence", logging.INFO), "The link has fallen silent. Dialling another.")
            await race(diallers, _unattended, self._adopt)
            await anyio.sleep(POLL)
        await anyio.sleep_forever()

    async def _add_one(self) -> None:
        """Dial a further link, as fewer answer than the `links` setting asks for."""
        assert self.current is not None
        if not await race([self.current], _unattended, self._adopt):
            await anyio.sleep(POLL)

    def _adopt(self, dialler: Dialler, link: Link) -> None:
        """Give new clients to this link, and retire those that are silent or lead to another gateway."""
        if dialler not in self.diallers:  # Its dial was under way as the tunnel moved to other gateways.
            self._tasks.spawn(link.aclose)
            return
        before = self.current
        for other in self._pool.links:
            other.is_retired = other.is_silent or dialler is not before
            self._unreplaced += other.is_retired
        self.current = dialler
        self._watch(dialler, link)
        if self._unreplaced:
            self._unreplaced -= 1
            self.reconnects += 1
        is_failover = before not in (None, dialler)
        self.failovers += is_failover
        self._tell_of_those_taken_out()
        if before is None:
            self._warn_of_those_passed_over(dialler)
        count = len(self._pool.links)
        if count < self._wanted and dialler.gateway.needs_person:
            log.warning("No more of the %d links are dialled, as the login seemed to need a person.", self._wanted)
        verb = f"Failed over from {before.gateway}" if before and is_failover else "Connected"
        message = f"{verb} to {dialler.gateway}" + (f" (link {count} of {self._wanted})." if self._wanted > 1 else ".")
        level = self._outage.end(otherwise=logging.INFO if count == 1 else logging.DEBUG)
        self.has_connected = True
        self._retries = None
        self._loss = None
        self._pool.tell(
            LinkChange(message, link.hop.label, is_failover, is_failover, logging.WARNING if is_failover else level)
        )

    def _tell_of_those_taken_out(self) -> None:
        while self._taken_out:
            log.error("%s\nThat gateway is not tried again.", self._taken_out.pop(0))

    def _warn_of_those_passed_over(self, winner: Dialler) -> None:
        """Log why each gateway that is listed before `winner` did not give the tunnel's first link."""
        for dialler in self.diallers[: self.diallers.index(winner)]:
            if not dialler.is_out:
                log.warning("%s", dialler.error or f"The {dialler.gateway} is slow to answer, so the next is used.")

    def _watch(self, dialler: Dialler, link: Link) -> None:
        self._pool.members[link] = dialler.gateway
        self._tasks.spawn(self._keep, link)

    async def _keep(self, link: Link) -> None:
        """Watch a link until it is dead, announce its loss, and release it."""
        try:
            silence = SilenceWatch(link, partial(self._silence_changed, link))
            async with alongside(silence.run, partial(_close_once_drained, link)):
                await link.keep_alive()
            del self._pool.members[link]
            if link.is_retired:
                log.debug("%s It took no new clients.", link.error)
                return self._pool.tell()
            self._unreplaced += 1
            self._loss = link.error
            self.is_idle = not self._pool.links and not self._pool.wants_link
            message = f"{link.error}{'' if self.is_idle else ' Reconnecting.'}"
            self._pool.tell(
                LinkChange(message, is_trouble=True, level=self._outage.trouble(("loss", bool(self._pool.links))))
            )
        finally:
            self._pool.members.pop(link, None)
            await link.aclose()

    def _silence_changed(self, link: Link) -> None:
        if link in self._pool.links and not link.is_silent and self._outage.has_begun and not self._unreplaced:
            log.log(self._outage.end(), "The link answers again.")
        self._pool.tell()


async def _unattended(dialler: Dialler, turns: Turns, let_next_start: Callable[[], None]) -> Link:
    return await dialler.try_unattended(turns)


async def _close_once_drained(link: Link) -> None:
    """Close a link once it is retired and its last channel has closed."""
    await anyio.sleep(_DRAIN_POLL)
    while not link.is_retired or link.channels:
        await anyio.sleep(_DRAIN_POLL)
    link.close()
