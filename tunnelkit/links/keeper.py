"""Keeping links alive: deciding, whenever one comes, goes or falls silent, whether to dial and how."""

import contextlib
import logging
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto

import anyio

from tunnelkit.errors import TunnelError
from tunnelkit.links.dialler import STEADY, Demand, Dialler
from tunnelkit.links.race import combined_error, race
from tunnelkit.links.retry import Allowance, backoff
from tunnelkit.links.search import Search
from tunnelkit.links.silence import SilenceWatch
from tunnelkit.runtime.tasks import Changes, TaskScope
from tunnelkit.ssh.gateway import Gateway
from tunnelkit.ssh.link import Link
from tunnelkit.ssh.turns import Turns

log = logging.getLogger(__name__)

_DRAIN_POLL = 1.0
RESCUE_BURST = 3
RESCUE_INTERVAL = 5.0
_AFTER_FAILED_RESCUE = 1.0
"""A network that is still coming up fails a dial at once, and would use up the whole burst."""


class Need(Enum):
    """What the links, as they are, call for."""

    NOTHING = auto()
    LINK = auto()
    """There is none."""
    RESCUE = auto()
    """All are silent. One more is dialled, and whichever answers first serves new clients."""
    MORE = auto()
    """Some answer, but fewer than are wanted."""


@dataclass(frozen=True)
class LinkChange:
    """A link came or went, or the tunnel woke or went idle."""

    message: str
    gateway: str | None = None
    """That of a new link."""
    is_failover: bool = False
    is_trouble: bool = False


class LinkKeeper:
    """Owns the links, and the one dial that is under way. New clients all go to one gateway, the `current`.

    `on_change` is told of each change to the links. It gets None if only their `is_silent` has changed.
    """

    def __init__(
        self,
        diallers: Sequence[Dialler],
        demand: Demand,
        tasks: TaskScope,
        on_change: Callable[[LinkChange | None], None],
        wanted: int = 1,
    ) -> None:
        self.diallers = diallers
        self.current: Dialler | None = None
        self.reconnects = 0
        self.failovers = 0
        self.is_idle = not demand.wants_link
        self.has_connected = False
        """Since the start, or since it was last idle."""
        self._wanted = wanted
        self._unreplaced = 0
        self._more_delays = backoff()
        self._pause_before_more = 0.0
        self._demand = demand
        self._tasks = tasks
        self._on_change = on_change
        self._links: dict[Link, Dialler] = {}
        self._loss: TunnelError | None = None
        self._rescues = Allowance(RESCUE_BURST, RESCUE_INTERVAL)
        self._changes = Changes()

    @property
    def links(self) -> list[Link]:
        """Those that are alive, retired or not."""
        return [link for link in self._links if not link.is_dead]

    @property
    def serving(self) -> list[Link]:
        return [link for link in self._links if not link.is_dead and not link.is_retired]

    def links_to(self, gateway: Gateway) -> list[Link]:
        return [link for link, dialler in self._links.items() if dialler.gateway is gateway and not link.is_dead]

    @property
    def error(self) -> TunnelError | None:
        """Why there is no link: the loss of the last one or, once its gateway was dialled, the dials' failures."""
        lost = next((link.error for link in self._links if link.is_dead and not link.is_retired), self._loss)
        if lost is not None and self.current is not None and self.current.error is None:
            return lost
        return combined_error(self.diallers)

    async def run(self, retries: float | None) -> None:
        """Ends only by being cancelled, or by raising the TunnelError that no retry would cure.

        `retries` are for the first link; later ones have no limit.
        """
        failure = None
        while failure is None:
            need = self._need
            async with anyio.create_task_group() as group:
                group.start_soon(self._cancel_when_no_longer, need, group.cancel_scope)
                failure = await self._meet(need, None if self.current else retries)
                group.cancel_scope.cancel()
        raise failure

    def retire_all(self) -> list[Link]:
        """Returns the links, for the caller to close. On demand, no more is dialled until a client comes."""
        for link in self._links:
            link.is_retired = True
        self.is_idle = not self._demand.wants_link
        self._changes.notify()
        return self.links

    @contextlib.asynccontextmanager
    async def moving_to(self, diallers: Sequence[Dialler]) -> AsyncIterator[Link]:
        """Dial other gateways, once each, and give the link. When the block ends they replace ours, whose links drain.

        If there is no link, or the block raises, nothing has changed.
        """
        won: list[tuple[Dialler, Link]] = []
        try:
            await race(
                diallers, lambda each, turns, on_delay: each.insist(turns, on_delay, 0), lambda *it: won.append(it)
            )
            if not won:
                raise combined_error(diallers) or TunnelError("No gateway has given a link.")
            yield won[0][1]
            self.diallers = diallers
            self.current = None  # This is no failover.
            self._adopt(*won.pop(0))
        finally:
            for _, link in won:
                self._tasks.spawn(link.aclose)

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
        """The gateway that worked last leads, and the others follow in order of preference."""
        return sorted((each for each in self.diallers if not each.is_out), key=lambda each: each is not self.current)

    async def _cancel_when_no_longer(self, need: Need, scope: anyio.CancelScope) -> None:
        await self._changes.until(lambda: self._need is not need)
        scope.cancel()

    async def _meet(self, need: Need, retries: float | None) -> TunnelError | None:
        """Returns the failure that ends the tunnel, if there is one."""
        if need is Need.LINK:
            return await self._get_link(retries)
        if need is Need.MORE:
            await self._add_one()
            return None
        if need is Need.RESCUE:
            await self._rescue()
        await self._changes.wait()
        return None

    async def _get_link(self, retries: float | None) -> TunnelError | None:
        await self._changes.until(lambda: all(link.is_retired for link in self._links))  # Its loss is told first.
        if self.is_idle or not self._demand.wants_link:
            await self._stay_idle()
        has_run_out = await Search(self._in_order, self._demand, retries).run(self._adopt)
        return self.error if has_run_out else None

    async def _stay_idle(self) -> None:
        self.is_idle = True
        self.has_connected = False
        self._unreplaced = 0
        self._loss = None
        self.tell(LinkChange("Idle: the ports are open, and the next client dials."))
        await self._demand.wait_for_client()
        self.is_idle = False
        self.tell(LinkChange("Connecting for a client."))

    async def _rescue(self) -> None:
        while diallers := [each for each in self._in_order if each.takes_unattended]:
            await self._rescues.spend()
            log.info("The link has fallen silent. Dialling another beside it.")
            await race(diallers, _unattended, self._adopt)
            await anyio.sleep(_AFTER_FAILED_RESCUE)

    async def _add_one(self) -> None:
        """One dial at a time stays well under sshd's MaxStartups."""
        assert self.current is not None
        if len(self.serving) >= self._wanted:  # It is to replace a silent one.
            await self._rescues.spend()
        await anyio.sleep(self._pause_before_more)
        if await race([self.current], _unattended, self._adopt):
            self._pause_before_more = 0
        else:
            self._pause_before_more = next(self._more_delays)

    def _adopt(self, dialler: Dialler, link: Link) -> None:
        if dialler not in self.diallers:  # Its dial was under way as the tunnel moved to other gateways.
            self._tasks.spawn(link.aclose)
            return
        before = self.current
        for other in self.serving:
            other.is_retired = other.is_silent or dialler is not before
            self._unreplaced += other.is_retired
        self._links[link] = self.current = dialler
        self._tasks.spawn(self._keep, link)
        if self._unreplaced:
            self._unreplaced -= 1
            self.reconnects += 1
        self.has_connected = True
        self._loss = None
        is_failover = before not in (None, dialler)
        self.failovers += is_failover
        if before is None:
            self._warn_of_those_passed_over(dialler)
        if len(self.serving) < self._wanted and dialler.gateway.needs_person:
            log.warning("No more of the %d links are dialled, as the login seemed to need a person.", self._wanted)
        message = f"Failed over from {before.gateway}" if before and is_failover else "Connected"
        count = f" (link {len(self.serving)} of {self._wanted})" if self._wanted > 1 else ""
        self.tell(
            LinkChange(f"{message} to {dialler.gateway}{count}.", link.hop.label, is_failover, is_trouble=is_failover)
        )

    def _warn_of_those_passed_over(self, winner: Dialler) -> None:
        for dialler in self.diallers[: self.diallers.index(winner)]:
            if not dialler.is_out:
                log.warning("%s", dialler.error or f"The {dialler.gateway} is slow to answer, so the next is used.")

    async def _keep(self, link: Link) -> None:
        born = anyio.current_time()
        try:
            async with anyio.create_task_group() as group:
                group.start_soon(SilenceWatch(link, lambda: self.tell(None)).run)
                group.start_soon(_close_once_drained, link)
                await link.keep_alive()
                group.cancel_scope.cancel()
            dialler = self._links.pop(link)
            if not link.is_retired:
                self._note_death(dialler, age=anyio.current_time() - born)
                self._loss = link.error
                self.is_idle = not self.serving and not self._demand.wants_link
                next_step = "" if self.is_idle else " Reconnecting."
                self.tell(LinkChange(f"{link.error}{next_step}", is_trouble=True))
            elif link.fell_silent or link.was_lost:
                self.tell(LinkChange(f"{link.error} It had already been replaced."))
        finally:
            self._links.pop(link, None)
            await link.aclose()

    def _note_death(self, dialler: Dialler, age: float) -> None:
        self._unreplaced += 1
        if age > STEADY:
            self._more_delays = backoff()
        self._pause_before_more = next(self._more_delays)
        if not self.serving and all(link.is_retired for link in self._links):
            dialler.link_died(age)

    def tell(self, change: LinkChange | None) -> None:
        self._changes.notify()
        self._on_change(change)


async def _unattended(dialler: Dialler, turns: Turns, on_delay: Callable[[], None]) -> Link:
    return await dialler.try_unattended(turns)


async def _close_once_drained(link: Link) -> None:
    while not link.is_retired or link.channels:
        await anyio.sleep(_DRAIN_POLL)
    link.close()
