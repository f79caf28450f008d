"""The loan of our terminal to a ProxyCommand that has a question, such as a passphrase.

The command has a process group of its own, so that it outlives Ctrl-C. The kernel stops a background group that reads
the terminal. We watch for that, make the group the foreground one and let it continue, as a shell's `fg` would.
"""

import asyncio
import contextlib
import os
import signal
import sys
from collections.abc import Callable
from typing import Any

if sys.platform != "win32":
    import termios

_TERMINAL = "/dev/tty"
_POLL = 0.03


def can_lend_terminal() -> bool:
    """Return whether this process has a terminal, and the system can tell us when a child stops for want of it."""
    with contextlib.suppress(OSError), open(_TERMINAL, "r+b", buffering=0):
        return hasattr(os, "waitid")
    return False


class TerminalLoan:
    """Gives the terminal to the process `group` if the kernel stops its leader for using it, until `end` is called.

    `on_lent` is called when the group gets the terminal.
    """

    def __init__(self, group: int, on_lent: Callable[[], None]) -> None:
        self._group = group
        self._on_lent = on_lent
        self._modes: list[Any] | None = None
        """The terminal's modes from before the loan, or None if it has not been lent."""
        self._timer = asyncio.get_running_loop().call_later(_POLL, self._poll)

    def end(self) -> bool:
        """Take the terminal back, with the modes that it had, and return whether it had been lent."""
        self._timer.cancel()
        if self._modes is None:
            return False
        # We are the background group by now, and SIGTTOU would stop us for changing the terminal.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTTOU])
        with contextlib.suppress(OSError, termios.error), open(_TERMINAL, "r+b", buffering=0) as terminal:
            if os.tcgetpgrp(terminal.fileno()) == self._group:
                os.tcsetpgrp(terminal.fileno(), os.getpgrp())
                termios.tcsetattr(terminal, termios.TCSANOW, self._modes)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        return True

    def _poll(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(_POLL, self._poll)
        with contextlib.suppress(OSError, termios.error):  # The terminal has hung up, or the command has ended.
            if os.waitid(os.P_PID, self._group, os.WSTOPPED | os.WNOHANG) is not None:
                self._lend()
                os.killpg(self._group, signal.SIGCONT)  # If the terminal was not ours to lend, it stops again.

    def _lend(self) -> None:
        with open(_TERMINAL, "r+b", buffering=0) as terminal:
            if os.tcgetpgrp(terminal.fileno()) == os.getpgrp():
                self._modes = termios.tcgetattr(terminal)
                os.tcsetpgrp(terminal.fileno(), self._group)
                self._on_lent()
