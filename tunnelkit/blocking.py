"""The same tunnel for code without an event loop. It runs in a thread of its own, or in a worker process."""

import asyncio
import atexit
import concurrent.futures
import contextlib
import inspect
import logging
import os
import queue
import threading
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from dataclasses import replace
from functools import partial
from types import TracebackType
from typing import Any, Self, TypeVar

from tunnelkit import offload
from tunnelkit.addressing import Addressed, HasForwards, listener_of
from tunnelkit.config.addresses import ForwardKind
from tunnelkit.config.request import Request
from tunnelkit.errors import GatewayError, TunnelError
from tunnelkit.events import Event, EventHandler, PromptHandler
from tunnelkit.status import MAX_OUTPUT, ForwardStatus, RemoteResult, Status
from tunnelkit.worker.commands import perform
from tunnelkit.worker.parent import Worker

log = logging.getLogger(__name__)

T = TypeVar("T")

MAX_QUEUED_EVENTS = 10_000
_CALLBACK_PATIENCE = 0.3


class BlockingForward(Addressed):
    """One of a blocking tunnel's forwards: the members of a Forward, with `close()`."""

    def __init__(self, tunnel: "BlockingTunnel", status: ForwardStatus) -> None:
        super().__init__(status.name, status.kind, status.target, listener_of(status))
        self._tunnel = tunnel

    def close(self) -> None:
        """Stop listening, pass on what its clients have sent, and reset those still there."""
        if self._tunnel._forwards.get(self.name) is self:
            with contextlib.suppress(_Closed):
                self._tunnel._call("remove", self.name)
            self._tunnel._forwards.pop(self.name, None)


class _Closed(GatewayError):
    def __init__(self, message: str = "The tunnel is closed. Use it inside its `with` block.") -> None:
        super().__init__(message)


class BlockingTunnel(HasForwards[BlockingForward]):
    """What `with tunnelkit.open(...)` and `tunnelkit.start(...)` give. Any thread may use it."""

    def __init__(
        self, request: Request, on_event: EventHandler | None, on_prompt: PromptHandler | None, in_process: bool
    ) -> None:
        self._forwards: dict[str, BlockingForward] = {}
        self._pid = os.getpid()
        self._perform: Callable[..., Awaitable[Any]]
        self._worker: Worker | None = None
        self._last: Status | None = None
        self._stopped = False
        self._lock, self._close_lock = threading.RLock(), threading.RLock()  # a signal handler may call us again
        self._closing = False
        self._events = _Events(on_event) if on_event else None
        self._loop = offload.new_loop()
        self._stop = asyncio.Event()
        self._thread = threading.Thread(
            target=offload.run, args=(self._stop.wait(), self._loop), name="tunnelkit", daemon=True
        )
        self._thread.start()
        atexit.register(self.close)
        try:
            self._last = self._run(self._open(request, on_prompt, in_process))
        except BaseException:
            self._shut_down()
            raise
        self._forwards = {forward.name: BlockingForward(self, forward) for forward in self._last.forwards}
        if self._events:
            self._events.catch_up()

    def __repr__(self) -> str:
        return f"<BlockingTunnel {self._last and self._last.gateway} {list(self._forwards.values())}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        try:
            if isinstance(error, Exception):
                with contextlib.suppress(TunnelError):
                    if note := self._call("latest_failure", str(error)):
                        error.add_note(note)
        finally:
            self.close()

    def forward(self, target: str, *, kind: ForwardKind = "local") -> BlockingForward:
        """Add a forward, as Tunnel.forward does."""
        forward = BlockingForward(self, self._call("forward", target, kind))
        self._forwards[forward.name] = forward
        return forward

    def remote(
        self, command: str | Sequence[str], *, input: bytes | str = b"", max_output: int = MAX_OUTPUT
    ) -> RemoteResult:
        """Run a command on the gateway to its end, as Tunnel.remote does."""
        words = command if isinstance(command, str) else [str(word) for word in command]
        result: RemoteResult = self._call("remote", words, input, max_output)
        return result

    def status(self) -> Status:
        with contextlib.suppress(_Closed):
            self._last = self._call("status")
        assert self._last is not None
        return replace(self._last, state="closed", ready=False) if self._stopped else self._last

    def wait(self) -> None:
        """Wait until the tunnel is closed. If it fails instead, raise the cause."""
        try:
            self._call("wait")
        except TunnelError:
            if not self._closing and not self._stopped:
                raise

    def close(self, *, drain: bool = False) -> None:
        """Close, as Tunnel.aclose does. It may be called again, and is called at exit."""
        if os.getpid() != self._pid:  # a forked child has no loop thread, and the tunnel is its parent's
            return
        with self._close_lock:
            if self._closing:
                return
            self._closing = True
            try:
                with contextlib.suppress(TunnelError):
                    self._last = self._call("close", drain)
            finally:
                self._shut_down()

    async def _open(self, request: Request, on_prompt: PromptHandler | None, in_process: bool) -> Status:
        on_event = self._events.put if self._events else None
        if in_process:
            self._worker = Worker(on_event, on_prompt)
            await self._worker.spawn("tunnelkit.worker.child", request)
            self._perform = self._worker.call
        else:
            from tunnelkit.tunnel import Tunnel

            self._perform = partial(perform, Tunnel(request, on_event, on_prompt))
        status: Status = await self._perform("start")
        return status

    def _call(self, name: str, *args: object) -> Any:
        async def call() -> Any:
            return await self._perform(name, *args)

        return self._run(call())

    def _run(self, work: Coroutine[Any, Any, T]) -> T:
        with self._lock:  # so that nothing is handed to a loop that has run for the last time
            if self._stopped or os.getpid() != self._pid:
                work.close()
                raise _Closed
            future = asyncio.run_coroutine_threadsafe(work, self._loop)
        try:
            return future.result()
        except concurrent.futures.CancelledError:
            raise _Closed from None
        finally:
            future.cancel()  # after Ctrl-C

    def _shut_down(self) -> None:
        try:
            if self._worker is not None:
                with contextlib.suppress(_Closed):
                    self._run(self._worker.stop())
        finally:
            with self._lock:
                if not self._stopped:
                    self._stopped = True
                    self._loop.call_soon_threadsafe(self._stop.set)
            atexit.unregister(self.close)
            self._thread.join()
            if self._events:
                self._events.stop()


class _Events:
    """Calls `on_event` in a thread of its own, so that it may block or use the tunnel without stalling it."""

    def __init__(self, handler: EventHandler) -> None:
        self._handler = handler
        self._queue: queue.SimpleQueue[Event | threading.Event | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._deliver, name="tunnelkit-events", daemon=True)
        self._thread.start()

    def put(self, event: Event) -> None:
        if self._queue.qsize() < MAX_QUEUED_EVENTS:
            self._queue.put(event)

    def catch_up(self) -> None:
        self._queue.put(reached := threading.Event())
        reached.wait(_CALLBACK_PATIENCE)

    def stop(self) -> None:
        self._queue.put(None)
        if threading.current_thread() is not self._thread:
            self._thread.join(_CALLBACK_PATIENCE)

    def _deliver(self) -> None:
        while (item := self._queue.get()) is not None:
            if isinstance(item, threading.Event):
                item.set()
                continue
            try:
                result = self._handler(item)
                if inspect.iscoroutine(result):
                    asyncio.run(result)
            except Exception:
                log.exception("on_event failed.")
