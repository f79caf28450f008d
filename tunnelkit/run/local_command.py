"""Running a local command, so that it gets each signal that tunnelkit gets exactly once."""

import asyncio
import contextlib
import logging
import os
import select
import shutil
import subprocess
import sys
from collections.abc import Mapping, Sequence
from typing import Protocol

from tunnelkit.runtime import signals
from tunnelkit.runtime.limits import raise_descriptor_limit
from tunnelkit.runtime.threads import in_thread

log = logging.getLogger(__name__)

PASSED_SIGNALS = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGBREAK")
"""The signals that `tunnelkit run` passes on to its command."""
_SETTLE = 0.05
"""How many seconds to wait before passing a signal on.

Some senders signal tunnelkit and then its group, or each process in turn. Repeats within this time count as one.
"""
_WITNESS_PATIENCE = 2.0
_CANNOT_RUN = 126
_NOT_FOUND = 127


class Process(Protocol):
    """A command's process, however it is started."""

    pid: int

    async def start(self, words: Sequence[str], environment: Mapping[str, str]) -> None:
        """Start the command. Raises OSError if it cannot be executed."""

    def send_signal(self, number: int) -> None:
        """Signal the command, unless it has ended."""

    async def wait(self) -> int:
        """Return the command's exit status, or -N if signal N has ended it."""


class ChildProcess:
    """A Process that is tunnelkit's own child."""

    pid: int
    _child: subprocess.Popen[bytes]

    async def start(self, words: Sequence[str], environment: Mapping[str, str]) -> None:
        # Descriptors that tunnelkit inherited are meant for the command. Its own are not inheritable.
        # Windows by itself finds only an .exe, and so not the .cmd that starts npm or gcloud.
        found = shutil.which(words[0]) if sys.platform == "win32" else None
        self._child = subprocess.Popen([found or words[0], *words[1:]], env=environment, close_fds=False)
        self.pid = self._child.pid

    def send_signal(self, number: int) -> None:
        self._child.send_signal(number)

    async def wait(self) -> int:
        return await in_thread(self._child.wait)


class LocalCommand:
    """Runs a local command, and passes on the signals that tunnelkit has had and the command has not.

    The command shares tunnelkit's process group, so the terminal, pipelines and job control work as without tunnelkit.
    A signal sent to the group (Ctrl-C, `timeout`, a CI runner) therefore reaches the command by itself, while one sent
    to tunnelkit alone must be passed on. To tell them apart, an idle `cat`, called the witness, runs in the same group.
    If a signal has killed the witness, it was sent to the group.
    """

    def __init__(self) -> None:
        self.process: Process | None = None
        """The command's process, once it has started."""
        self.witness: subprocess.Popen[bytes] | None = None
        self._pending: set[int] = set()

    async def run(self, words: Sequence[str], environment: Mapping[str, str], process: Process) -> int:
        """Run the command, and return its status as a shell does: 128 + N for signal N, 126 or 127 if it cannot run."""
        self._start_witness()
        try:
            try:
                await process.start(words, environment)
            except OSError as error:
                missing = isinstance(error, FileNotFoundError)
                log.error("Cannot run %r: %s.", words[0], "command not found" if missing else error.strerror)
                return _NOT_FOUND if missing else _CANNOT_RUN
            self.process = process
            raise_descriptor_limit()  # This comes after the start, so the command keeps the limit that its user set.
            status = await process.wait()
            return status if status >= 0 else signals.exit_code(-status)
        finally:
            self._stop_witness()

    def signal(self, number: int) -> None:
        """Note a signal that tunnelkit has had. It is passed on in a moment, unless the command has had it too."""
        if not self._pending:
            asyncio.get_running_loop().call_later(_SETTLE, self.pass_on)
        self._pending.add(number)

    def pass_on(self) -> None:
        """Send the command each signal that tunnelkit has had and the command has not."""
        pending = self._pending
        self._pending = set()
        if self.process is None or sys.platform == "win32":
            return
        with contextlib.suppress(ProcessLookupError):
            if (died := self._witness_status()) is not None:
                self._stop_witness()
                self._start_witness()
                if os.getpgid(self.process.pid) == os.getpgrp():
                    pending.discard(-died)
            for number in pending:
                self.process.send_signal(number)

    def _witness_status(self) -> int | None:
        """Return the witness's exit status, or None if it is alive or there is none.

        Polling is not enough: on a busy machine, a witness that was signalled may not have been scheduled to die yet.
        So this sends it a byte, which a process with a fatal signal pending cannot echo.
        """
        witness = self.witness
        if witness is None or witness.stdin is None or witness.stdout is None:
            return None
        with contextlib.suppress(BrokenPipeError):
            witness.stdin.write(b".")
            if not select.select([witness.stdout], [], [], _WITNESS_PATIENCE)[0] or witness.stdout.read(64):
                return None
        return witness.wait()

    def _start_witness(self) -> None:
        if sys.platform != "win32":
            with contextlib.suppress(OSError):  # With no shell there is no witness, and every signal is passed on.
                self.witness = subprocess.Popen(
                    "ulimit -c 0; exec cat -u",
                    shell=True,
                    bufsize=0,
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.DEVNULL,
                    env={"PATH": os.environ.get("PATH", os.defpath)},
                )

    def _stop_witness(self) -> None:
        if self.witness is not None:
            with self.witness as witness:
                witness.kill()
            self.witness = None
