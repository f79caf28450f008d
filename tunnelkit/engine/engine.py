"""The engine behind every tunnel. `control/` and `named/` drive it; programs never see it."""

import asyncio
import contextlib
import copy
import logging
import os
from collections.abc import Awaitable, Callable, Sequence
from typing import TYPE_CHECKING, TypeVar

import anyio
import anyio.lowlevel

from tunnelkit.config.plan import Plan
from tunnelkit.engine.change import ForwardChange
from tunnelkit.engine.destination import with_destination
from tunnelkit.engine.ending import GRACE, Ending, settle
from tunnelkit.engine.forwards import ForwardSet
from tunnelkit.engine.gateways import GatewaySet, first_retries
from tunnelkit.engine.idleness import Idleness
from tunnelkit.engine.lifecycle import Lifecycle, Phase
from tunnelkit.engine.reporter import Reporter
from tunnelkit.engine.services import Services
from tunnelkit.engine.summaries import summary
from tunnelkit.errors import (
    GatewayError,
    ListenError,
    TunnelError,
    UndeliveredError,
    our_bug,
    tunnel_closed,
    tunnel_forked,
)
from tunnelkit.forward.admission import Admission
from tunnelkit.forward.base import BaseForward, Resources
from tunnelkit.forward.binding import SocketRules
from tunnelkit.links.keeper import LinkChange
from tunnelkit.links.pool import LinkPool
from tunnelkit.model.addresses import ForwardSpec, Service, Target
from tunnelkit.model.events import EventHandler, PromptHandler
from tunnelkit.model.ports import KnownPort, inherited
from tunnelkit.model.status import State, Status
from tunnelkit.relay.counters import Counters, Totals, totals
from tunnelkit.relay.opener import Opener
from tunnelkit.relay.relay import RelayCommons
from tunnelkit.relay.remote import RemoteStream
from tunnelkit.relay.sessions import Sessions
from tunnelkit.relay.stream import Stream, StreamSet
from tunnelkit.relay.upstream import Upstream
from tunnelkit.runtime.fork import Owner, keep_loop_from_forks
from tunnelkit.runtime.tasks import Arguments, Notifier, TaskScope
from tunnelkit.runtime.threads import in_thread
from tunnelkit.ssh.carrier import Trace
from tunnelkit.ssh.chain import Hop, plan_chains
from tunnelkit.ssh.config_forwards import forwards_of
from tunnelkit.ssh.dial import log_step
from tunnelkit.ssh.gateway import Gateway
from tunnelkit.ssh.ssh_config.host_config import HostConfig

if TYPE_CHECKING:
    from tunnelkit.resume.resumer import Resumer

log = logging.getLogger(__name__)

Remote = TypeVar("Remote", bound=RemoteStream)

ON_DEMAND_IDLE_TIMEOUT = 300.0


class Engine:
    """Owns one tunnel: its links, forwards, streams and tasks. Use it only from the loop that it was made on.

    A forward that cannot be set up at the start fails the tunnel, unless it is `patient`. Later it is always retried.
    """

    def __init__(
        self,
        plan: Plan,
        on_event: EventHandler | None = None,
        on_prompt: PromptHandler | None = None,
        *,
        patient: bool = False,
    ) -> None:
        settings = plan.settings
        self.plan = plan
        self.lifecycle = Lifecycle()
        self.reporter = Reporter(on_event, self.crash)
        self.tasks = TaskScope(self.crash)
        self.pool = LinkPool(self.tasks, self._announce, settings.on_demand, settings.links)
        self.opener = Opener(settings, self.pool)
        self.admission = Admission(settings.max_connections)
        self._commons = RelayCommons()
        report = self.reporter.connection_failed
        self._services = Services(settings, self.opener, self.pool, self.tasks)
        self.resources = Resources(
            settings,
            lambda: self.plan.settings,
            self.opener,
            self.admission,
            self._commons,
            self.tasks,
            report,
            self._services.follow,
            self._socket_rules,
        )
        self._changes = Notifier()
        self.forwards = ForwardSet(self.resources, self.pool, self._changes)
        self._streams = StreamSet(Counters(report=report))
        self._sessions = Sessions(self.opener, self.pool, self._streams)
        self._idleness = Idleness(self._totals, self.opener.channels)
        self.gateways = GatewaySet(self.reporter, on_prompt, self.crash)
        self._patient = patient
        self._chains: list[list[Hop]] = []
        self.reloading = asyncio.Lock()
        """Held during a reload, which compares the running forwards with a plan and must not meet another."""
        self._resumer: Resumer | None = None
        if settings.resume:
            from tunnelkit.resume import resumer  # Other tunnels start sooner without it.

            self._resumer = resumer.Resumer(
                settings, self.pool, self.opener, self._sessions, self._changes.notify, self.crash
            )
            self.opener.detour = self._resumer
            self.forwards.free_ports = self._resumer.end_lost_sessions
        self._closer = TaskScope(self.crash)
        """The scope of `close_in_background`. Closing waits for all of `tasks`, so it cannot be one of them."""
        self._owner = Owner()

    @property
    def state(self) -> State:
        return self.lifecycle.state(self.pool.state)

    async def resolve(self) -> list[list[Hop]]:
        """Return the hops to each gateway, and fill in `plan.resolved`. Raises SettingsError or GatewayError.

        ssh_config is read only at the first call, because its `Match exec` commands may have effects.
        """
        if not self._chains:
            self._chains = await in_thread(plan_chains, self.plan)
            self.plan = with_destination(self.plan, self._chains)
        return self._chains

    async def start(self, remembered: Sequence[KnownPort] = (), trace: Trace = log_step) -> None:
        """Bind, connect and wait until ready, or raise having released everything.

        `remembered` has the ports that forwards may inherit. `trace` is told of each step of each dial.
        """
        self._check_open()
        self.lifecycle.enter(Phase.STARTING)
        keep_loop_from_forks()
        try:
            chains = await self.resolve()
            config = chains[0][-1].config
            for keyword in config.ignored:
                log.warning("%s (%s) has no effect in tunnelkit.", keyword, config.origins[keyword.lower()])
            await self._bind_all(config, remembered)
            gateways = await self.gateways.prepare(self.plan, chains, trace)
            self._check_open()
            if not self.plan.settings.on_demand:
                self._announce(LinkChange(f"Connecting to {' or '.join(map(str, gateways))}."))
            retries = first_retries(self.plan, gateways[0])
            self._keep(self._keep_links, gateways, retries)
            self._keep(self.forwards.keep_set_up, lambda: self._is_starting() and not self._patient, retries)
            if self._resumer is not None:
                self._keep(self._resumer.run, self._is_starting)
            await self.wait_ready()
        except BaseException as error:
            if isinstance(error, TunnelError):
                self.fail(error)
            await self._release()
            raise
        self.lifecycle.enter(Phase.RUNNING)
        self.tasks.spawn(self._hang_up_when_idle if self.plan.settings.on_demand else self._close_when_idle)

    async def add(self, *specs: ForwardSpec, remembered: Sequence[KnownPort] = ()) -> list[BaseForward]:
        """Add forwards and set them up. If this raises or is cancelled, none of them was added."""
        self._check_open()
        with ForwardChange(self.forwards, [], specs, remembered) as change:
            await change.prepare()
            return await change.commit()

    async def remove(self, *forwards: BaseForward) -> None:
        """Close some forwards, as `close` does all. The others are untouched. Raises UndeliveredError."""
        if not self._owner.was_forked:
            await self.forwards.remove(forwards, self.plan.settings.drain)

    async def settle(self, since: float) -> None:
        """Wait up to `drain` for the uploads of clients that came after `since`, by `time.monotonic`, and have closed.

        This closes nothing. It is for a command that borrowed the tunnel, and has ended. Raises UndeliveredError.
        """
        await settle(list(self.forwards), self.opener, self.pool, since, self.plan.settings.drain)

    def borrow(self) -> contextlib.AbstractContextManager[None]:
        """Return a block within which the tunnel counts as in use, even with no connection."""
        return self._idleness.borrowed()

    async def probe(self, target: Target) -> None:
        """Open and close one connection to a target, which no counter shows. Raises TunnelError."""
        link = await self.pool.acquire(self.opener.hold_deadline())
        if isinstance(target, Service):
            instances = await self._services.follow(target)
            return await instances.check(link)
        channel = await self.opener.open_on(link, target, Counters())
        channel.discard()

    async def connect(self, target: Target) -> Stream:
        """Return a stream to a target, which the caller closes. Raises TunnelError."""
        return Stream(await self.open_upstream(target, self._streams.counters), self._streams)

    async def open_upstream(self, target: Target, counters: Counters) -> Upstream:
        """Reach a target as a client of a forward would. The caller owns the result. Raises TunnelError."""
        self._check_open()
        if isinstance(target, Service):
            instances = await self._services.follow_and_keep(target)
            return await instances.open(counters)
        return await self.opener.open(target, counters)

    async def open_remote(self, command: str | Sequence[str], kind: type[Remote], with_agent: bool = True) -> Remote:
        """Start a command on the gateway, and give it as that `kind` of stream."""
        self._check_open()
        return kind(await self._sessions.open(command, with_agent), self._streams)

    def status(self, *, public: bool = False) -> Status:
        """Return the status. A `public` one is for the health port: it quotes no server and no other program."""
        self._check_not_forked()
        reason = self._why_not_ready(public)
        return Status(
            name=self.plan.name,
            gateway=self.plan.shown_gateway,
            pid=os.getpid(),
            state=self.state,
            forwards=[forward.status() for forward in self.forwards if forward.is_listed],
            ready=reason is None,
            reason=reason,
            down_since=self.reporter.down_since,
            reconnects=self.pool.keeper.reconnects,
            links=self.pool.statuses(),
            failovers=self.pool.keeper.failovers,
            resumed=self._resumer.resumed if self._resumer else 0,
            file=self.plan.project,
            **self._totals(),
        )

    async def wait_ready(self) -> None:
        """Return once the tunnel is ready. Raises TunnelError if it fails or closes instead."""
        while self._why_not_ready() is not None:
            self._raise_any_failure()
            self._check_open()
            await self._changes.wait()

    async def wait(self) -> None:
        """Wait until the tunnel is closed. Raises the cause if it fails instead, and UndeliveredError like `close`."""
        self._check_not_forked()
        await self._changes.until(lambda: self.state in ("closed", "failed"))
        self._raise_any_failure()
        await self._until_closed()

    def fail(self, error: TunnelError) -> None:
        """Give up for good, keeping the ports. Only the first failure counts, and none once the tunnel is closing."""
        if self.lifecycle.can_enter(Phase.FAILED):
            self.lifecycle.fail(error)
            self.pool.stop(error)
            self.tasks.spawn(self._hang_up, GatewayError(str(error)))
            self._announce(LinkChange(str(error)))

    def crash(self, error: Exception) -> None:
        """Fail because of a bug in background work. A tunnel that is already closing reports a loss instead."""
        self.fail(bug := our_bug(error))
        if self.lifecycle.failure is None:
            self.lifecycle.loss = UndeliveredError(f"Uploads may have been cut off as the tunnel closed. {bug}")

    async def close(self, *, drain: bool = False) -> None:
        """Stop listening, deliver what clients have sent, and release everything.

        With `drain`, open connections first get the `drain` setting's time to finish. If cancelled, this releases
        everything at once. It raises UndeliveredError, after releasing, if an upload was cut off; but it does nothing
        if the tunnel is closed already, or in a forked child.
        """
        if self._owner.was_forked or self.lifecycle.phase is Phase.CLOSED:
            return
        if not self.lifecycle.is_ending:
            self.lifecycle.enter(Phase.CLOSING)
            self.forwards.stop_listening(serve_waiting=True)
            ending = Ending(list(self.forwards), self.opener, self.pool, self._streams)
            try:
                await ending.run(self.plan.settings.drain, wait_for_clients=drain)
            finally:
                self.lifecycle.loss = ending.loss or self.lifecycle.loss
                await self._release()
        await self._until_closed()

    async def close_in_background(self, *, drain: bool = False) -> None:
        """As `close`, but the closing goes on in its own time if this call is cancelled."""

        async def close() -> None:
            with contextlib.suppress(UndeliveredError):  # The lifecycle keeps it for whoever is waiting.
                await self.close(drain=drain)

        if self.lifecycle.phase is not Phase.CLOSED:
            self._closer.spawn(close)
            await self._until_closed()

    async def _until_closed(self) -> None:
        await self._changes.until(lambda: self.lifecycle.phase is Phase.CLOSED)
        if self.lifecycle.loss is not None:
            raise copy.copy(self.lifecycle.loss)

    async def _bind_all(self, config: HostConfig, remembered: Sequence[KnownPort]) -> None:
        specs = self.plan.with_changes(forwards_of(self.plan, config))
        ports = {name: known.port for name, known in inherited(specs, remembered).items()}
        as_ssh = self.plan.as_ssh
        if as_ssh is not None and not config.exit_on_forward_failure:
            # ssh goes on without those that fail. So do we, for as long as something is left to go on for.
            self.forwards.dispensable = len(specs) if as_ssh.command else len(specs) - 1
        for spec in specs:
            try:
                self.forwards.admit(await self.forwards.make(spec, ports.get(spec.name, 0)))
            except ListenError as error:
                self.forwards.do_without(error)

    def _socket_rules(self) -> SocketRules:
        """Only an ssh line takes a path from a running program, whose clients would then reach another target."""
        config = self._chains[0][-1].config
        replaces_live = config.stream_local_bind_unlink and self.plan.as_ssh is not None
        return SocketRules(0o777 & ~config.stream_local_bind_mask, replaces_live)

    def _is_starting(self) -> bool:
        return self.lifecycle.phase is Phase.STARTING

    def _keep(self, work: Callable[[*Arguments], Awaitable[None]], *arguments: *Arguments) -> None:
        """Run work that the tunnel cannot do without, so that its error fails the tunnel."""

        async def job() -> None:
            try:
                await work(*arguments)
            except TunnelError as error:
                self.fail(error)

        self.tasks.spawn(job)

    async def _keep_links(self, gateways: Sequence[Gateway], retries: float) -> None:
        try:
            await self.pool.keep(gateways, retries)
        except TunnelError as error:
            self.pool.stop(error)  # A tunnel that is closing cannot fail, but must not hold its clients either.
            raise

    async def _hang_up(self, why: GatewayError) -> None:
        """Close every link, having first sent the far ends away."""
        links = self.pool.keeper.retire_all()
        if self._resumer is not None:
            with anyio.CancelScope(shield=True):
                await self._resumer.dismiss(why)
        for link in links:
            link.close()

    async def _close_when_idle(self) -> None:
        if limit := self.plan.settings.idle_timeout:
            await self._idleness.wait(limit)
            log.info("Closing, as nothing has used the tunnel for %g s.", limit)
            self.lifecycle.why_closed = f"Nothing had used it for {limit:g} s (idle_timeout)."
            await self.close_in_background()  # Closing cancels this job, so it never sees the outcome.

    async def _hang_up_when_idle(self) -> None:
        limit = self.plan.settings.idle_timeout if "idle_timeout" in self.plan.origins else ON_DEMAND_IDLE_TIMEOUT
        while limit:
            await self.pool.wait_for_link()
            await self._idleness.wait(limit)
            await self._hang_up(GatewayError("The tunnel is idle."))

    async def _release(self) -> None:
        """Reset the clients and close the links. If a close interrupts the start, both call this."""
        if not self.lifecycle.is_ending:
            self.lifecycle.enter(Phase.CLOSING)
        self.forwards.stop_listening()
        for forward in self.forwards:
            forward.reset_clients()
        self._streams.close()
        self._commons.close()
        self.gateways.close()
        self.pool.stop(tunnel_closed())
        try:
            try:
                await self._hang_up(tunnel_closed())
            finally:
                self.tasks.cancel()
            with anyio.move_on_after(GRACE):
                await self.tasks.wait()
            await anyio.lowlevel.checkpoint()  # Transports that were aborted close their sockets in the next turn.
        finally:
            if self.lifecycle.phase is Phase.CLOSING:
                self.lifecycle.enter(Phase.CLOSED)
                self._announce(LinkChange("The tunnel is closed."))

    def _announce(self, change: LinkChange) -> None:
        self._changes.notify()
        self.reporter.announce(self.state, change, self.lifecycle.failure or self.pool.error)

    def _why_not_ready(self, public: bool = False) -> str | None:
        """Every error must go through `told`, because its message may quote a secret that a `public` reason hides."""

        def told(error: TunnelError | None, forward: ForwardSpec | None = None) -> str:
            return summary(error, forward) if error and public else str(error or "")

        state = self.state
        if state in ("closed", "failed"):
            return f"The tunnel is {state}. {told(self.lifecycle.failure)}".strip()
        if self.lifecycle.is_ending:
            return "The tunnel is shutting down."
        if state == "idle" or (self.plan.settings.on_demand and state == "connecting" and not self.pool.error):
            return None  # A client that comes now is served, as far as anybody knows.
        if state != "up":
            return f"The tunnel is {state}. {told(self.pool.error)}".strip()
        for forward in self.forwards.waiting:
            return told(forward.problem, forward.spec) or f"The forward {forward.name} is being set up."
        reason = self._resumer.why_not_ready if self._resumer else None
        return "The far end that `resume` needs is not running, or not reached." if reason and public else reason

    def _totals(self) -> Totals:
        return totals([self._streams.counters, *self.forwards.counters])

    def _raise_any_failure(self) -> None:
        if self.lifecycle.failure is not None:
            raise copy.copy(self.lifecycle.failure) from self.lifecycle.failure.__cause__

    def _check_open(self) -> None:
        self._check_not_forked()
        if self.lifecycle.is_ending:
            raise tunnel_closed()

    def _check_not_forked(self) -> None:
        if self._owner.was_forked:
            raise tunnel_forked(self._owner.pid)
