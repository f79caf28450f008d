"""Threads that never keep the process from exiting, and the event loops that tunnelkit owns."""

import asyncio
import contextvars
import os
import signal
import sys
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


class _DaemonThreads(ThreadPoolExecutor):
    """A thread for each call. A pool would be joined at exit, and refuse work once the main thread has ended."""

    def submit(self, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        outcome: Future[T] = Future()
        outcome.set_running_or_notify_cancel()

        def work() -> None:
            try:
                outcome.set_result(function(*args, **kwargs))
            except BaseException as error:
                outcome.set_exception(error)

        try:
            threading.Thread(target=contextvars.copy_context().run, args=[work], name="tunnelkit", daemon=True).start()
        except RuntimeError:  # the interpreter is exiting, and this is clean-up
            work()
        return outcome


_threads = _DaemonThreads()


async def in_thread(function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    """Like `asyncio.to_thread`, but a call that hangs (DNS, a prompt) is abandoned when cancelled, never joined."""
    return await asyncio.get_running_loop().run_in_executor(_threads, partial(function, *args, **kwargs))


def new_loop() -> asyncio.AbstractEventLoop:
    """A loop of our own. It is never installed as the default."""
    if sys.platform == "win32":
        loop = asyncio.SelectorEventLoop()
    else:
        import uvloop

        # libuv aborts the process if one of its descriptors is a standard one, as it would be where those are closed.
        while (spare := os.open(os.devnull, os.O_RDWR)) <= 2:
            os.set_inheritable(spare, True)
        os.close(spare)
        loop = uvloop.new_event_loop()
    loop.set_default_executor(_DaemonThreads())
    return loop


def run(main: Coroutine[Any, Any, T], loop: asyncio.AbstractEventLoop | None = None) -> T:
    """Like `asyncio.run`, but with no thread to join. Closes the loop."""
    loop = loop or new_loop()
    try:
        return _until_done_or_ctrl_c(loop.create_task(main))
    finally:
        try:
            if tasks := asyncio.all_tasks(loop):
                for task in tasks:
                    task.cancel()
                loop.run_until_complete(asyncio.gather(*tasks, return_exceptions=True))
            loop.run_until_complete(loop.shutdown_asyncgens())
        finally:
            loop.close()


def _until_done_or_ctrl_c(task: "asyncio.Task[T]") -> T:
    """Ctrl-C cancels the task. Left to Python, it would be raised inside whichever task happened to be running."""
    loop, interrupted = task.get_loop(), []
    if threading.current_thread() is not threading.main_thread():  # as for every loop of the library's
        return loop.run_until_complete(task)

    def interrupt(*_: object) -> None:
        interrupted.append(signal.signal(signal.SIGINT, signal.default_int_handler))  # a second one does not wait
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
