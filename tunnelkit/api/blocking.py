"""A tunnel for code without an event loop. Its handle lives on a loop in a thread of its own."""

import atexit
import contextlib
import threading
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import replace
from types import TracebackType
from typing import Self, TypeVar

from tunnelkit.api.callbacks import EventThread
from tunnelkit.api.forwards import Addressed, HasForwards, spec_of
from tunnelkit.control.handle import TunnelHandle
from tunnelkit.errors import TunnelError, tunnel_closed, tunnel_forked
from tunnelkit.model.addresses import ForwardKind
from tunnelkit.model.events import EventHandler
from tunnelkit.model.status import MAX_OUTPUT, ForwardStatus, RemoteResult, Status
from tunnelkit.runtime.fork import Owner
from tunnelkit.runtime.loops import LoopStopped, LoopThread

T = TypeVar("T")

HandleSource = Callable[[EventHandler | None], contextlib.AbstractAsyncContextManager[TunnelHandle]]
"""A function that takes an event handler, and returns a context manager that yields the handle of a ready tunnel."""


class BlockingForward(Addressed):
    """One of a blocking tunnel's forwards: a listener, and the target that it leads to."""

    def __init__(self, status: ForwardStatus, remove: Callable[["BlockingForward"], None]) -> None:
        super().__init__(status)
        self._remove = remove

    def close(self) -> None:
        """Stop listening, deliver what this forward's clients have sent, and reset those that are still connected.

        Other forwards are untouched. Raises UndeliveredError, after closing, if an upload that a client had finished
        was cut off.
        """
        self._remove(self)


class BlockingTunnel(HasForwards[BlockingForward]):
    """A tunnel for blocking code, from `with tunnelkit.open(...)`, `with tunnelkit.attach(...)` or `tunnelkit.start`.

    Any thread may use it. It is closed by `close`, by leaving its `with` block, or when the program exits.

    In a forked child, its addresses still lead to the parent's tunnel, closing does nothing, and every other call
    raises GatewayError.
    """

    _handle: TunnelHandle

    def __init__(self, source: HandleSource, on_event: EventHandler | None = None) -> None:
        self._owner = Owner()
        self._held = contextlib.AsyncExitStack()
        self._close_lock = threading.RLock()  # It is re-entrant because a signal handler may call `close` again.
        self._is_closing = False
        self._events = EventThread(on_event) if on_event else None
        self._thread = LoopThread()
        try:
            self._last_status = self._run(lambda: self._start(source))
        except BaseException:
            self._shut_down()
            raise
        atexit.register(self.close)
        self._plan = self._handle.plan
        self._forwards = {each.name: BlockingForward(each, self._remove) for each in self._last_status.forwards}
        if self._events:
            self._events.catch_up()

    def __repr__(self) -> str:
        return f"<BlockingTunnel {self._plan.shown_gateway} {list(self._forwards.values())}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        self._close(lambda: self._handle.__aexit__(kind, error, traceback))

    def forward(self, target: str, *, kind: ForwardKind = "local") -> BlockingForward:
        """Add a forward, and return it. It lasts until it or this tunnel is closed.

        `target` is written like a target of `open` or, for those kinds, like a value of its `reverse` or `socks`
        setting. Raises TunnelError, and then nothing was added.
        """
        (added,) = self._run(lambda: self._handle.add([spec_of(target, kind)]))
        forward = self._forwards[added.name] = BlockingForward(added, self._remove)
        return forward

    def remote(
        self, command: str | Sequence[str], *, input: bytes | str = b"", max_output: int = MAX_OUTPUT
    ) -> RemoteResult:
        """Run a command on the gateway with `input` as its stdin, and return its status and output when it ends.

        A string is read by the remote shell; the items of a list reach the command as they are. A non-zero status is
        not an error. Raises TunnelError if the link is lost, or if the output exceeds `max_output` bytes.
        """
        return self._run(lambda: self._handle.remote(command, input, max_output))

    def status(self) -> Status:
        """Return the tunnel's status. After closing, return the last status that it had, with the state `closed`."""
        with self._unless_closed():
            self._last_status = self._run(self._handle.status)
        return replace(self._last_status, state="closed", ready=False) if self._thread.stopped else self._last_status

    def wait(self) -> None:
        """Wait until the tunnel is closed. If it fails instead, raise the cause."""
        with self._unless_closed():
            self._run(self._handle.wait)

    def close(self, *, drain: bool = False) -> None:
        """Stop listening, deliver what clients have sent, and close. A second call does nothing.

        With `drain`, open connections first get the `drain` setting's time to finish. A tunnel from `attach` keeps
        running, and loses only the forwards that were added through this object. Raises UndeliveredError, after
        closing, if an upload that a client had finished was cut off.
        """
        self._close(lambda: self._handle.close(drain=drain))

    async def _start(self, source: HandleSource) -> Status:
        self._handle = await self._held.enter_async_context(source(self._events.put if self._events else None))
        return await self._handle.status()

    def _remove(self, forward: BlockingForward) -> None:
        if self._forwards.get(forward.name) is forward and not self._owner.was_forked:
            try:
                with self._unless_closed():
                    self._run(lambda: self._handle.remove([forward.name]))
            finally:
                if self._forwards.get(forward.name) is forward:  # Another thread may have added one of its name.
                    del self._forwards[forward.name]

    def _run(self, work: Callable[[], Awaitable[T]]) -> T:
        try:
            return self._thread.run(work)
        except LoopStopped:
            raise (tunnel_forked(self._owner.pid) if self._owner.was_forked else tunnel_closed()) from None

    @contextlib.contextmanager
    def _unless_closed(self) -> Iterator[None]:
        """Suppress a TunnelError from the block if the tunnel is being closed. `close` itself reports any lost data."""
        try:
            yield
        except TunnelError:
            if not self._is_closing:
                raise

    def _close(self, close_handle: Callable[[], Awaitable[None]]) -> None:
        async def close_all() -> None:
            async with self._held:
                try:
                    await close_handle()
                finally:
                    self._last_status = await self._handle.status()

        if self._owner.was_forked:
            return
        with self._close_lock:
            if self._is_closing:
                return
            self._is_closing = True
            try:
                self._run(close_all)
            finally:
                self._shut_down()

    def _shut_down(self) -> None:
        atexit.unregister(self.close)
        self._thread.stop()
        if self._events:
            self._events.stop()
