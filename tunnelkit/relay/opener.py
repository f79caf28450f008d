"""Opening an upstream: waiting for a link, asking the gateway for a channel, and asking again on the next link."""

import asyncio
import copy
import time
import weakref
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from typing import Protocol, TypedDict, cast

import asyncssh

from tunnelkit.config.settings import TunnelSettings
from tunnelkit.errors import GatewayError, TargetError, TargetReason, TunnelError
from tunnelkit.links.pool import LinkPool
from tunnelkit.model.addresses import Endpoint, Target, is_ip_address
from tunnelkit.model.status import Cause
from tunnelkit.relay import refusals
from tunnelkit.relay.budget import START, Budget
from tunnelkit.relay.channel import Channel
from tunnelkit.relay.counters import Counters
from tunnelkit.relay.upstream import Upstream
from tunnelkit.ssh.link import Link

TARGET_CAUSES: dict[TargetReason, Cause] = {
    "refused": "target_refused",
    "timeout": "target_timeout",
    "prohibited": "target_prohibited",
    "unreachable": "target_unreachable",
}

_LARGE_PACKET = 128 * 1024
_USUAL_PACKET = 32 * 1024
_SMALL_PACKET = 8 * 1024
_FEW = 32
"""While no more channels than this are busy, new ones get large packets."""
_CROWD = 256
"""Beyond this many channels, new channels get small packets."""
_LEAST_PROMPT = 1.0
"""A keepalive that is answered within this time, or half of `target_timeout`, was answered promptly."""
_LAST_CHANCE = 0.1
"""After a prompt answer to a keepalive, a target's answer gets this many more seconds to arrive."""
_USUAL_ANSWER = 0.1
"""Most of the gateway's answers come within this time. Only a slower one pays for watching for a better link."""


class Sizes(TypedDict):
    """asyncssh's arguments for a new channel."""

    window: int
    max_pktsize: int


class LinkDied(GatewayError):
    """The link died before the gateway had answered. The request can be made again on another."""


class LinkOvertaken(LinkDied):
    """The request was given up because its link had fallen silent or been replaced, and another link was answering."""


class UpstreamSource(Protocol):
    """A way to reach targets other than by one SSH channel each. `resume` provides one."""

    async def open(
        self, target: Endpoint, counters: Counters, has_left: Callable[[], bool] | None, eager: bool
    ) -> Upstream:
        """Open an upstream, with the contract of `Opener.reach`."""


@dataclass
class _Suspicion:
    """A target whose opens were unanswered when a link fell silent, and which may have caused the silence.

    sshd does nothing else while it looks up a name, so a burst of opens to a name that hangs would stall the next link
    too. Instead one open is sent, and the others go by its outcome.
    """

    is_settled: bool = False
    failure: TargetError | None = None


@dataclass(slots=True)
class _Order:
    """One client's request for a channel, which may be tried on several links in turn."""

    target: Endpoint
    counters: Counters
    has_left: Callable[[], bool] | None
    deadline: float | None = None
    """When `hold` runs out. This is set when the order first has to wait for a link."""
    suspicion: _Suspicion | None = None
    may_move: bool = True
    """Whether the order may leave a silent link for another. It moves only once, as a slow name silences any link."""


class _Answer:
    """The gateway's answer to one request for a channel. Every new connection has one, so it is kept cheap."""

    __slots__ = ("_changed", "error", "has_come")

    def __init__(self) -> None:
        self.error: Exception | None = None
        self.has_come = False
        self._changed = asyncio.Event()

    async def wait_for(self, request: Callable[[], Awaitable[object]]) -> None:
        try:
            await request()
        except Exception as error:  # `see_through` raises the error again.
            self.error = error
        self.has_come = True
        self._changed.set()

    async def comes_within(self, seconds: float) -> bool:
        if not self.has_come:
            timer = asyncio.get_running_loop().call_later(seconds, self._changed.set)
            try:
                await self._changed.wait()
            finally:
                timer.cancel()
                self._changed.clear()
        return self.has_come


class Opener:
    """Opens a tunnel's upstreams, keeping to `hold`, `target_timeout` and the window budget."""

    def __init__(self, settings: TunnelSettings, pool: LinkPool) -> None:
        self.budget = Budget(settings.window_budget)
        self.channels: set[Upstream] = set()
        """Every upstream that is open."""
        self.detour: UpstreamSource | None = None
        """If this is set, it opens every client's upstream in place of a plain channel."""
        self._settings = settings
        self._pool = pool
        self._suspicions: weakref.WeakValueDictionary[Endpoint, _Suspicion] = weakref.WeakValueDictionary()
        self._replay_turn = asyncio.Lock()

    def hold_deadline(self) -> float:
        """Return the time, on the loop's clock, at which a wait for a link that begins now is given up."""
        return asyncio.get_running_loop().time() + self._settings.hold

    async def open(
        self, target: Endpoint, counters: Counters, has_left: Callable[[], bool] | None = None, eager: bool = False
    ) -> Upstream:
        """Return an upstream to `target`, on this link or a later one. A failure is counted, and raised as TunnelError.

        After any wait, `has_left` is asked whether the client has gone. If it has, this raises ConnectionResetError. An
        `eager` upstream may be returned before its target is reached; a failure then resets it, and is counted then.
        """
        try:
            return await self.reach(target, counters, has_left, eager)
        except TunnelError as error:
            count_failure(counters, target, error)
            raise

    async def reach(
        self, target: Endpoint, counters: Counters, has_left: Callable[[], bool] | None, eager: bool = False
    ) -> Upstream:
        """Do as `open` does, but leave it to the caller to count a failure that is raised."""
        if self.detour is not None:
            return await self.detour.open(target, counters, has_left, eager)
        return await self._open(_Order(target, counters, has_left))

    async def open_on(self, link: Link, target: Endpoint, counters: Counters, may_move: bool = True) -> Channel:
        """Return a channel to `target` on this very link. Raises TargetError or LinkDied, and counts neither."""
        channel = Channel(link, self.budget, counters, self.channels)
        try:
            request = partial(request_channel, channel, target, self.sizes(channel.first_window))
            await self.see_through(channel, request, may_move)
        except TimeoutError:
            raise refusals.timed_out(target, link.hop, self._settings.target_timeout) from None
        except asyncssh.ChannelOpenError as error:
            raise refusals.refusal(error, target, link.hop) from error
        return channel

    def sizes(self, window: int, for_many: bool = False) -> Sizes:
        """Return the sizes for a new channel. Large packets are cheaper, but only a few channels may have them.

        sshd queues a packet from every busy channel in a buffer that it copies whole as it grows. With a thousand large
        packets there, sshd is silent until the keepalives give up. Sizes `for_many` serve all of a listener's
        channels, however many come. Only a lane of `resume` opens with more than START, and lanes are few.
        """
        if window > START or (not for_many and len(self.budget.busy) <= _FEW):
            return Sizes(window=window, max_pktsize=_LARGE_PACKET)
        is_crowded = sum(link.channels for link in self._pool.links) > _CROWD
        return Sizes(window=window, max_pktsize=_SMALL_PACKET if is_crowded else _USUAL_PACKET)

    async def see_through(
        self, channel: Channel, request: Callable[[], Awaitable[object]], may_move: bool = True
    ) -> None:
        """Make asyncssh's `request` for a channel. Raises LinkDied, TimeoutError or ChannelOpenError.

        Cancelling the request would leak the channel and the connection at the target. So the request runs as a task of
        the SSH connection, and a channel that is given up is closed when the gateway's answer comes.
        """
        link = channel.link
        started = time.monotonic()
        answer = _Answer()
        link.connection.create_task(answer.wait_for(request))
        try:
            if not await answer.comes_within(min(_USUAL_ANSWER, self._settings.target_timeout)):
                if may_move:
                    with self._pool.unless_overtaken(link):
                        await self._wait_for_answer(link, answer)
                    if not answer.has_come and not channel.has_opened:
                        raise LinkOvertaken(f"The link to {link.hop} has fallen silent.")
                await self._wait_for_answer(link, answer)
            if link.is_dead:
                raise LinkDied(str(link.error))
            if answer.error is not None:
                raise answer.error
        except BaseException:
            channel.discard()
            raise
        link.note_round_trip(time.monotonic() - started)

    async def _wait_for_answer(self, link: Link, answer: _Answer) -> None:
        timeout = self._settings.target_timeout
        while not await answer.comes_within(timeout):
            # Only a link that answers promptly shows that the delay is the target's.
            asked = time.monotonic()
            await link.ping()
            was_prompt = time.monotonic() - asked < max(_LEAST_PROMPT, timeout / 2)
            if was_prompt and not await answer.comes_within(_LAST_CHANCE + link.round_trip):
                raise TimeoutError

    async def _open(self, order: _Order) -> Channel:
        while True:
            # The suspicion lasts for as long as some order holds it.
            order.suspicion = self._suspicions.get(order.target) if self._suspicions else None
            if order.suspicion is not None and (channel := await self._replay(order, order.suspicion)):
                return channel
            link = await self._link_for(order)
            if self._suspicions and order.target in self._suspicions:  # A suspicion arose during the wait.
                continue
            try:
                return await self.open_on(link, order.target, order.counters, order.may_move)
            except LinkOvertaken:
                if order.target.host and not is_ip_address(order.target.host):
                    order.may_move = False
                    order.suspicion = self._suspicions.setdefault(order.target, _Suspicion())
            except LinkDied:
                if link.fell_silent:
                    order.suspicion = self._suspicions.setdefault(order.target, _Suspicion())

    async def _replay(self, order: _Order, suspicion: _Suspicion) -> Channel | None:
        """Open a channel to a suspect target, one order at a time. Returns None if another order has cleared it."""
        await self._link_for(order)  # This wait is outside the turn, so that `hold` runs for each order at once.
        async with self._replay_turn:
            while not suspicion.is_settled:
                link = await self._link_for(order)
                try:
                    channel = await self.open_on(link, order.target, order.counters, may_move=False)
                except LinkDied:
                    if link.fell_silent:
                        self._settle(order.target, refusals.stalls_gateway(order.target, link.hop))
                except TargetError as error:
                    self._settle(order.target, error)
                else:
                    self._settle(order.target, None)
                    return channel
        if suspicion.failure is not None:
            raise copy.copy(suspicion.failure)
        return None

    def _settle(self, target: Endpoint, failure: TargetError | None) -> None:
        suspicion = self._suspicions.pop(target)
        suspicion.is_settled = True
        suspicion.failure = failure

    async def _link_for(self, order: _Order) -> Link:
        if order.deadline is None and not self._pool.links:
            order.deadline = self.hold_deadline()
        link = await self._pool.acquire(order.deadline or 0)
        has_waited = order.deadline is not None or order.suspicion is not None
        if has_waited and order.has_left is not None and order.has_left():
            raise ConnectionResetError
        return link


def count_failure(counters: Counters, target: Target, error: TunnelError) -> None:
    """Count and report a connection to `target` that could not be opened."""
    if isinstance(error, TargetError):
        counters.failed(TARGET_CAUSES[error.reason], str(error))
    else:
        counters.failed("no_link", f"A connection to {target} was given up. {error}")


async def request_channel(channel: Channel, target: Endpoint, sizes: Sizes) -> None:
    """Ask the gateway to connect `channel` to a port or a socket. Raises asyncssh's ChannelOpenError."""
    connection = channel.link.connection
    if target.path:
        socket_session = cast(asyncssh.SSHUNIXSession[bytes], channel)
        await connection.create_unix_connection(lambda: socket_session, target.path, **sizes)
    else:
        session = cast(asyncssh.SSHTCPSession[bytes], channel)
        await connection.create_connection(lambda: session, target.host, target.port, "127.0.0.1", **sizes)
