"""The event loops that tunnelkit owns: the command's, a worker's, and one in a thread for blocking code."""

import asyncio
import concurrent.futures
import os
import signal
import sys
import threading
from collections.abc import Awaitable, Callable
from typing import TypeVar

from tunnelkit.runtime.fork import Owner, when_forked
from tunnelkit.runtime.threads import DaemonThreads

T = TypeVar("T")

_STDERR = 2


class LoopStopped(Exception):
    """Work was given to a LoopThread that has stopped, or that stopped before the work was done."""


class LoopThread:
    """Owns a daemon thread and the loop that runs in it, from construction until `stop`. Any thread may use it."""

    def __init__(self) -> None:
        self.loop = new_loop()
        self.stopped = False
        self._owner = Owner()
        self._lock = threading.RLock()  # It is re-entrant because a signal handler may call us while we hold it.
        self._stop = asyncio.Event()
        self._orphans: set[asyncio.Task[object]] = set()
        self._thread = threading.Thread(target=self._serve, name="tunnelkit", daemon=True)
        self._thread.start()
        when_forked(self._keep_orphans)

    def run(self, work: Callable[[], Awaitable[T]]) -> T:
        """Do `work` on the loop, and wait for its outcome. Ctrl-C cancels it. Raises LoopStopped."""

        async def call() -> T:
            return await work()

        if self._owner.was_forked:
            raise LoopStopped
        with self._lock:  # This keeps work from being handed to a loop that has run for the last time.
            if self.stopped:
                raise LoopStopped
            future = asyncio.run_coroutine_threadsafe(call(), self.loop)
        try:
            return future.result()
        except concurrent.futures.CancelledError:
            raise LoopStopped from None
        finally:
            future.cancel()

    def stop(self) -> None:
        """Cancel what is left on the loop, and wait for the thread. It may be called again."""
        if self._owner.was_forked:
            return
        with self._lock:
            if not self.stopped:
                self.stopped = True
                self.loop.call_soon_threadsafe(self._stop.set)
        self._thread.join()

    def _serve(self) -> None:
        run(self._stop.wait(), self.loop)

    def _keep_orphans(self) -> None:
        """Keep a forked child from collecting our tasks, which would run their clean-ups and print warnings.

        The child has no loop thread, but that thread's frames are never freed, and they hold this object.
        """
        self._orphans = asyncio.all_tasks(self.loop)


def new_loop() -> asyncio.AbstractEventLoop:
    """A loop of our own. It is never installed as the default."""
    if sys.platform == "win32":
        loop = asyncio.SelectorEventLoop()
    else:
        import uvloop

        # libuv aborts the process if one of its descriptors is a standard one, as it would be where those are closed.
        while (spare := os.open(os.devnull, os.O_RDWR)) <= _STDERR:
            os.set_inheritable(spare, True)
        os.close(spare)
        loop = uvloop.new_event_loop()
    loop.set_default_executor(DaemonThreads())
    return loop


def run(main: Awaitable[T], loop: asyncio.AbstractEventLoop | None = None) -> T:
    """Like `asyncio.run`, but with no thread to join. Closes the loop."""
    loop = loop or new_loop()
    try:
        return _until_done_or_ctrl_c(asyncio.ensure_future(main, loop=loop))
    finally:
        try:
            while tasks := asyncio.all_tasks(loop):  # A task that is cancelled may start another as it cleans up.
                for task in tasks:
                    task.cancel()
                loop.run_until_complete(asyncio.gather(*tasks, return_exceptions=True))
            loop.run_until_complete(loop.shutdown_asyncgens())
        finally:
            loop.close()


def _until_done_or_ctrl_c(task: asyncio.Future[T]) -> T:
    """Ctrl-C cancels the task. Left to Python, it would be raised inside whichever task happened to be running."""
    loop = task.get_loop()
    if threading.current_thread() is not threading.main_thread():  # The library's loops set no signal handler.
        return loop.run_until_complete(task)
    interrupted = False

    def interrupt(*_: object) -> None:
        nonlocal interrupted
        interrupted = True
        signal.signal(signal.SIGINT, signal.default_int_handler)  # A second Ctrl-C does not wait for the task.
        loop.call_soon_threadsafe(task.cancel)

    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, interrupt)
    try:
        return loop.run_until_complete(task)
    finally:
        if signal.getsignal(signal.SIGINT) is interrupt:
            signal.signal(signal.SIGINT, signal.default_int_handler)
        if interrupted:
            raise KeyboardInterrupt from None
