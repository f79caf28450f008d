"""A program on a terminal of its own, for a test to type at."""

import contextlib
import os
import select
import signal
import subprocess
import sys
import termios

from tests.lab.processes import in_session, state
from tests.lab.waiting import PATIENCE

CTRL_C, CTRL_Z = "\x03", "\x1a"

_TAKE_TERMINAL = """
import os, signal, sys
stdin = os.dup(0)
os.login_tty(2)
os.dup2(stdin, 0)
for number in (signal.SIGINT, signal.SIGQUIT, signal.SIGHUP, signal.SIGTSTP):
    signal.signal(number, signal.SIG_DFL)
os.execvp(sys.argv[1], sys.argv[1:])
"""


class Keyboard:
    def __init__(self, *command, env=None, stdin=None):
        self._ours, self._theirs = os.openpty()
        termios.tcsetwinsize(self._theirs, (40, 160))
        self.process = subprocess.Popen(
            [sys.executable, "-IS", "-c", _TAKE_TERMINAL, *map(str, command)],
            stdin=self._theirs if stdin is None else stdin,
            stderr=self._theirs,
            env=os.environ | {"TERM": "xterm"} | (env or {}),
        )
        self.screen, self._seen = "", 0
        self._poll = select.poll()
        self._poll.register(self._ours, select.POLLIN)

    def type(self, text):
        os.write(self._ours, text.encode())

    def answer(self, question, keys):
        self.expect(question)
        self.type(keys)

    def expect(self, text):
        """Read until this appears. Returns what came before it, since the last call."""
        while (at := self.screen.find(text, self._seen)) < 0:
            assert self._read(PATIENCE), f"no {text!r} in {self.screen!r}"
        before, self._seen = self.screen[self._seen : at], at + len(text)
        return before

    def wait(self):
        """The exit status. All that it wrote is then on `screen`."""
        while self.process.poll() is None:
            self._read(0.01)
        os.write(self._theirs, b"<end>")  # output takes a moment to cross the terminal
        self.expect("<end>")
        self.screen = self.screen.removesuffix("<end>")
        return self.process.returncode

    @property
    def echoes(self):
        return bool(termios.tcgetattr(self._theirs)[3] & termios.ECHO)

    @property
    def is_at_rest(self):
        """Whether every process on the terminal is asleep."""
        return all(state(pid) == "S" for pid in in_session(self.process.pid))

    def _read(self, patience):
        if ready := self._poll.poll(patience * 1000):
            self.screen += os.read(self._ours, 65536).decode(errors="replace")
        return bool(ready)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        for pid in in_session(self.process.pid):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        self.process.kill()
        self.process.wait()
        os.close(self._ours)
        os.close(self._theirs)
