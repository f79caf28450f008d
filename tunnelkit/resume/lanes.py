"""Keeping lanes open to one far end, on whatever links its gateway has at the moment.

The far end is the process on the gateway that holds resumable connections, and a lane is an SSH channel to its unix
socket. When sshd refuses to open one, that is the sign that the far end has gone or is on another machine.
"""

import asyncio
import contextlib
import itertools
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING

import anyio

from tunnelkit.errors import TunnelError
from tunnelkit.relay.opener import LinkDied
from tunnelkit.resume.lane_channel import LaneChannel, LaneRefused
from tunnelkit.resume.protocol.frames import SESSION, Frame
from tunnelkit.resume.protocol.streams import Streams
from tunnelkit.runtime.gauge import LEAST_ALLOWANCE
from tunnelkit.runtime.tasks import Job, TaskScope
from tunnelkit.ssh.gateway import Gateway
from tunnelkit.ssh.link import Link

if TYPE_CHECKING:
    from tunnelkit.resume.resumer import Resumer

LANES_PER_LINK = 2
"""sshd lets a channel have only 2 MiB in flight, so one lane alone could not fill a link's TCP connection."""
REFUSAL_PATIENCE = 1.5
"""Seconds for which a link must keep refusing lanes before the far end counts as absent there.

A full backlog refuses a lane just as a missing socket does, and a far end takes a moment to restore a socket that was
removed.
"""

_RETRY = 0.2
_RETRY_ELSEWHERE = 5.0
"""Seconds between tries at a lane on a link that is known to reach another machine. Others wait _RETRY."""
_TWO_WAY_GRACE = 1.5
"""During a download, the receipts for an upload wait behind it, and so may take this many seconds longer.

Without that, each direction would throttle the other. The upload's queue is still kept short, by its link's throttle.
"""
_SOCKET_BUFFER = 4096
"""The far end can always write this many bytes to its socket before its output has to wait in its memory."""


@dataclass(frozen=True)
class Whereabouts:
    """How to reach one far end: its gateway, the path of its socket, and the secret that both ends prove."""

    gateway: Gateway
    path: str
    token: bytes = field(repr=False)


class LaneSet:
    """The `streams` to one far end, and the lanes that carry them. Each lane is kept open by a job of `tasks`.

    Behind a load balancer, links to one gateway may reach different machines. A link that refuses lanes while the far
    end answers on another is known to lead elsewhere, and its refusals say nothing about the far end.

    `count_connections` returns how many connections the far end holds. `on_interruption` is called when a lane is lost
    because its link died or fell silent.
    """

    def __init__(
        self,
        whereabouts: Whereabouts,
        first_link: Link,
        owner: "Resumer",
        tasks: TaskScope,
        count_connections: Callable[[], int],
        on_interruption: Callable[[], None],
    ) -> None:
        self.streams = Streams(asyncio.get_running_loop(), self._on_notice)
        self.round_trip = first_link.round_trip
        self.heard_at = time.monotonic()
        self.received = 0
        """How many bytes the far end has sent, over all lanes."""
        self._whereabouts = whereabouts
        self._first_link = weakref.ref(first_link)
        self._owner = owner
        self._tasks = tasks
        self._count_connections = count_connections
        self._on_interruption = on_interruption
        self._channels: set[LaneChannel] = set()
        self._carriers: dict[Link, list[Job]] = {}
        self._refusing_since: weakref.WeakKeyDictionary[Link, float] = weakref.WeakKeyDictionary()
        self._elsewhere: weakref.WeakSet[Link] = weakref.WeakSet()
        self._numbers = itertools.count(1)
        self._losses = 0
        self._arrived = 0

    @property
    def has_attached(self) -> bool:
        """Whether the far end has ever accepted a lane. From then on it outlives the SSH session that started it."""
        return self.received > 0

    @property
    def is_attached(self) -> bool:
        """Whether some lane has proved the token and is on a link that is alive, though perhaps silent."""
        return any(channel.is_attached and not channel.link.is_dead for channel in self._channels)

    @property
    def is_answering(self) -> bool:
        """Whether some lane is attached over a link that is not silent."""
        return any(channel.is_attached and channel.link.is_answering for channel in self._channels)

    @property
    def open_channel(self) -> LaneChannel | None:
        """A lane, proved or not, that sshd has connected to the far end's socket over a link that is not silent."""
        return next((channel for channel in self._channels if channel.is_open and channel.link.is_answering), None)

    @property
    def is_refused(self) -> bool:
        """Whether every link that could carry lanes refuses them."""
        links = self._usable_links()
        return bool(links) and not self.is_answering and all(map(self._refuses, links))

    @property
    def leads_elsewhere(self) -> bool:
        """Whether every link that could carry lanes is known to reach another machine."""
        return all(link in self._elsewhere for link in self._usable_links())

    @property
    def mark(self) -> tuple[int, int]:
        """A snapshot of the lanes' losses and traffic, to give to `is_quiet_since` later."""
        return self._losses, self.received

    def is_quiet_since(self, mark: tuple[int, int]) -> bool:
        """Whether everything that the far end has sent since `mark` must have arrived.

        That is so if no lane was lost, and the far end sent too little for any of it to be stuck in its own memory.
        """
        return mark[0] == self._losses and self.received - mark[1] < _SOCKET_BUFFER

    def choose_links(self) -> None:
        """Open lanes on the links that answer, preferring those that are not retired.

        Lanes on other links are closed only once a new lane works, because a silent link may yet answer.
        """
        usable = self._usable_links()
        best = [link for link in usable if not link.is_retired] or usable
        for link in best:
            if link not in self._carriers:
                self._carriers[link] = [self._tasks.spawn(self._carry, link) for _ in range(LANES_PER_LINK)]
                if link is not self._first_link():
                    self._tasks.spawn(self._switch_off_nagle, link)
            if self._refuses(link) and self.is_answering:
                self._elsewhere.add(link)
        has_better = any(channel.is_attached and channel.link in best for channel in self._channels)
        for link in list(self._carriers):
            if link.is_dead or (has_better and link not in best):
                for job in self._carriers.pop(link):
                    job.cancel()
        self.round_trip = min((link.round_trip for link in best), default=self.round_trip)

    def send_heartbeats(self) -> None:
        """Ask the far end for a receipt on each lane whose link is not silent, and note whether it is sending much."""
        delivery = self.streams.delivery
        delivery.horizon.grace = _TWO_WAY_GRACE if delivery.arrived - self._arrived > LEAST_ALLOWANCE else 0
        self._arrived = delivery.arrived
        for channel in self._channels:
            if channel.is_attached and not channel.link.is_silent:
                delivery.heartbeat(channel.lane, self.round_trip)

    def _usable_links(self) -> list[Link]:
        return [link for link in self._owner.pool.links_to(self._whereabouts.gateway) if link.is_answering]

    def _refuses(self, link: Link) -> bool:
        """Whether a link has refused lanes for long enough to be believed. At the start, one refusal is enough."""
        since = self._refusing_since.get(link)
        return since is not None and time.monotonic() - since >= (REFUSAL_PATIENCE if self.has_attached else 0)

    async def _carry(self, link: Link) -> None:
        """Keep one lane on this link, for as long as the link lives."""
        while not link.is_dead:
            try:
                await self._run_lane(link)
            except LaneRefused:
                self._refusing_since.setdefault(link, time.monotonic())
                self._owner.changed()
            except (LinkDied, TimeoutError):
                pass
            await anyio.sleep(_RETRY_ELSEWHERE if link in self._elsewhere else _RETRY)

    async def _run_lane(self, link: Link) -> None:
        """Open one lane and use it until it ends. Then tell the far end which lanes are left."""
        owner = self._owner
        channel = LaneChannel(link, next(self._numbers), self.streams, self._heard)
        self._channels.add(channel)
        try:
            await channel.prove(
                owner.opener, self._whereabouts.path, self._whereabouts.token, owner.settings.target_timeout
            )
            self._refusing_since.pop(link, None)
            self._elsewhere.discard(link)
            link.count_shared = partial(self._shared_with, link)
            self.streams.delivery.heartbeat(channel.lane, self.round_trip)
            owner.changed()
            await channel.wait_for_end()
        finally:
            self._channels.remove(channel)
            if channel.is_attached:
                self._losses += 1
                self.streams.delivery.announce(next(self._numbers), [each.lane.number for each in self._channels])
                if not link.is_answering:
                    self._on_interruption()
            channel.detach()
            owner.changed()

    async def _switch_off_nagle(self, link: Link) -> None:
        """Run an empty command on a link, because sshd turns off Nagle's algorithm only once a session is opened.

        Until then it holds back small packets, which halves the speed of uploads.
        """
        with contextlib.suppress(TunnelError):
            session = await self._owner.sessions.open_on(link, "exit")
            session.discard(flush=True)

    def _shared_with(self, link: Link) -> int:
        """Return what to add to a link's count of channels, so that its status counts connections and not lanes."""
        lanes = sum(channel.link is link for channel in self._channels)
        return self._count_connections() - lanes if lanes else 0

    def _heard(self, size: int) -> None:
        self.heard_at = time.monotonic()
        self.received += size
        if self.received == size:  # These are the first bytes, so `has_attached` has become true.
            self._owner.changed()

    def _on_notice(self, frame: Frame) -> None:
        for channel in self._channels:
            if frame.kind == SESSION and channel.lane.number == frame.number:
                self._owner.note_session(channel.link, frame.payload)
