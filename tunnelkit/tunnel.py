"""A tunnel: a gateway, its current link and its forwards.

Members with an underscore are for the rest of tunnelkit, not for programs that use it.
"""

import asyncio
import contextlib
import copy
import inspect
import logging
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from tunnelkit.addressing import HasForwards
from tunnelkit.config.addresses import ForwardKind, ForwardSpec, named, parse_forward, parse_target
from tunnelkit.config.request import Request
from tunnelkit.errors import GatewayError, SettingsError, TunnelError
from tunnelkit.events import Event, EventHandler, PromptHandler
from tunnelkit.forward.counters import Counters, summed
from tunnelkit.forward.forwards import Forward, LocalForward
from tunnelkit.forward.hub import FLUSH_PATIENCE, Hub
from tunnelkit.forward.reverse import ReverseForward
from tunnelkit.offload import in_thread
from tunnelkit.ssh.agent import AgentFilter
from tunnelkit.ssh.carrier import Trace
from tunnelkit.ssh.dial import Dialler, log_step
from tunnelkit.ssh.link import Link
from tunnelkit.ssh.route import configured_forwards, plan_route
from tunnelkit.ssh.supervisor import Supervisor
from tunnelkit.status import MAX_OUTPUT, RemoteResult, State, Status

if TYPE_CHECKING:  # anyio is loaded by the first stream: a tunnel with only ports starts sooner without it
    from tunnelkit.forward.remote import RemoteStream, Sessions
    from tunnelkit.forward.stream import Stream

log = logging.getLogger(__name__)

_SETTLE_RETRY = 1.0
_LEVELS = {"reconnecting": logging.WARNING, "failed": logging.DEBUG}  # a failure is raised, by entering or `wait`


class Tunnel(HasForwards[Forward]):
    """What `async with tunnelkit.open(...)` gives. Use it only from the event loop that opened it."""

    def __init__(
        self, request: Request, on_event: EventHandler | None = None, on_prompt: PromptHandler | None = None
    ) -> None:
        self._request, self._on_event, self._on_prompt = request, on_event, on_prompt
        self._forwards: dict[str, Forward] = {}
        self._supervisor = Supervisor(self._on_state)
        self._hub = Hub(request.settings, self._supervisor, self._emit)
        self._streams: set[Stream] = set()
        self._stream_counters = Counters()
        self._removed_counters = Counters()
        self._sessions: Sessions | None = None
        self._agent: AgentFilter | None = None
        self._adding = asyncio.Lock()
        self._changed = asyncio.Event()
        self._closed = asyncio.Event()
        self._closing = False
        self._failure: TunnelError | None = None
        self._patient = False
        """Whether a forward that cannot be set up on a link is tried again. If not, it fails the tunnel."""
        self._borrowers = 0
        self._used_at = 0.0

    def __repr__(self) -> str:
        return f"<Tunnel {self._request.gateway} {self._supervisor.state} {list(self._forwards.values())}>"

    async def forward(self, target: str, *, kind: ForwardKind = "local") -> Forward:
        """Add a forward, written as for `open`, or for its `reverse` or `socks`. If this raises, nothing was added."""
        if kind not in ("local", "reverse", "socks"):
            raise SettingsError("The kind of a forward is 'local', 'reverse' or 'socks'.")
        forward = await self._add(parse_forward(target, kind))
        try:
            if kind == "reverse" or self._request.settings.check:
                deadline = self._hub.hold_deadline()
                while forward._settled_on is None or forward._settled_on.is_dead:
                    await forward._settle(await self._supervisor.wait_for_link(deadline))
            elif self._supervisor.link is not None:
                await forward._settle(self._supervisor.link)
        except BaseException:
            forward._stop_listening()
            self._hub.reset(forward._counters)
            self._remove(forward)
            raise
        self._notify()
        return forward

    async def connect(self, target: str) -> "Stream":
        """A stream to `host:port` or a socket on the gateway, with no listener. The caller closes it.

        During an outage it waits like any client. Raises TargetError, or the link's error if none comes in time.
        """
        from tunnelkit.forward.stream import Stream

        self._check_open()
        stream = Stream(await self._hub.connect(parse_target(target), self._stream_counters), self._stream_ended)
        self._stream_began(stream)
        return stream

    async def open_remote(self, command: str | Sequence[str], *, forward_agent: bool = True) -> "RemoteStream":
        """Start a command on the gateway, with its stdin and stdout as a stream. The caller closes it.

        A string is read by the remote shell; the items of a list reach the command as they are.
        `forward_agent=False` keeps this command from asking for an agent that the tunnel forwards.
        """
        from tunnelkit.forward.remote import RemoteStream, Sessions

        self._check_open()
        self._sessions = self._sessions or Sessions(self._hub, self._stream_counters)
        stream = RemoteStream(await self._sessions.open(command, forward_agent), self._stream_ended)
        self._stream_began(stream)
        return stream

    async def remote(
        self, command: str | Sequence[str], *, input: bytes | str = b"", max_output: int = MAX_OUTPUT
    ) -> RemoteResult:
        """Run a command on the gateway to its end. A status other than 0 is no error; a lost link is."""
        from tunnelkit.forward.remote import run_to_end

        stdin = input.encode() if isinstance(input, str) else input
        return await run_to_end(await self.open_remote(command), stdin, max_output)

    def status(self) -> Status:
        forwards, reason = self._forwards.values(), self._why_not_ready()
        return Status(
            self._request.name,
            self._request.gateway,
            os.getpid(),
            self._supervisor.state,
            [forward._status() for forward in forwards],
            reason is None,
            reason,
            self._supervisor.reconnects,
            **summed([self._stream_counters, self._removed_counters, *(forward._counters for forward in forwards)]),
        )

    async def wait(self) -> None:
        """Wait until the tunnel is closed. If it fails instead, raise the cause."""
        while not self._closed.is_set() and self._failure is None:
            await self._changed.wait()
        if self._failure is not None:
            raise copy.copy(self._failure) from self._failure.__cause__

    async def aclose(self, *, drain: bool = False) -> None:
        """Stop listening, pass on what was received, and close. Leaving the block does this.

        With `drain`, open connections first get the `drain` setting's time to finish. If cancelled, it closes at once.
        """
        if self._closing:
            await self._closed.wait()
            return
        self._closing, hub, patience = True, self._hub, self._request.settings.drain
        try:
            for forward in self._forwards.values():
                forward._stop_listening(serve_waiting=True)
            if drain:
                await hub.drain(patience)
            for stream in list(self._streams):
                stream._close()
            await hub.flush(FLUSH_PATIENCE if drain else max(patience, FLUSH_PATIENCE))
        finally:
            await self._release()

    async def _start(self, remembered: Mapping[str, int] | None = None, trace: Trace = log_step) -> None:
        """Bind, connect and wait until ready, or raise having released everything."""
        request = self._request
        try:
            route = await in_thread(plan_route, request.gateway, request.settings)
            for spec in request.forwards or configured_forwards(route[-1]):
                await self._add(spec, (remembered or {}).get(spec.name, 0))
            dialler = Dialler(route, self._on_prompt, trace)
            self._agent = AgentFilter(route[-1], self._on_sign)
            dialler.agent_path = await self._agent.start()
            self._check_open()
            self._on_state("connecting", f"Connecting to {route[-1]}.")
            self._hub.spawn(self._supervisor.run(dialler, request.settings.connect_retries))
            await self._wait_ready()
        except BaseException as error:
            if isinstance(error, TunnelError) and not self._closing:
                self._supervisor.fail(error)
            await self._release()
            raise
        self._patient = True
        if request.settings.idle_timeout:
            self._hub.spawn(self._close_when_idle(request.settings.idle_timeout))

    async def _wait_ready(self) -> None:
        while self._why_not_ready() is not None:
            if self._failure is not None:
                await self.wait()
            self._check_open()
            await self._changed.wait()

    @contextlib.contextmanager
    def _borrowed(self) -> Iterator[None]:
        """Another process is using the tunnel, so it is not idle even with no connection."""
        self._borrowers += 1
        try:
            yield
        finally:
            self._borrowers -= 1
            self._used_at = time.monotonic()

    def _latest_failure(self, besides: str) -> str | None:
        """A note for an exception that leaves the block: a driver can only say that its connection closed."""
        if self._hub.last_failure is None or self._hub.last_failure[1] == besides:
            return None
        when, message = self._hub.last_failure
        return f"tunnelkit, {time.monotonic() - when:.1f} s earlier: {message}"

    async def _release(self) -> None:
        self._closing = True
        for forward in self._forwards.values():
            forward._stop_listening()
        for stream in list(self._streams):
            stream._close()
        if self._agent is not None:
            self._agent.close()
        self._hub.tasks.discard(asyncio.current_task())
        self._hub.close()
        self._supervisor.close()
        try:
            if self._hub.tasks:
                await asyncio.wait(self._hub.tasks, timeout=FLUSH_PATIENCE)
            await asyncio.sleep(0)  # aborted transports close their sockets in the next turn
        finally:
            self._closed.set()
            self._notify()

    async def _add(self, spec: ForwardSpec, remembered_port: int = 0) -> Forward:
        async with self._adding:  # a name is taken only once its listener is bound
            self._check_open()
            spec = named([spec], self._forwards)[0]
            forward = (ReverseForward if spec.kind == "reverse" else LocalForward)(self._hub, spec, self._remove)
            await forward._listen_here(remembered_port)
            if self._closing:
                forward._stop_listening()
                self._check_open()
            self._forwards[spec.name] = forward
        return forward

    def _remove(self, forward: Forward) -> None:
        if self._forwards.get(forward.name) is forward:
            del self._forwards[forward.name]
            self._removed_counters.add(forward._counters)
            self._removed_counters.connections = 0  # they have just been reset
            self._notify()

    def _unsettled(self, link: Link) -> Iterator[Forward]:
        return (forward for forward in list(self._forwards.values()) if forward._settled_on is not link)

    async def _settle_forwards(self, link: Link) -> None:
        while not link.is_dead and any(self._unsettled(link)):
            for forward in self._unsettled(link):
                known = forward._problem
                try:
                    await forward._settle(link)
                except TunnelError as error:
                    if not self._patient:
                        self._supervisor.fail(error)
                        return
                    if str(error) != str(known):
                        log.warning("%s Trying again.", error)
            self._notify()
            if any(self._unsettled(link)):
                await asyncio.sleep(_SETTLE_RETRY)

    def _why_not_ready(self) -> str | None:
        state, link = self._supervisor.state, self._supervisor.link
        if self._closing and state not in ("closed", "failed"):
            return "The tunnel is shutting down."
        if state != "up" or link is None or link.is_dead:
            cause = self._failure if state == "closed" else self._supervisor.error
            return f"The tunnel is {'reconnecting' if state == 'up' else state}. {cause or ''}".strip()
        waiting = next(self._unsettled(link), None)
        return None if waiting is None else str(waiting._problem or f"The forward {waiting.name} is being set up.")

    async def _close_when_idle(self, limit: float) -> None:
        used, self._used_at = 0, time.monotonic()
        while time.monotonic() - self._used_at < limit:
            await asyncio.sleep(min(limit / 4, 1))
            status = self.status()
            if status.connections or status.connections_total != used or self._borrowers:
                used, self._used_at = status.connections_total, time.monotonic()
        log.info("Closing, as nothing has used the tunnel for %g s.", limit)
        await self.aclose()

    def _on_state(self, state: State, message: str) -> None:
        log.log(_LEVELS.get(state, logging.INFO), "%s", message)
        if state == "up" and self._supervisor.link is not None:
            self._hub.spawn(self._settle_forwards(self._supervisor.link))
        elif state in ("reconnecting", "failed"):
            self._hub.last_failure = time.monotonic(), str(self._supervisor.error)
            self._failure = self._supervisor.error if state == "failed" else None
        self._notify()
        self._emit(Event(state, message))

    def _on_sign(self, fingerprint: str) -> None:
        message = f"The gateway used the forwarded agent to sign with {fingerprint}."
        log.info("%s", message)
        self._emit(Event("agent_sign", message))

    def _emit(self, event: Event) -> None:
        try:
            result = self._on_event(event) if self._on_event else None
        except Exception:
            log.exception("on_event failed.")
        else:
            if inspect.isawaitable(result):
                _callbacks.add(task := asyncio.ensure_future(result))
                task.add_done_callback(_callback_done)

    def _stream_began(self, stream: "Stream") -> None:
        self._streams.add(stream)
        if self._closing:
            stream._close()
        elif stream._channel.closed:
            stream._end()

    def _stream_ended(self, stream: "Stream") -> None:
        self._streams.discard(stream)
        self._stream_counters.connections -= 1
        if stream._channel.cut and not stream._channel.eof:
            self._stream_counters.errors["link_lost"] += 1
        if self._sessions is not None:
            self._sessions.freed()

    def _notify(self) -> None:
        self._changed.set()
        self._changed.clear()

    def _check_open(self) -> None:
        if self._closing:
            raise GatewayError("The tunnel is closed. Use it inside its `with` block.")


_callbacks: set["asyncio.Future[object]"] = set()
"""Running async `on_event` calls. They are the program's, so closing the tunnel does not cancel them."""


def _callback_done(task: "asyncio.Future[object]") -> None:
    _callbacks.discard(task)
    if not task.cancelled() and task.exception():
        log.error("on_event failed.", exc_info=task.exception())
