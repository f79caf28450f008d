"""What every kind of forward has: a place where it listens, its clients, and any set-up that it needs on a link."""

import asyncio
import logging
import socket
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from tunnelkit.config.settings import TunnelSettings
from tunnelkit.errors import TunnelError
from tunnelkit.forward.admission import Admission
from tunnelkit.forward.binding import SocketRules
from tunnelkit.forward.instances import Instances
from tunnelkit.model.addresses import ForwardSpec, Service
from tunnelkit.model.status import ForwardStatus
from tunnelkit.relay.counters import Counters, Report, totals
from tunnelkit.relay.opener import LinkDied, Opener
from tunnelkit.relay.relay import Relay, RelayCommons
from tunnelkit.relay.upstream import Upstream
from tunnelkit.runtime import sockets
from tunnelkit.runtime.tasks import Job, TaskScope
from tunnelkit.ssh.link import Link

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Resources:
    """The parts of a tunnel that each of its forwards uses."""

    settings: TunnelSettings
    current_settings: Callable[[], TunnelSettings]
    """Returns the settings as the latest reload has left them. `settings` stays as it was at the start."""
    opener: Opener
    admission: Admission
    commons: RelayCommons
    tasks: TaskScope
    report: Report
    follow: Callable[[Service], Awaitable[Instances]]
    """Returns a service's instances, which are kept up to date for as long as anybody holds them."""
    socket_rules: Callable[[], SocketRules]


class BaseForward(ABC):
    """A listener and the relays of its clients. Whatever goes wrong for one client resets that client alone."""

    is_listed = True
    """Whether the tunnel's status shows the forward."""

    def __init__(self, spec: ForwardSpec, resources: Resources) -> None:
        self.spec = spec
        self.name = spec.name
        self.listening_on = spec.listen
        """The address that was bound, which may be a wildcard. For a reverse forward it is on the gateway."""
        self.counters = Counters(spec.name, resources.report)
        self.relays: set[Relay] = set()
        self.problem: TunnelError | None = None
        """Why the latest set-up failed."""
        self.failed_set_ups = 0
        self.is_lent = False
        """Whether the forward was added for another process, and lasts only while that process stays attached."""
        self._resources = resources
        self._joining: dict[Relay, Job] = {}
        self._link: Link | None = None
        self._setting_up = asyncio.Lock()

    @property
    def is_set_up(self) -> bool:
        """Whether the forward needs no set-up, or has had it on a link that is still in use."""
        link = self._link
        return not self.needs_set_up or (link is not None and not link.is_dead and not link.is_retired)

    @property
    @abstractmethod
    def needs_set_up(self) -> bool:
        """Whether anything has to be done on a link before the forward is ready."""

    @abstractmethod
    async def bind(self, remembered_port: int) -> None:
        """Take what the forward needs on this machine, preferring `remembered_port`. Raises ListenError."""

    @abstractmethod
    def stop_listening(self, serve_waiting: bool = False) -> None:
        """Take no more clients. With `serve_waiting`, those already in the backlog are still taken."""

    @abstractmethod
    async def listen_again(self) -> None:
        """Undo `stop_listening`. Raises ListenError."""

    @abstractmethod
    async def wait_until_free(self) -> None:
        """After `stop_listening`, return once another forward can listen in this one's place."""

    @abstractmethod
    async def _set_up_on(self, link: Link) -> None:
        """Do the set-up for this kind of forward. Raises TunnelError."""

    async def set_up(self, link: Link) -> None:
        """Set the forward up on this link, unless it `is_set_up`. Raises TunnelError, or returns if the link dies."""
        async with self._setting_up:
            if self.is_set_up:
                return
            try:
                await self._set_up_on(link)
            except LinkDied:
                return
            except TunnelError as error:
                self.problem = error
                self.failed_set_ups += 1
                raise
            self._link = link
            self.problem = None

    def status(self) -> ForwardStatus:
        bound = self.listening_on
        place = bound if bound.path else bound.diallable
        return ForwardStatus(
            name=self.name,
            target=str(self.spec.target) if self.spec.target else None,
            host=None if place.path else place.host,
            port=None if place.path else place.port,
            address=str(place),
            listen=str(bound if bound.host else place),
            kind=self.spec.kind,
            **totals([self.counters]),
        )

    def reset_clients(self) -> None:
        """Reset every client that is still there, including those that are waiting for a link."""
        for relay in list(self.relays):
            if not relay.is_ending:
                self.counters.failed("closed")
                self.relays.remove(relay)
                if relay in self._joining:
                    self._joining[relay].cancel()
                else:
                    relay.abandon()

    def _serve(self, sock: socket.socket, open_upstream: Callable[[socket.socket], Awaitable[Upstream]]) -> Relay:
        """Relay a socket to the upstream that is opened for it. The relay takes over the caller's admission slot."""
        relay = Relay(sock, self._resources.commons, self.counters, self._forget, self.spec.kind == "reverse")
        self._resources.admission.note_descriptor(sock.fileno())
        self.relays.add(relay)
        self.counters.opened()
        self._joining[relay] = self._resources.tasks.spawn(self._join, relay, open_upstream)
        return relay

    async def _join(self, relay: Relay, open_upstream: Callable[[socket.socket], Awaitable[Upstream]]) -> None:
        has_joined = False
        try:
            upstream = await open_upstream(relay.sock)
            if sockets.was_reset(relay.sock):
                upstream.discard()
            else:
                await relay.join(upstream)
                has_joined = relay in self.relays  # `reset_clients` may have come too late to cancel this job.
        except (TunnelError, OSError):
            pass  # The failure was counted where it was raised, or is the client's own doing.
        except Exception:
            log.exception("A connection could not be relayed. This is a bug in tunnelkit: please report it.")
            self.counters.failed("internal")
        finally:
            del self._joining[relay]
            if not has_joined:
                relay.abandon()

    def _forget(self, relay: Relay) -> None:
        self.relays.discard(relay)
        self.counters.connections -= 1
        self._resources.admission.release()
