"""Our side of one far end: its connections, and keeping lanes to it on whatever links its gateway has."""

import asyncio
import contextlib
import itertools
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import anyio

from tunnelkit.config.settings import TunnelSettings
from tunnelkit.errors import GatewayError, TunnelError
from tunnelkit.links.pool import LinkPool
from tunnelkit.links.retry import backoff
from tunnelkit.relay.opener import LinkDied, Opener
from tunnelkit.relay.sessions import Sessions
from tunnelkit.resume.connection import Connection
from tunnelkit.resume.lanes import LaneChannel, Refused
from tunnelkit.resume.protocol.streams import Streams
from tunnelkit.runtime.tasks import Job, TaskScope
from tunnelkit.ssh.gateway import Gateway
from tunnelkit.ssh.link import Link

log = logging.getLogger(__name__)

LANES_PER_LINK = 2
"""sshd lets each channel have 2 MiB on its way, which is less than one TCP connection can."""
REFUSALS_BELIEVED = 4
"""A full backlog refuses a channel just as a missing socket does, so it takes this many, with pauses between."""
_TICK = 0.5
_LONGEST_HEARTBEAT = 10.0
_BUSY_FOR = 5.0
"""For so long after any data, every tick has a heartbeat. A lane that is frozen is then noticed within seconds."""
_PARTING = 1.5


def heartbeat_interval(settings: TunnelSettings) -> float:
    return min(settings.resume_timeout / 4, _LONGEST_HEARTBEAT)


def patience(settings: TunnelSettings) -> float:
    """How long either end may go unheard. A link can be lost a whole interval after the last heartbeat."""
    return settings.resume_timeout + heartbeat_interval(settings)


@dataclass(frozen=True)
class Means:
    """What a tunnel lends to each of its near ends."""

    settings: TunnelSettings
    pool: LinkPool
    opener: Opener
    sessions: Sessions
    on_change: Callable[[], None]
    on_resumed: Callable[[int], None]
    on_crash: Callable[[Exception], None]


@dataclass(frozen=True)
class Whereabouts:
    """How to reach one far end."""

    gateway: Gateway
    path: str
    token: bytes = field(repr=False)


class NearEnd:
    """Owns the connections that one far end holds, and the lanes to it. Once it `has_ended`, all are cut."""

    def __init__(self, whereabouts: Whereabouts, first_link: Link, means: Means) -> None:
        self.whereabouts = whereabouts
        self.hop = first_link.hop
        self.budget = means.opener.budget
        self.round_trip = first_link.round_trip
        self.writes = 0
        self.streams = Streams(self._flush_soon)
        self.has_attached = False
        self.has_ended = False
        self._means = means
        self._loop = asyncio.get_running_loop()
        self._connections: set[Connection] = set()
        self._interrupted: set[Connection] = set()
        self._channels: set[LaneChannel] = set()
        self._carriers: dict[Link, list[Job]] = {}
        self._asking: Job | None = None
        self._numbers = itertools.count(1)
        self._heard_at = time.monotonic()
        self._beaten_at = self._heard_at
        self._busy_at = self._heard_at
        self._moved = 0
        self._is_leaving = False
        self._first_link = first_link
        self._tasks = TaskScope(means.on_crash)
        self._tasks.spawn(self._supervise)

    @property
    def is_attached(self) -> bool:
        return any(channel.is_attached and not channel.link.is_dead for channel in self._channels)

    @property
    def is_answering(self) -> bool:
        """Whether it is attached over a link that is not silent."""
        return not self._is_leaving and any(each.is_attached and _is_well(each.link) for each in self._channels)

    @property
    def has_undelivered(self) -> bool:
        """Whether something that an open connection sent may not have reached the far end."""
        return bool(self._connections) and (
            self.streams.delivery.owes_data or any(each.unsent for each in self._connections)
        )

    def add(self, connection: Connection) -> None:
        self._connections.add(connection)
        self._means.opener.channels.add(connection)

    def remove(self, connection: Connection) -> None:
        self._connections.discard(connection)
        self._interrupted.discard(connection)
        self._means.opener.channels.discard(connection)

    async def dismiss(self, error: GatewayError) -> None:
        """Cut what is open, tell the far end to go, and wait a moment for it to have gone."""
        try:
            if self.is_answering:
                self._is_leaving = True
                self._cut_all(error)
                self.streams.dismiss()
            with anyio.move_on_after(_PARTING):
                await self._means.pool.changes.until(lambda: not (self._is_leaving and self.is_attached))
        finally:
            self.end(error)

    async def wait_until_ended(self) -> None:
        await self._tasks.wait()

    def end(self, error: GatewayError) -> None:
        """Give it up without a word. A far end that is still there ends after `resume_timeout`."""
        if not self.has_ended:
            self.has_ended = True
            self._cut_all(error)
            self._tasks.cancel()
            self._means.on_change()

    async def _supervise(self) -> None:
        settings = self._means.settings
        while time.monotonic() - self._heard_at < patience(settings):
            self._choose_links()
            self._ask_for_links()
            self._beat()
            if self._interrupted and self.is_answering:
                self._means.on_resumed(len(self._interrupted))
                self._interrupted.clear()
            if self.has_attached and not self._connections and self._means.pool.gateway is not self.whereabouts.gateway:
                return await self.dismiss(GatewayError("The tunnel has moved to another gateway."))
            with anyio.move_on_after(min(_TICK, heartbeat_interval(settings))):
                await self._means.pool.changes.wait()
        self._give_up(f"The far end on {self.hop} was out of reach for {settings.resume_timeout:g} s (resume_timeout).")

    def _choose_links(self) -> None:
        """Put lanes on the best links. Those on others go only once these work, as a silent link may yet answer."""
        links = self._means.pool.links_to(self.whereabouts.gateway)
        well = list(filter(_is_well, links))
        best = [link for link in well if not link.is_retired] or well
        for link in best:
            if link not in self._carriers:
                self._carriers[link] = [self._tasks.spawn(self._carry, link) for _ in range(LANES_PER_LINK)]
                link.count_shared = partial(self._shared_with, link)
                if link is not self._first_link:
                    self._tasks.spawn(self._switch_off_nagle, link)
        has_better = any(channel.is_attached and channel.link in best for channel in self._channels)
        for link in list(self._carriers):
            if link.is_dead or (has_better and link not in best):
                for job in self._carriers.pop(link):
                    job.cancel()
        self.round_trip = min((link.round_trip for link in best), default=self.round_trip)

    def _ask_for_links(self) -> None:
        """Connections want their own gateway back, also on demand or after a failover."""
        if self._connections and self._asking is None:
            self._asking = self._tasks.spawn(self._means.pool.stay_with, self.whereabouts.gateway)
        elif (
            not self._connections and self._asking is not None and self._means.pool.gateway is self.whereabouts.gateway
        ):
            self._asking.cancel()
            self._asking = None

    def _beat(self) -> None:
        now = time.monotonic()
        settings = self._means.settings
        moved = self.writes + sum(lane.received for lane in self.streams.delivery.lanes.values())
        if moved != self._moved:
            self._moved = moved
            self._busy_at = now
        interval = heartbeat_interval(settings)
        if now - self._beaten_at < (min(interval, _TICK) if now - self._busy_at < _BUSY_FOR else interval):
            return
        self._beaten_at = now
        for channel in self._channels:
            if channel.is_attached and not channel.link.is_silent:
                self.streams.delivery.heartbeat(channel.lane, self.round_trip)
        for connection in list(self._connections):
            if connection.abandoned_at is not None and now - connection.abandoned_at > patience(settings):
                connection.discard()  # Its target is not taking the rest.

    async def _carry(self, link: Link) -> None:
        """Keep one lane on this link."""
        refusals = 0
        for delay in backoff():
            await anyio.sleep(delay)
            if link.is_dead or self._is_leaving:
                return
            try:
                await self._run_lane(link)
                refusals = 0
            except Refused:
                refusals += 1
            except (LinkDied, TimeoutError):
                continue
            if refusals >= (REFUSALS_BELIEVED if self.has_attached else 1) and not self.is_answering:
                return self._give_up(
                    f"The far end on {self.hop} is gone: it was killed, or the machine has restarted or is another."
                )

    async def _run_lane(self, link: Link) -> None:
        means = self._means
        channel = LaneChannel(link, next(self._numbers), self.streams, self._heard_frame)
        self._channels.add(channel)
        try:
            await channel.prove(
                means.opener, self.whereabouts.path, self.whereabouts.token, means.settings.target_timeout
            )
            self.streams.delivery.heartbeat(channel.lane, self.round_trip)
            means.on_change()
            await channel.wait_for_end()
        finally:
            self._channels.remove(channel)
            if channel.is_attached and not _is_well(link):
                self._interrupted |= self._connections
            self.streams.delivery.announce(next(self._numbers), [each.lane.number for each in self._channels])
            channel.detach()
            means.on_change()

    async def _switch_off_nagle(self, link: Link) -> None:
        """sshd holds back small packets until a connection has had a session. That halves the speed of uploads."""
        with contextlib.suppress(TunnelError):
            session = await self._means.sessions.open_on(link, "exit")
            session.discard(flush=True)

    def _shared_with(self, link: Link) -> int:
        """What to add to a link's count of channels, to count our connections in place of our lanes."""
        lanes = sum(channel.link is link for channel in self._channels)
        return len(self._connections) - lanes if lanes else 0

    def _heard_frame(self) -> None:
        self._heard_at = time.monotonic()
        if not self.has_attached:  # The far end has taken our proof, and no longer depends on its session.
            self.has_attached = True
            self._means.on_change()

    def _give_up(self, why: str) -> None:
        if self._connections:
            log.warning("%s %d open connection(s) are reset.", why, len(self._connections))
        self.end(GatewayError(why))

    def _cut_all(self, error: GatewayError) -> None:
        for connection in list(self._connections):
            connection.cut_off(error)

    def _flush_soon(self) -> None:
        self._loop.call_soon(self.streams.delivery.flush)


def _is_well(link: Link) -> bool:
    return not link.is_dead and not link.is_silent
