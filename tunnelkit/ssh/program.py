"""The one way to run a helper program.

The helpers are `Match exec`, `KnownHostsCommand`, `ProxyCommand`, `SSH_ASKPASS` and `ssh-keygen`. None of them inherits
tunnelkit's secret variables, none can fill our memory with its output, and each is ended and reaped by its owner.
"""

import contextlib
import contextvars
import io
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any

from tunnelkit.model.secrets import printable, public_environ
from tunnelkit.runtime import windows
from tunnelkit.runtime.threads import DaemonThreads

_CHUNK = 4096
_KEPT_STDERR = 500


class Program:
    """A running helper program. Its owner must call `finish` or `stop`.

    A `command` that is a string runs in the user's shell. `options` go to `subprocess.Popen`; by default the program
    has no input, and its stdout and stderr come to us. `on_stderr` is called, in another thread, with each chunk of
    stderr. Raises OSError if the program cannot be started.
    """

    def __init__(
        self, command: str | Sequence[str], on_stderr: Callable[[bytes], None] = lambda chunk: None, **options: Any
    ) -> None:
        is_script = isinstance(command, str)
        is_posix = sys.platform != "win32"
        self._leads_group = options.get("start_new_session") or options.get("process_group") == 0
        if sys.platform == "win32" and self._leads_group:
            options["creationflags"] = subprocess.CREATE_NEW_PROCESS_GROUP
        options = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
        self.process: subprocess.Popen[bytes] = subprocess.Popen(
            command,
            shell=is_script,
            executable=(os.environ.get("SHELL") or None) if is_script and is_posix else None,
            bufsize=0,
            env=public_environ(),
            **options,
        )
        self._stderr = b""
        self._reader = threading.Thread(
            target=contextvars.copy_context().run, args=[self._read_stderr, on_stderr], name="tunnelkit", daemon=True
        )
        self._reader.start()

    @property
    def said(self) -> str:
        """The end of the program's stderr so far, made safe for one line of a message."""
        return printable(self._stderr.decode(errors="replace"))

    def finish(self, timeout: float | None, limit: int = 0, input: bytes = b"") -> bytes:
        """Wait for the program to exit, and return its stdout. Blocks. `input` needs the option `stdin=PIPE`.

        A program that prints more than `limit` bytes is stopped, and `limit` + 1 bytes are returned. One that takes
        longer than `timeout` seconds is stopped too, and TimeoutError is raised.
        """
        try:
            # A thread does the reading, because a daemon that the program left behind may hold the pipe open for ever.
            return DaemonThreads().submit(self._communicate, input, limit).result(timeout)
        finally:
            self.stop()

    def stop(self) -> None:
        """End the program unless it has been reaped already, and reap it. Blocks for up to a second.

        If the program leads a process group, the whole group gets SIGTERM and then SIGKILL.
        """
        if self._leads_group and self.process.returncode is None:
            self._reader.join(0.1)
            self._end_group()
        self.process.kill()
        self.process.wait()
        self._reader.join(0.2)

    def _end_group(self) -> None:
        """Call this before the leader is reaped, because until then the group's id cannot be reused."""
        if sys.platform == "win32":
            return windows.end_with_descendants(self.process.pid) if self._reader.is_alive() else None
        with contextlib.suppress(OSError):
            os.killpg(self.process.pid, signal.SIGTERM)
            self._reader.join(0.5)
            os.killpg(self.process.pid, signal.SIGKILL)

    def _communicate(self, input: bytes, limit: int) -> bytes:
        process: Any = self.process
        if process.stdin:
            with contextlib.suppress(BrokenPipeError), process.stdin:
                process.stdin.write(input)
        with io.BufferedReader(process.stdout or io.BytesIO()) as stdout:
            output = stdout.read(limit + 1)
        if len(output) <= limit:
            process.wait()
        return output

    def _read_stderr(self, on_stderr: Callable[[bytes], None]) -> None:
        """Read stderr to its end, so that the program never blocks on it, and keep the last part."""
        with self.process.stderr or io.BytesIO() as pipe:
            while chunk := pipe.read(_CHUNK):
                self._stderr = (self._stderr + chunk)[-_KEPT_STDERR:]
                on_stderr(chunk)
