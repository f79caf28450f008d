"""Blocking calls, in threads that never keep the process from exiting."""

import asyncio
import contextlib
import contextvars
import importlib
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import partial
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


class DaemonThreads(ThreadPoolExecutor):
    """An executor that gives each call a daemon thread of its own.

    A real pool would be joined at exit, and would refuse work once the main thread has ended.
    """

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
        except RuntimeError:  # The interpreter is exiting, so this call is part of a clean-up and must still happen.
            work()
        return outcome


_threads = DaemonThreads()


async def in_thread(function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    """Run a blocking call in a thread, and return its result.

    Unlike with `asyncio.to_thread`, a call that hangs, such as a look-up or a prompt, never holds up the exit.
    """
    return await asyncio.get_running_loop().run_in_executor(_threads, partial(function, *args, **kwargs))


@contextlib.contextmanager
def loading_meanwhile(module: str | None) -> Iterator[None]:
    """Import a module in a thread while the block runs, and wait for it on leaving.

    asyncssh spends a quarter of its import waiting for programs that look for C libraries. Our own imports fill that
    time. An error is passed over here, as the import that really needs the module raises it again.
    """
    if module is None or module in sys.modules:
        yield
        return
    loading = _threads.submit(importlib.import_module, module)
    try:
        yield
    finally:
        wait([loading])
