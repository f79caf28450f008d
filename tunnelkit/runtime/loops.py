"""The event loops that tunnelkit owns: the command's, a worker's, and one in a thread for blocking code."""

import asyncio
import concurrent.futures
import os
import sys
import threading
from collections.abc import Awaitable, Callable, Coroutine
from typing import TypeVar

from tunnelkit.runtime.fork import Owner, when_forked
from tunnelkit.runtime.threads import DaemonThreads

T = TypeVar("T")

_STDERR = 2
_SIGNAL_POLL = 0.1
"""On Windows, Ctrl-C does not interrupt a thread that waits, so waits are cut into pieces of this length."""


class LoopStopped(Exception):
    """Work was given to a LoopThread that has stopped, or that stopped before the work was done."""


class LoopThread:
    """A daemon thread with an event loop that runs until `stop`. Any thread may use it."""

    def __init__(self) -> None:
        self.loop = new_loop()
        self.stopped = False
        self._owner = Owner()
        self._lock = threading.RLock()  # The lock is re-entrant because a signal handler may call `stop` under it.
        self._stop = asyncio.Event()
        self._orphans: set[asyncio.Task[object]] = set()
        self._thread = threading.Thread(target=self._serve, name="tunnelkit", daemon=True)
        self._thread.start()
        when_forked(self, LoopThread._keep_orphans)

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
            while sys.platform == "win32" and not concurrent.futures.wait([future], _SIGNAL_POLL).done:
                if future.cancelled():
                    break
            return future.result()
        except concurrent.futures.CancelledError:
            raise LoopStopped from None
        finally:
            future.cancel()

    def stop(self) -> None:
        """Cancel what is left on the loop, and wait for the thread to end. Further calls do nothing."""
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
    """Return a new loop, which is uvloop's where that exists. It is never installed as the default loop."""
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


def run(main: Coroutine[object, object, T], loop: asyncio.AbstractEventLoop | None = None) -> T:
    """Run `main` and close the loop, as `asyncio.run` does. Ctrl-C cancels `main`.

    The clean-up is our own, because asyncio's starts a thread, which is refused once the interpreter is exiting.
    """
    loop = loop or new_loop()
    try:
        return asyncio.Runner(loop_factory=lambda: loop).run(main)
    finally:
        try:
            while tasks := asyncio.all_tasks(loop):  # A task that is cancelled may start another as it cleans up.
                for task in tasks:
                    task.cancel()
                loop.run_until_complete(asyncio.gather(*tasks, return_exceptions=True))
            loop.run_until_complete(loop.shutdown_asyncgens())
        finally:
            loop.close()
