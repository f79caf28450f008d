"""Lending the terminal to a ProxyCommand that has a question, such as a passphrase.

The command has a process group of its own, so that it outlives Ctrl-C. The system stops such a group when it touches
the terminal. It is then made the foreground and continued, as a shell would do.
"""

import asyncio
import contextlib
import os
import signal
import subprocess
from collections.abc import Callable

_POLL = 0.03


def open_terminal() -> int | None:
    """A descriptor of this process's terminal, if it has one and can lend it."""
    if hasattr(os, "waitid"):
        with contextlib.suppress(OSError):
            return os.open("/dev/tty", os.O_RDWR)
    return None


class TerminalLoan:
    """Owns the `terminal` descriptor, and watches the leader of a process group until `end`."""

    def __init__(self, terminal: int, process: subprocess.Popen[bytes], on_lent: Callable[[], None]) -> None:
        self._terminal = terminal
        self._group = process.pid
        self._on_lent = on_lent
        self._restore: Callable[[], None] | None = None
        self._timer = asyncio.get_running_loop().call_later(_POLL, self._look)

    def end(self) -> bool:
        """Take the terminal back, as it was. Returns whether it had been lent."""
        self._timer.cancel()
        if self._restore is not None:
            self._restore()
        os.close(self._terminal)
        return self._restore is not None

    def _look(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(_POLL, self._look)
        with contextlib.suppress(OSError):  # The terminal has hung up, or the command has ended.
            is_stopped = os.waitid(os.P_PID, self._group, os.WSTOPPED | os.WNOHANG) is not None
            if is_stopped and os.tcgetpgrp(self._terminal) == os.getpgrp():
                self._lend()
            if is_stopped:  # If the terminal is not ours to lend just now, it stops again.
                os.killpg(self._group, signal.SIGCONT)

    def _lend(self) -> None:
        import termios

        modes = termios.tcgetattr(self._terminal)

        def restore() -> None:
            # By now we are the background, and would be stopped for this.
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTTOU])
            with contextlib.suppress(OSError, termios.error):
                if os.tcgetpgrp(self._terminal) == self._group:
                    os.tcsetpgrp(self._terminal, os.getpgrp())
                    termios.tcsetattr(self._terminal, termios.TCSANOW, modes)
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

        os.tcsetpgrp(self._terminal, self._group)
        self._restore = restore
        self._on_lent()
