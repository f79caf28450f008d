"""What all of a tunnel's forwards share: the way to a channel, the limits, failure reports and shutdown."""

import asyncio
import logging
import socket
import time
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

import asyncssh

from tunnelkit.config.addresses import Endpoint
from tunnelkit.config.secrets import printable
from tunnelkit.config.settings import Settings
from tunnelkit.errors import GatewayError, TargetError, TunnelError
from tunnelkit.events import Event, EventKind
from tunnelkit.forward import sockets
from tunnelkit.forward.channel import Channel
from tunnelkit.forward.counters import Counters
from tunnelkit.forward.relay import Relay
from tunnelkit.forward.window import FLOOR, Budget
from tunnelkit.ssh.link import Link
from tunnelkit.ssh.supervisor import Supervisor

log = logging.getLogger(__name__)

READ_SIZE = 256 * 1024
FLUSH_PATIENCE = 1.5
"""At shutdown, how long to wait while nothing moves."""
_CONTROL_BYTES = 4096  # less than this left over is taken for our own closing messages
_CROWD = 256
_TICK = 0.02
_POLL_INTERVAL = 0.5
_LOG_INTERVAL = 5.0


class Hub:
    def __init__(self, settings: Settings, supervisor: Supervisor, emit: Callable[[Event], None]) -> None:
        self.settings, self.supervisor, self._emit = settings, supervisor, emit
        self.budget = Budget(settings.window_budget)
        # Freeing one large block makes glibc keep its heap, which it would else shrink and regrow for every batch.
        bytes(4 << 20)
        self.read_buffer = memoryview(bytearray(READ_SIZE))
        self.relays: set[Relay] = set()
        self.channels: set[Channel] = set()
        self.watched: set[Relay] = set()
        self.tasks: set[asyncio.Task[Any]] = set()
        self.on_room: dict[Callable[[], None], None] = {}
        """Listeners that wait for the number of relays to fall below `max_connections`."""
        self.last_failure: tuple[float, str] | None = None
        self._poller: asyncio.TimerHandle | None = None
        self._logged: dict[tuple[str | None, str], tuple[float, int]] = {}

    def spawn(self, work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        """A task that ends with the tunnel at the latest."""
        task = asyncio.create_task(work)
        self.tasks.add(task)
        task.add_done_callback(self._reap)
        return task

    def serve(self, sock: socket.socket, counters: Counters, opener: Callable[[Relay], Awaitable[Channel]]) -> Relay:
        """Relay a socket to the channel that `opener` gets for it. Whatever goes wrong resets this client alone."""
        relay = Relay(self, sock, counters)
        relay.opening = self.spawn(self._join(relay, opener))
        relay.opening.add_done_callback(relay.opened)
        return relay

    def forget(self, relay: Relay) -> None:
        if relay in self.relays:
            self.relays.remove(relay)
            self.watched.discard(relay)
            relay.counters.connections -= 1
            waiting, self.on_room = self.on_room, {}
            for resume in waiting:
                resume()

    def watch(self, relay: Relay) -> None:
        """Poll a relay whose client is not being read. There is no timer while there is none."""
        self.watched.add(relay)
        self._poller = self._poller or asyncio.get_running_loop().call_later(_POLL_INTERVAL, self._poll)

    def report(self, counters: Counters, cause: str, message: str, kind: EventKind | None = "target_error") -> None:
        """Count a failed connection and tell of it. The log gets one line in a while for each forward and cause."""
        now, key = time.monotonic(), (counters.name, cause)
        counters.errors[cause] += 1
        self.last_failure = now, message
        last, skipped = self._logged.get(key, (-_LOG_INTERVAL, 0))
        if now - last < _LOG_INTERVAL:
            self._logged[key] = last, skipped + 1
        else:
            self._logged[key] = now, 0
            log.warning("%s%s", message, f" ({skipped} more like it were not logged.)" if skipped else "")
        if kind is not None:
            self._emit(Event(kind, message, counters.name))

    def hold_deadline(self) -> float:
        """When, on the loop's clock, a wait for a link that begins now is given up."""
        return asyncio.get_running_loop().time() + self.settings.hold

    def opening_sizes(self, window: int) -> dict[str, Any]:
        """asyncssh's arguments for a new channel's window and its largest packet.

        Large packets are cheaper, but only a few channels may have them. sshd queues one from every busy channel in a
        buffer that it copies whole as it grows: with a thousand of 128 KiB, it is silent until the keepalives give up.
        """
        crowded = len(self.channels) + len(self.tasks) > _CROWD
        return {"window": window, "max_pktsize": (128 if window > 2 * FLOOR else 8 if crowded else 32) * 1024}

    async def connect(self, target: Endpoint, counters: Counters, client: socket.socket | None = None) -> Channel:
        """A channel to `target`, on this link or a later one. Failures are reported, and raised as TunnelError."""
        deadline = None
        try:
            while True:
                link = self.supervisor.link
                if link is None or link.is_dead:
                    deadline = deadline or self.hold_deadline()
                    link = await self.supervisor.wait_for_link(deadline)
                    if client is not None and sockets.was_reset(client):
                        raise ConnectionResetError
                channel = await self.connect_on(link, target, counters)
                if channel is not None:
                    return channel
        except TargetError as error:
            self.report(counters, f"target_{error.reason}", str(error))
            raise
        except TunnelError as error:
            self.report(counters, "no_link", f"A connection to {target} was given up. {error}", None)
            raise

    async def connect_on(self, link: Link, target: Endpoint, counters: Counters) -> Channel | None:
        """A channel to `target`, or None if the link died first. Raises TargetError."""
        channel = Channel(link, self.budget, counters, self.channels)
        session: Any = channel
        sizes = self.opening_sizes(channel.first_window)
        request: Coroutine[Any, Any, object]
        if target.path:
            request = link.connection.create_unix_connection(lambda: session, target.path, **sizes)
        else:
            request = link.connection.create_connection(lambda: session, target.host, target.port, "127.0.0.1", **sizes)
        try:
            await self.open_channel(channel, request)
        except GatewayError:
            return None
        except TimeoutError:
            raise TargetError(
                f"Connecting to target {target} from {link.hop} timed out after {self.settings.target_timeout:g} s. "
                "The link is fine: check the target's address, and any firewall between the two.",
                "timeout",
            ) from None
        except asyncssh.ChannelOpenError as error:
            raise _target_error(error, target, link) from error
        return channel

    async def open_channel(self, channel: Channel, request: Coroutine[Any, Any, object]) -> None:
        """See asyncssh's `request` through. Raises GatewayError, TimeoutError or ChannelOpenError.

        The request itself is never cancelled, as that leaks the channel and the connection at the target.
        """
        link, started = channel.link, time.monotonic()
        task = self.spawn(request)
        try:
            while not (await asyncio.wait([task], timeout=self.settings.target_timeout))[0]:
                # Only a link that answers promptly shows that the delay is the target's.
                asked = time.monotonic()
                await link.ping()
                answered_promptly = time.monotonic() - asked < max(1, self.settings.target_timeout / 2)
                if not (await asyncio.wait([task], timeout=0.1 + link.round_trip))[0] and answered_promptly:
                    raise TimeoutError
            if link.is_dead:
                raise link.error
            task.result()
        except BaseException:
            channel.discard()
            raise
        link.note_round_trip(time.monotonic() - started)

    async def drain(self, seconds: float) -> None:
        """Give open relays and streams time to end by themselves."""
        deadline = time.monotonic() + seconds
        while (self.relays or self.channels) and time.monotonic() < deadline:
            await asyncio.sleep(_TICK)

    async def flush(self, seconds: float, only: Counters | None = None) -> None:
        """Pass on what was received and close the channels, of one forward or all. Gives up if nothing moves."""
        moved_at, before = time.monotonic(), None
        deadline = moved_at + seconds
        while True:
            link = self.supervisor.link
            relays = [r for r in self.relays if only in (None, r.counters) and (link or not r.opening)]
            channels = [channel for channel in self.channels if only in (None, channel.counters)]
            if not relays and not channels:
                return
            for relay in relays:
                relay.wind_down()
            # On a slow link an upload spends its time in the kernel, and then in sshd, which tells as it drains.
            unsent = sum(channel.ssh.get_write_buffer_size() for channel in channels) + (_unsent(link) if link else 0)
            moved = unsent, link and link.wire.received, [relay.undelivered for relay in relays]
            if moved != before:
                moved_at, before = time.monotonic(), moved
            if time.monotonic() > min(deadline, moved_at + FLUSH_PATIENCE):
                if unsent > _CONTROL_BYTES:
                    log.warning(
                        "Closing with an upload unfinished: the target is not reading, or `drain` is too short."
                    )
                return
            await asyncio.sleep(_TICK)

    def reset(self, only: Counters | None = None) -> None:
        for relay in [relay for relay in self.relays if only in (None, relay.counters)]:
            relay.reset()

    def close(self) -> None:
        self.reset()
        for task in self.tasks:
            task.cancel()
        if self._poller is not None:
            self._poller.cancel()

    async def _join(self, relay: Relay, opener: Callable[[Relay], Awaitable[Channel]]) -> None:
        try:
            channel = await opener(relay)
            if sockets.was_reset(relay.sock):
                channel.discard()
            else:
                await relay.join(channel)
        except (TunnelError, OSError):
            pass  # reported where it was raised, or the client's own doing
        except Exception:
            log.exception("A connection could not be relayed.")

    def _reap(self, task: asyncio.Task[Any]) -> None:
        self.tasks.discard(task)
        if not task.cancelled():
            task.exception()  # an abandoned request may fail with nobody waiting

    def _poll(self) -> None:
        for relay in list(self.watched):
            relay.poll()
        self._poller = asyncio.get_running_loop().call_later(_POLL_INTERVAL, self._poll) if self.watched else None


def _unsent(link: Link) -> int:
    sock = None if link.is_dead else link.wire.get_extra_info("socket")
    return link.wire.get_write_buffer_size() + sockets.unsent(sock) if sock else 0


def _target_error(error: asyncssh.ChannelOpenError, target: Endpoint, link: Link) -> TargetError:
    said, gateway = printable(error.reason, 200) or "no reason given", link.hop
    if error.code in (asyncssh.OPEN_ADMINISTRATIVELY_PROHIBITED, asyncssh.OPEN_UNKNOWN_CHANNEL_TYPE):
        option = "AllowStreamLocalForwarding" if target.path else "AllowTcpForwarding and PermitOpen"
        return TargetError(
            f"Forwarding to {target} is prohibited by {gateway}. "
            f"Its owner can allow it: see {option} in sshd_config, and the key's options in authorized_keys.",
            "prohibited",
        )
    if target.path:
        return TargetError(
            f"The {gateway} refused to open the socket {target}. It does not say why: the socket may be missing, "
            f"closed to {gateway.config.user}, or prohibited by AllowStreamLocalForwarding, AllowTcpForwarding "
            "or PermitOpen in sshd_config.",
            "refused",
        )
    if "refused" in said.lower():
        return TargetError(
            f"The target {target} refused the connection from {gateway}. Check that it is running, on that port.",
            "refused",
        )
    return TargetError(
        f"The {gateway} cannot reach the target {target}: {said}. Check the name and port as the gateway sees them.",
        "timeout" if "timed out" in said.lower() else "unreachable",
    )
