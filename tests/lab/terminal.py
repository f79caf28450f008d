"""The real command, with a pseudo-terminal as its controlling terminal."""

import os
import select
import subprocess
import sys
import termios

from tests.lab.command import TUNNELKIT
from tests.lab.waiting import PATIENCE, until

_TAKE_TERMINAL = (
    "import fcntl,os,sys,termios; fcntl.ioctl(2, termios.TIOCSCTTY, 0); os.execv(sys.argv[1], sys.argv[1:])"
)


class OnTerminal(subprocess.Popen):
    """`screen` is all that the terminal has shown. Leaving the block kills the command."""

    def __init__(self, *arguments, stdin=None):
        self._ours, self._theirs = os.openpty()
        self.screen, self._seen = "", 0
        command = [sys.executable, "-S", "-c", _TAKE_TERMINAL, TUNNELKIT, *map(str, arguments)]
        stdin = self._theirs if stdin is None else stdin
        super().__init__(command, stdin=stdin, stdout=self._theirs, stderr=self._theirs, start_new_session=True)

    @property
    def echoes(self):
        return bool(termios.tcgetattr(self._ours)[3] & termios.ECHO)

    def answer(self, question, keys):
        """Wait for a question that has not been answered yet, and type."""
        try:
            until(lambda: question in self._read()[self._seen :], repr(question))
        except AssertionError as error:
            raise AssertionError(f"{error}; the screen shows {self.screen!r}") from None
        self._seen = len(self.screen)
        os.write(self._ours, keys.encode())

    def finish(self):
        status = self.wait(PATIENCE)
        os.write(self._theirs, b"<end>")  # output takes a moment to cross the terminal
        until(lambda: "<end>" in self._read(), "the last output")
        return status

    def _read(self):
        while select.select([self._ours], [], [], 0)[0]:
            self.screen += os.read(self._ours, 65536).decode(errors="replace")
        return self.screen

    def __exit__(self, *error):
        self.kill()
        super().__exit__(*error)
        os.close(self._ours)
        os.close(self._theirs)
