"""The same tunnel for code without an event loop. It runs in a thread of its own, or in a worker process."""

import atexit
import contextlib
import threading
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import replace
from types import TracebackType
from typing import ParamSpec, Self, TypeVar

from tunnelkit.api.callbacks import EventThread
from tunnelkit.api.forwards import Addressed, HasForwards
from tunnelkit.config.plan import Plan
from tunnelkit.control import commands
from tunnelkit.control.commands import Caller, Command, Controller
from tunnelkit.control.worker import Worker
from tunnelkit.errors import TunnelError, tunnel_closed, tunnel_forked
from tunnelkit.model.addresses import ForwardKind
from tunnelkit.model.events import EventHandler, PromptHandler
from tunnelkit.model.status import MAX_OUTPUT, ForwardStatus, RemoteResult, Status
from tunnelkit.runtime.fork import Owner
from tunnelkit.runtime.loops import LoopStopped, LoopThread

P = ParamSpec("P")
T = TypeVar("T")

Source = Plan | Callable[[], Awaitable[Controller]]
"""The plan of a tunnel to open, or the way to one that is running."""


class BlockingForward(Addressed):
    """One of a blocking tunnel's forwards: the members of a Forward, with `close()`."""

    def __init__(self, status: ForwardStatus, remove: Callable[["BlockingForward"], None]) -> None:
        super().__init__(status)
        self._remove = remove

    def close(self) -> None:
        """Stop listening, pass on what its clients have sent, and reset those still there."""
        self._remove(self)


class BlockingTunnel(HasForwards[BlockingForward]):
    """What `with tunnelkit.open(...)` and `tunnelkit.start(...)` give. Any thread may use it.

    In a forked child its ports and addresses work, closing does nothing, and all else raises GatewayError.
    """

    _controller: Controller

    def __init__(
        self,
        source: Source,
        on_event: EventHandler | None = None,
        on_prompt: PromptHandler | None = None,
        in_process: bool = False,
    ) -> None:
        self._forwards = {}
        self._owner = Owner()
        self._worker: Worker | None = None
        self._close_lock = threading.RLock()  # It is re-entrant because a signal handler may call `close` again.
        self._is_closing = False
        self._events = EventThread(on_event) if on_event else None
        self._thread = LoopThread()
        atexit.register(self.close)
        try:
            self._last_status = self._run(lambda: self._start(source, on_prompt, in_process))
        except BaseException:
            self._shut_down()
            raise
        self._forwards = {each.name: BlockingForward(each, self._remove) for each in self._last_status.forwards}
        if self._events:
            self._events.catch_up()

    def __repr__(self) -> str:
        return f"<BlockingTunnel {self._last_status.gateway} {list(self._forwards.values())}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        try:
            if isinstance(error, Exception):
                with contextlib.suppress(TunnelError):
                    if note := self._call(commands.note_for, str(error)):
                        error.add_note(note)
        finally:
            self.close()

    def forward(self, target: str, *, kind: ForwardKind = "local") -> BlockingForward:
        """Add a forward, as Tunnel.forward does."""
        forward = BlockingForward(self._call(commands.forward, target, kind), self._remove)
        self._forwards[forward.name] = forward
        return forward

    def remote(
        self, command: str | Sequence[str], *, input: bytes | str = b"", max_output: int = MAX_OUTPUT
    ) -> RemoteResult:
        """Run a command on the gateway to its end, as Tunnel.remote does."""
        words = command if isinstance(command, str) else [str(word) for word in command]
        return self._call(commands.remote, words, input, max_output)

    def status(self) -> Status:
        with self._unless_closed():
            self._last_status = self._call(commands.status)
        return replace(self._last_status, state="closed", ready=False) if self._thread.stopped else self._last_status

    def wait(self) -> None:
        """Wait until the tunnel is closed. If it fails instead, raise the cause."""
        with self._unless_closed():
            self._call(commands.wait)

    def close(self, *, drain: bool = False) -> None:
        """Close, as Tunnel.aclose does. It may be called again, and is called at exit."""
        if self._owner.was_forked:
            return
        with self._close_lock:
            if self._is_closing:
                return
            self._is_closing = True
            try:
                with contextlib.suppress(TunnelError):
                    self._last_status = self._call(commands.close, drain)
            finally:
                self._shut_down()

    async def _start(self, source: Source, on_prompt: PromptHandler | None, in_process: bool) -> Status:
        if not isinstance(source, Plan):
            self._controller = await source()
            return await self._controller.call(commands.status)
        on_event = self._events.put if self._events else None
        if in_process:
            self._controller = self._worker = Worker(on_event, on_prompt)
            await self._worker.spawn("tunnelkit.control.child", source)
        else:
            from tunnelkit.engine.engine import Engine  # The parent of a worker never needs it, nor asyncssh.

            self._controller = Caller(Engine(source, on_event, on_prompt))
        return await self._controller.call(commands.start)

    def _remove(self, forward: BlockingForward) -> None:
        if self._forwards.get(forward.name) is forward and not self._owner.was_forked:
            with self._unless_closed():
                self._call(commands.remove, forward.name)
            self._forwards.pop(forward.name, None)

    def _call(self, command: Command[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        return self._run(lambda: self._controller.call(command, *args, **kwargs))

    def _run(self, work: Callable[[], Awaitable[T]]) -> T:
        try:
            return self._thread.run(work)
        except LoopStopped:
            raise (tunnel_forked(self._owner.pid) if self._owner.was_forked else tunnel_closed()) from None

    @contextlib.contextmanager
    def _unless_closed(self) -> Iterator[None]:
        """Pass over the error of a call that failed because the tunnel has been closed."""
        try:
            yield
        except TunnelError:
            if not self._is_closing:
                raise

    def _shut_down(self) -> None:
        try:
            if self._worker is not None:
                with contextlib.suppress(LoopStopped):
                    self._thread.run(self._worker.stop)
        finally:
            atexit.unregister(self.close)
            self._thread.stop()
            if self._events:
                self._events.stop()
