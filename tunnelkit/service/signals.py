"""Signals, for processes that are tunnelkit's own. The library sets no handler."""

import asyncio
import contextlib
import os
import signal
import sys
from collections.abc import Callable, Iterable, Iterator

STOP_SIGNALS = ("SIGTERM", "SIGINT", "SIGHUP")
_SENT_BY_KERNEL = 0x80


@contextlib.contextmanager
def handling(names: Iterable[str], handler: Callable[[int], None]) -> Iterator[None]:
    """Call `handler` on the loop for each of these signals. One that nohup made us ignore stays ignored."""
    loop = asyncio.get_running_loop()
    numbers = [getattr(signal, name) for name in names if hasattr(signal, name)]
    numbers = [n for n in numbers if n == signal.SIGINT or signal.getsignal(n) != signal.SIG_IGN]
    for number in numbers:
        if sys.platform == "win32":
            signal.signal(number, lambda number, _: loop.call_soon_threadsafe(handler, number))
        else:
            loop.add_signal_handler(number, handler, number)
    try:
        yield
    finally:
        for number in numbers:  # all that is left to do is to exit, and a late signal must not change the status
            if sys.platform != "win32":
                loop.remove_signal_handler(number)
            signal.signal(number, signal.SIG_IGN)


def leave_pid_1_to_an_init() -> None:
    """As PID 1, fork: the child returns to do the work, and the parent passes on signals and reaps every orphan.

    Reaping in the working process would race with its own waits for a ProxyCommand. Call this before any thread.
    """
    if sys.platform != "linux" or os.getpid() != 1:
        return
    watched = {signal.SIGCHLD, *(getattr(signal, name) for name in STOP_SIGNALS)}
    before = signal.pthread_sigmask(signal.SIG_BLOCK, watched)
    worker = os.fork()
    if not worker:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
        return
    stopping = False
    while True:
        info = signal.sigwaitinfo(watched)
        if info.si_signo != signal.SIGCHLD and info.si_code != _SENT_BY_KERNEL:  # a terminal's reached the child too
            stopping = stopping or info.si_signo == signal.SIGTERM
            os.kill(worker, info.si_signo)
        while (reaped := os.waitpid(-1, os.WNOHANG))[0]:
            if reaped[0] == worker:
                code = os.waitstatus_to_exitcode(reaped[1])
                os._exit(code if code >= 0 else 0 if stopping and code == -signal.SIGTERM else 128 - code)
