"""Keeping links alive: deciding, whenever one comes, goes or falls silent, whether to dial and how."""

import contextlib
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial

import anyio

from tunnelkit.errors import TunnelError
from tunnelkit.links.dialler import POLL, Demand, Dialler, Retry, retry_rule
from tunnelkit.links.outage import OutageLog
from tunnelkit.links.race import combined_error, race
from tunnelkit.links.silence import SilenceWatch
from tunnelkit.runtime.tasks import Changes, TaskScope
from tunnelkit.ssh.gateway import Gateway
from tunnelkit.ssh.link import Link
from tunnelkit.ssh.turns import Turns

log = logging.getLogger(__name__)

_DRAIN_POLL = 1.0
_PARKED_POLL = 0.25


class Need(Enum):
    """What the links, as they are, call for."""

    NOTHING = auto()
    LINK = auto()
    """There is no link."""
    RESCUE = auto()
    """Every link is silent. One more is dialled, and whichever answers first serves new clients."""
    MORE = auto()
    """At least one link answers, but fewer than the `links` setting asks for."""


@dataclass(frozen=True)
class LinkChange:
    """News of a tunnel's links: one came or went, or the tunnel woke or went idle. It is to be logged at `level`."""

    message: str
    gateway: str | None = None
    """The label of the gateway, if the news is of a new link."""
    is_failover: bool = False
    is_trouble: bool = False
    level: int = logging.INFO


class LinkKeeper:
    """Owns a tunnel's links, and makes its dials. New clients all go to one gateway, the `current`.

    Each link is watched by a job of `tasks`. `on_change` is told of each change to the links; it gets None if there
    is nothing to announce, as when a link has fallen silent.
    """

    def __init__(
        self, demand: Demand, tasks: TaskScope, on_change: Callable[[LinkChange | None], None], wanted: int = 1
    ) -> None:
        self.diallers: Sequence[Dialler] = []
        self.current: Dialler | None = None
        self.reconnects = 0
        self.failovers = 0
        self.is_idle = not demand.wants_link
        self.has_connected = False
        """Whether there has been a link since the tunnel started, or was last idle."""
        self._wanted = wanted
        self._unreplaced = 0
        self._demand = demand
        self._tasks = tasks
        self._on_change = on_change
        self._links: dict[Link, Dialler] = {}
        self._loss: TunnelError | None = None
        self._taken_out: list[TunnelError] = []
        """Why gateways were taken out of use, until that has been logged."""
        self._outage = OutageLog()
        self._changes = Changes()

    @property
    def links(self) -> list[Link]:
        """The links that are alive, whether or not they take new clients."""
        return [link for link in self._links if not link.is_dead]

    @property
    def serving(self) -> list[Link]:
        """The links that are alive and take new clients."""
        return [link for link in self.links if not link.is_retired]

    def links_to(self, gateway: Gateway) -> list[Link]:
        """The links to one gateway that are alive, whether or not they take new clients."""
        return [link for link in self.links if self._links[link].gateway is gateway]

    @property
    def error(self) -> TunnelError | None:
        """Why there is no link: the loss of the last one or, once its gateway was dialled, the dials' failures."""
        lost = next((link.error for link in self._links if link.is_dead and not link.is_retired), self._loss)
        if lost is not None and self.current is not None and self.current.error is None:
            return lost
        return combined_error(self.diallers)

    async def run(self, retries: float | None) -> None:
        """Keep links until cancelled, or raise the TunnelError that no retry would cure.

        `retries` are for the first link; later ones have no limit.
        """
        while True:
            await self._meet_need(None if self.current else retries)

    async def keep_beside(self, gateway: Gateway) -> None:
        """Until cancelled, keep a link that no new client gets to a gateway that the tunnel has moved away from.

        Resumable connections need that, as their far end is on that machine. Raises TunnelError as `run` does.
        """
        dialler = next((each for each in self.diallers if each.gateway is gateway), Dialler(gateway, self._demand))

        def is_needed() -> bool:
            # A tunnel without a link that answers dials all its gateways anyway. Dialling too would log in twice.
            is_dialled_anyway = dialler in self.diallers and self._need in (Need.LINK, Need.RESCUE)
            is_lost = all(link.is_silent and not gateway.needs_person for link in self.links_to(gateway))
            return is_lost and dialler is not self.current and not is_dialled_anyway

        async def dial() -> None:
            link = await dialler.insist(Turns(), partial(log.debug, "%s"), None, follows_demand=False)
            link.is_retired = True
            self._watch(dialler, link)
            self.tell(None)

        while not (dialler.is_out and dialler.error):
            await self._changes.until(is_needed)
            await self._while(is_needed, dial)
        raise dialler.error

    def retire_all(self) -> list[Link]:
        """Give new clients to no link, and return the links for the caller to close.

        A tunnel that dials on demand then dials no more until a client comes.
        """
        for link in self._links:
            link.is_retired = True
        self.is_idle = not self._demand.wants_link
        self._changes.notify()
        return self.links

    @contextlib.asynccontextmanager
    async def moving_to(self, diallers: Sequence[Dialler]) -> AsyncIterator[Link]:
        """Dial other gateways, once each, and give the link. When the block ends they replace ours, whose links drain.

        If no link comes, or the block raises, nothing has changed.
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

    def tell(self, change: LinkChange | None) -> None:
        """Have the keeper, and then its owner, look at the links again."""
        self._changes.notify()
        self._on_change(change)

    @property
    def _need(self) -> Need:
        serving = self.serving
        if not serving:
            return Need.LINK
        assert self.current is not None
        answering = sum(not link.is_silent for link in serving)
        if not answering:
            return Need.NOTHING if self.current.gateway.needs_person else Need.RESCUE
        return Need.MORE if answering < self._wanted and self.current.takes_unattended else Need.NOTHING

    @property
    def _in_order(self) -> list[Dialler]:
        """The gateways in use: first the one that worked last, and then the others in order of preference."""
        return sorted((each for each in self.diallers if not each.is_out), key=lambda each: each is not self.current)

    async def _while(self, condition: Callable[[], bool], work: Callable[[], Awaitable[object]]) -> None:
        """Do `work`, but cancel it if a change to the links makes `condition` false."""

        async def cancel_when_false() -> None:
            await self._changes.until(lambda: not condition())
            group.cancel_scope.cancel()

        try:
            async with anyio.create_task_group() as group:
                group.start_soon(cancel_when_false)
                await work()
                group.cancel_scope.cancel()
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from errors.exceptions[0].__cause__

    async def _meet_need(self, retries: float | None) -> None:
        need = self._need
        work: dict[Need, Callable[[], Awaitable[object]]] = {
            Need.NOTHING: self._changes.wait,
            Need.LINK: partial(self._get_link, retries),
            Need.RESCUE: self._rescue,
            Need.MORE: self._add_one,
        }
        await self._while(lambda: self._need is need, work[need])

    async def _get_link(self, retries: float | None) -> None:
        """Race the gateways until there is a link, or none is wanted. Raises TunnelError if all have given up."""
        await self._changes.until(lambda: all(link.is_retired for link in self._links))  # A loss is announced first.
        if self.is_idle or not self._demand.wants_link:
            await self._stay_idle()
        diallers = self._in_order

        async def stop_once_parked() -> None:
            await anyio.sleep(_PARKED_POLL)
            while not all(each.is_parked or each.is_out for each in diallers):
                await anyio.sleep(_PARKED_POLL)
            group.cancel_scope.cancel()

        has_run_out = False
        async with anyio.create_task_group() as group:
            group.start_soon(stop_once_parked)
            has_run_out = not await race(diallers, partial(self._insist, retries), self._adopt)
            group.cancel_scope.cancel()
        if has_run_out and self.error is not None:
            raise self.error

    async def _insist(
        self, retries: float | None, dialler: Dialler, turns: Turns, let_next_start: Callable[[], None]
    ) -> Link:
        def on_delay(error: TunnelError) -> None:
            let_next_start()
            rule = retry_rule(error)
            level = self._outage.trouble((dialler, rule), is_grave=rule is not Retry.SOON)
            log.log(level, "%s Trying again %s.", error, rule.value)

        try:
            return await dialler.insist(turns, on_delay, retries, follows_demand=retries is None)
        except TunnelError as error:
            if dialler.is_out and dialler in self.diallers and self._in_order:
                self._taken_out.append(error)
                if retries != 0:  # Otherwise the outcome is near, and a failure will give every cause.
                    self._tell_of_those_taken_out()
            raise

    async def _stay_idle(self) -> None:
        self.is_idle = True
        self.has_connected = False
        self._unreplaced = 0
        self._loss = None
        self._outage.end()
        self.tell(LinkChange("Idle: the ports are open, and the next client dials."))
        await self._demand.wait_for_client()
        self.is_idle = False
        self.tell(LinkChange("Connecting for a client."))

    async def _rescue(self) -> None:
        while diallers := [each for each in self._in_order if each.takes_unattended]:
            log.log(self._outage.trouble("silence", logging.INFO), "The link has fallen silent. Dialling another.")
            await race(diallers, _unattended, self._adopt)
            await anyio.sleep(POLL)
        await self._changes.wait()

    async def _add_one(self) -> None:
        assert self.current is not None
        if not await race([self.current], _unattended, self._adopt):
            await anyio.sleep(POLL)

    def _adopt(self, dialler: Dialler, link: Link) -> None:
        """Give new clients to this link, and retire those that are silent or lead to another gateway."""
        if dialler not in self.diallers:  # Its dial was under way as the tunnel moved to other gateways.
            self._tasks.spawn(link.aclose)
            return
        before = self.current
        for other in self.serving:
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
        count = len(self.serving)
        if count < self._wanted and dialler.gateway.needs_person:
            log.warning("No more of the %d links are dialled, as the login seemed to need a person.", self._wanted)
        verb = f"Failed over from {before.gateway}" if before and is_failover else "Connected"
        message = f"{verb} to {dialler.gateway}" + (f" (link {count} of {self._wanted})." if self._wanted > 1 else ".")
        level = self._outage.end(otherwise=logging.INFO if count == 1 else logging.DEBUG)
        self.has_connected = True
        self._loss = None
        self.tell(
            LinkChange(message, link.hop.label, is_failover, is_failover, logging.WARNING if is_failover else level)
        )

    def _tell_of_those_taken_out(self) -> None:
        while self._taken_out:
            log.error("%s\nThat gateway is not tried again.", self._taken_out.pop(0))

    def _warn_of_those_passed_over(self, winner: Dialler) -> None:
        for dialler in self.diallers[: self.diallers.index(winner)]:
            if not dialler.is_out:
                log.warning("%s", dialler.error or f"The {dialler.gateway} is slow to answer, so the next is used.")

    def _watch(self, dialler: Dialler, link: Link) -> None:
        self._links[link] = dialler
        self._tasks.spawn(self._keep, link)

    async def _keep(self, link: Link) -> None:
        """Watch a link until it is dead, announce its loss, and release it."""
        try:
            async with anyio.create_task_group() as group:
                group.start_soon(SilenceWatch(link, partial(self._silence_changed, link)).run)
                group.start_soon(_close_once_drained, link)
                await link.keep_alive()
                group.cancel_scope.cancel()
            del self._links[link]
            if link.is_retired:
                log.debug("%s It took no new clients.", link.error)
                return self.tell(None)
            self._unreplaced += 1
            self._loss = link.error
            self.is_idle = not self.serving and not self._demand.wants_link
            message = f"{link.error}{'' if self.is_idle else ' Reconnecting.'}"
            self.tell(LinkChange(message, is_trouble=True, level=self._outage.trouble(("loss", bool(self.serving)))))
        finally:
            self._links.pop(link, None)
            await link.aclose()

    def _silence_changed(self, link: Link) -> None:
        if link in self.serving and not link.is_silent and self._outage.has_begun and not self._unreplaced:
            log.log(self._outage.end(), "The link answers again.")
        self.tell(None)


async def _unattended(dialler: Dialler, turns: Turns, let_next_start: Callable[[], None]) -> Link:
    return await dialler.try_unattended(turns)


async def _close_once_drained(link: Link) -> None:
    await anyio.sleep(_DRAIN_POLL)
    while not link.is_retired or link.channels:
        await anyio.sleep(_DRAIN_POLL)
    link.close()
