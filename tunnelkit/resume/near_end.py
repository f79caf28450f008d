"""The tunnel's side of one far end, which is the process on the gateway that holds resumable connections.

A `NearEnd` tracks those connections, sends heartbeats over the lanes (the SSH channels to the far end), and decides
whether the far end is working, stalled or gone.
"""

import logging
import time
from typing import TYPE_CHECKING

import anyio

from tunnelkit.config.settings import TunnelSettings
from tunnelkit.errors import GatewayError
from tunnelkit.resume.connection import Connection
from tunnelkit.resume.lanes import LaneSet, Whereabouts
from tunnelkit.resume.protocol.frames import BYE, Frame
from tunnelkit.runtime.tasks import Job, TaskScope
from tunnelkit.ssh.link import Link

if TYPE_CHECKING:
    from tunnelkit.resume.resumer import Resumer

log = logging.getLogger(__name__)

STALL = 3.0
"""A far end has stalled if it leaves a heartbeat unanswered for this many seconds while its gateway answers pings."""

_TICK = 0.5
_LONGEST_HEARTBEAT = 5.0
_BUSY_FOR = 5.0
"""For this many seconds after any data, every tick sends a heartbeat, so that a stall is noticed quickly."""
_PARTING = 1.5
"""Seconds to wait for a far end that was dismissed to close its lanes."""


def heartbeat_interval(settings: TunnelSettings) -> float:
    """Return the longest time between two heartbeats."""
    return min(settings.resume_timeout / 4, _LONGEST_HEARTBEAT)


def patience(settings: TunnelSettings) -> float:
    """Return how many seconds either end may hear nothing from the other before it gives up.

    This exceeds `resume_timeout`, because an outage can begin a whole interval after the last heartbeat.
    """
    return settings.resume_timeout + heartbeat_interval(settings)


class NearEnd:
    """Owns the connections that one far end holds, and the lanes to it.

    If the far end stalls, or no link leads to its machine any more, it `is_superseded`: new clients get another far
    end, while its own connections wait for it as in an outage. Once this object `has_ended`, all its connections are
    cut.
    """

    def __init__(self, whereabouts: Whereabouts, first_link: Link, owner: "Resumer") -> None:
        self.whereabouts = whereabouts
        self.hop = first_link.hop
        self.budget = owner.opener.budget
        self.writes = 0
        """How often any connection has written. A connection's window compares this with its own count."""
        self.is_superseded = False
        self.has_ended = False
        self._owner = owner
        self._connections: set[Connection] = set()
        self._interrupted: set[Connection] = set()
        """The connections that were open when a link failed. They count as resumed once a lane answers again."""
        self._asking: Job | None = None
        self._beaten_at = 0.0
        self._asked_at = 0.0
        """When the oldest unanswered heartbeat was sent. If this is before `lanes.heard_at`, all were answered."""
        self._busy_at = 0.0
        self._moved = 0
        self._tasks = TaskScope(owner.on_crash)
        self.lanes = LaneSet(
            whereabouts,
            first_link,
            owner,
            self._tasks,
            count_connections=lambda: len(self._connections),
            on_interruption=lambda: self._interrupted.update(self._connections),
        )
        self._tasks.spawn(self._supervise)
        self._tasks.spawn(self._watch_for_stall)

    @property
    def round_trip(self) -> float:
        """The seconds that a message takes to the gateway and back, on the best link."""
        return self.lanes.round_trip

    def add(self, connection: Connection) -> None:
        """Register a new connection, so that it is cut if the far end is lost, and a closing tunnel waits for it."""
        self.writes += 1  # An open is traffic too, and so brings the next heartbeat forward.
        self._connections.add(connection)
        self._owner.opener.channels.add(connection)

    def remove(self, connection: Connection) -> None:
        """Forget a connection that has ended or moved to another far end."""
        self._connections.discard(connection)
        self._interrupted.discard(connection)
        self._owner.opener.channels.discard(connection)

    def hand_over_to(self, successor: "NearEnd") -> None:
        """Move the connections that have not yet reached their target to a new far end.

        The old far end must already be barred from serving them, or a target could get the same data twice.
        """
        for connection in list(self._connections):
            if connection.eager and not connection.is_open:
                connection.move_to(successor)

    async def dismiss(self, error: GatewayError) -> None:
        """Cut what is open, and tell the far end to go. It first passes on the uploads that it holds.

        This waits a moment for the far end to close its lanes, which shows that it has heard.
        """
        self.is_superseded = True
        try:
            if self.lanes.is_answering and not self.has_ended:
                self._cut_all(error)
                self.lanes.streams.delivery.send(Frame(BYE))
                with anyio.move_on_after(_PARTING):
                    await self._owner.pool.changes.until(lambda: not self.lanes.is_attached)
        finally:
            self.end(error)

    def end(self, error: GatewayError) -> None:
        """Give the far end up without telling it. If it is still running, it goes after `resume_timeout`."""
        if not self.has_ended:
            self.has_ended = self.is_superseded = True
            self._cut_all(error)
            self._tasks.cancel()
            self._owner.changed()

    async def wait_until_ended(self) -> None:
        """Return once the background jobs have finished, which they do after `end` or `dismiss`."""
        await self._tasks.wait()

    async def _supervise(self) -> None:
        """Keep lanes and heartbeats going until the far end is gone, out of reach, or no longer needed."""
        settings, pool, lanes = self._owner.settings, self._owner.pool, self.lanes
        while time.monotonic() - lanes.heard_at < patience(settings):
            lanes.choose_links()
            if lanes.is_refused and not lanes.leads_elsewhere:
                return self._give_up("is gone: it was killed, or the machine has restarted or is another")
            if lanes.is_refused:
                self._supersede("is on a machine that no link leads to")
            self._ask_for_links()
            self._beat()
            if self._interrupted and lanes.is_answering:
                self._owner.resumed += len(self._interrupted)
                log.info("%d open connection(s) carry on.", len(self._interrupted))
                self._interrupted.clear()
            is_replaced = self.is_superseded or (lanes.has_attached and pool.gateway is not self.whereabouts.gateway)
            if is_replaced and not self._connections:
                return await self.dismiss(GatewayError("The tunnel has moved to another far end."))
            with anyio.move_on_after(min(_TICK, heartbeat_interval(settings))):
                await pool.changes.wait()
        self._give_up(f"was out of reach for {settings.resume_timeout:g} s (resume_timeout)")

    async def _watch_for_stall(self) -> None:
        """Notice a far end that is stopped or stuck. Its lanes stay open, and its gateway goes on answering."""
        lanes = self.lanes
        while not self.is_superseded:
            await anyio.sleep(_TICK)
            channel, received = lanes.open_channel, lanes.received
            is_overdue = lanes.heard_at < self._asked_at < time.monotonic() - _TICK
            if channel is None or not lanes.has_attached or not is_overdue:
                continue
            with self._owner.pool.unless_overtaken(channel.link):
                await channel.link.ping()  # The heartbeat, or the lane's greeting, has then reached the gateway.
                await anyio.sleep(STALL if lanes.received == received else 0)
                await channel.link.ping()  # Any answer from the far end would have arrived before this one.
                if lanes.received == received and channel.is_open:
                    self._supersede("has stopped answering, though the gateway answers")

    def _ask_for_links(self) -> None:
        """Make the pool keep a link to this far end's gateway for as long as the far end holds connections.

        Otherwise a tunnel that dials on demand, or that has failed over to another gateway, would not dial it again.
        """
        pool, gateway = self._owner.pool, self.whereabouts.gateway
        if self._connections and self._asking is None:
            self._asking = self._tasks.spawn(pool.stay_with, gateway)
        elif not self._connections and self._asking is not None and pool.gateway is gateway:
            self._asking.cancel()
            self._asking = None

    def _beat(self) -> None:
        """Send heartbeats if they are due: at every tick while data moves, and otherwise at the long interval."""
        now = time.monotonic()
        moved = self.writes + sum(lane.received for lane in self.lanes.streams.delivery.lanes.values())
        if moved != self._moved:
            self._moved = moved
            self._busy_at = now
        interval = heartbeat_interval(self._owner.settings)
        if now - self._beaten_at >= (min(interval, _TICK) if now - self._busy_at < _BUSY_FOR else interval):
            self._beaten_at = now
            if self._asked_at < self.lanes.heard_at:
                self._asked_at = now
            self.lanes.send_heartbeats()

    def _supersede(self, why: str) -> None:
        if not self.is_superseded:
            self.is_superseded = True
            log.warning("The far end on %s %s. New clients get another; open connections wait for it.", self.hop, why)
            self._owner.changed()

    def _give_up(self, why: str) -> None:
        error = GatewayError(f"The far end on {self.hop} {why}.")
        if self._connections:
            log.warning("%s %d open connection(s) are reset.", error, len(self._connections))
        self.end(error)

    def _cut_all(self, error: GatewayError) -> None:
        for connection in list(self._connections):
            connection.cut_off(error)
