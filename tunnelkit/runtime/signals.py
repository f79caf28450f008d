"""Signals, for processes that are tunnelkit's own. The library sets no handler."""

import asyncio
import contextlib
import os
import signal
import sys
from collections.abc import Callable, Iterable, Iterator

from tunnelkit.runtime import windows

STOP_SIGNALS = ("SIGTERM", "SIGINT", "SIGHUP", "SIGBREAK")
"""Each system has only some of these."""
_SENT_BY_KERNEL = 0x80


def exit_code(number: int) -> int:
    """Return what a shell reports for a process that this signal ended."""
    return 128 + number


@contextlib.contextmanager
def handling(names: Iterable[str], handler: Callable[[int], None]) -> Iterator[None]:
    """Call `handler` on the loop for each of these signals. One that nohup made us ignore stays ignored."""
    loop = asyncio.get_running_loop()
    numbers = [getattr(signal, name) for name in names if hasattr(signal, name)]
    numbers = [n for n in numbers if n == signal.SIGINT or signal.getsignal(n) != signal.SIG_IGN]
    with contextlib.ExitStack() as undo:
        for number in numbers:  # All that is left to do afterwards is to exit, and a late signal must not change how.
            undo.callback(signal.signal, number, signal.SIG_IGN)
            if sys.platform != "win32":
                loop.add_signal_handler(number, handler, number)
                undo.callback(loop.remove_signal_handler, number)
        if sys.platform == "win32":
            undo.enter_context(windows.calling_on_signals(numbers, handler))
        yield


def leave_pid_1_to_an_init() -> None:
    """As PID 1, fork: the child returns to do the work, and the parent passes on signals and reaps every orphan.

    Reaping in the working process would race with its own waits for a ProxyCommand. Call this before any thread.
    """
    if sys.platform != "linux" or os.getpid() != 1:
        return
    watched = {signal.SIGCHLD, *(getattr(signal, name) for name in STOP_SIGNALS if hasattr(signal, name))}
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # If it stayed ignored, the worker's end would go unseen.
    before = signal.pthread_sigmask(signal.SIG_BLOCK, watched)
    at_terminal = os.isatty(0) or os.isatty(2)
    worker = os.fork()
    if not worker:
        if not at_terminal:  # A signal to the whole group would come twice, and the second would end the drain.
            os.setsid()
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
        return
    while True:
        info = signal.sigwaitinfo(watched)
        worker_has_it = at_terminal and info.si_signo == signal.SIGINT and info.si_code == _SENT_BY_KERNEL  # Ctrl-C
        if info.si_signo != signal.SIGCHLD and not worker_has_it:
            os.kill(worker, info.si_signo)
        while (reaped := os.waitpid(-1, os.WNOHANG))[0]:
            if reaped[0] == worker:
                code = os.waitstatus_to_exitcode(reaped[1])
                if code == -signal.SIGTERM:  # The worker was stopped before it had a handler.
                    code = 0
                os._exit(code if code >= 0 else exit_code(-code))
