"""A ProxyCommand process, speaking SSH on one end of a socket pair."""

import asyncio
import contextlib
import contextvars
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable

import anyio

from tunnelkit.model.secrets import printable, public_environ
from tunnelkit.runtime.fork import Owner, keep_from_forks
from tunnelkit.runtime.threads import in_thread
from tunnelkit.ssh.notices import MAX_LINE, MAX_LINES
from tunnelkit.ssh.terminal import TerminalLoan, open_terminal

_KEPT_STDERR = 2048
_REST_OF_LINE = 0.2
"""How long the end of a line is waited for. A question has none."""
_INTERRUPTED = (-signal.SIGINT, 128 + signal.SIGINT)


class Proxy:
    """Owns the process, and all that it starts.

    `on_speech` gets its stderr, line by line. It gets an empty text when the command takes the terminal.
    """

    def __init__(self, command: str, on_speech: Callable[[str], None], may_use_terminal: bool) -> None:
        """Start the command. Whoever takes `socket` closes it. Raises OSError."""
        self._owner = Owner()
        self._loop = asyncio.get_running_loop()
        self._on_speech: Callable[[str], None] | None = on_speech
        self._stderr = b""
        self._unfinished = b""
        self._timer: asyncio.TimerHandle | None = None
        self._loan: TerminalLoan | None = None
        self.socket, theirs = socket.socketpair()
        keep_from_forks(self.socket)
        with theirs, contextlib.ExitStack() as undo:
            undo.enter_context(self.socket)
            terminal = open_terminal() if may_use_terminal else None
            if terminal is not None:
                undo.callback(os.close, terminal)
            # Outside our process group it does not get the terminal's Ctrl-C, which the tunnel may have to outlive.
            self._process = subprocess.Popen(
                command,
                shell=True,
                executable=None if sys.platform == "win32" else os.environ.get("SHELL") or None,
                stdin=theirs.fileno(),
                stdout=theirs.fileno(),
                stderr=subprocess.PIPE,
                bufsize=0,
                env=public_environ(),
                start_new_session=terminal is None,
                process_group=None if terminal is None else 0,
            )
            undo.pop_all()
        if terminal is not None:
            self._loan = TerminalLoan(terminal, self._process, lambda: on_speech(""))
        run = contextvars.copy_context().run
        self._reader = threading.Thread(target=run, args=[self._read_stderr], name="tunnelkit-proxy", daemon=True)
        self._reader.start()

    @property
    def report(self) -> str:
        """How the command ended and what it said last, as the end of an error message."""
        status = self._process.returncode
        said = printable(self._stderr.decode(errors="replace"), _KEPT_STDERR)[-500:]
        ended = f"exited with status {status}" if status is not None and status >= 0 else "was running"
        return f"\nIts ProxyCommand {ended}" + (f" and said: {said}" if said else " and said nothing.")

    async def passed_socket(self) -> socket.socket:
        """The connection that the command hands over, under ProxyUseFdpass. Raises OSError."""
        with self.socket:
            await anyio.wait_readable(self.socket.fileno())
            _, descriptors, _, _ = socket.recv_fds(self.socket, 1, 1)
        if not descriptors:
            raise ConnectionAbortedError("it passed no socket, though ProxyUseFdpass is on")
        os.set_inheritable(descriptors[0], False)
        sock = socket.socket(fileno=descriptors[0])
        keep_from_forks(sock)
        return sock

    def take_terminal_back(self) -> bool:
        """Returns whether the command had it."""
        loan = self._loan
        self._loan = None
        return loan is not None and loan.end()

    async def aclose(self) -> None:
        """End the command with all that it started, and reap it, even if this call is cancelled."""
        if self._owner.was_forked:
            return
        had_terminal = self.take_terminal_back()
        self._say_the_rest()
        self._on_speech = None  # What it says as it is being killed is of no use.
        await in_thread(self._stop)
        if had_terminal and self._process.returncode in _INTERRUPTED:  # That Ctrl-C was meant for us too.
            os.killpg(os.getpgrp(), signal.SIGINT)

    def _stop(self) -> None:
        if self._process.returncode is not None:
            return
        # Signals go out before the leader is reaped: until then the group's id cannot have been reused.
        for name, patience in (("SIGTERM", 0.1), ("SIGKILL", 0.5)):
            self._reader.join(patience)
            with contextlib.suppress(OSError):
                if sys.platform == "win32":
                    self._process.kill()
                else:
                    os.killpg(self._process.pid, getattr(signal, name))
        self._process.wait()
        self._reader.join(0.2)

    def _read_stderr(self) -> None:
        """Runs in a thread. It reads to the end, so that the command never blocks, but passes on only so much."""
        assert self._process.stderr is not None
        passed_on = 0
        with self._process.stderr as pipe:
            while chunk := pipe.read(MAX_LINE):
                self._stderr = (self._stderr + chunk)[-_KEPT_STDERR:]
                passed_on += len(chunk)
                if passed_on <= MAX_LINE * MAX_LINES:
                    with contextlib.suppress(RuntimeError):  # The loop has closed.
                        self._loop.call_soon_threadsafe(self._heard, chunk)

    def _heard(self, chunk: bytes) -> None:
        lines, _, self._unfinished = (self._unfinished + chunk).rpartition(b"\n")
        self._say(lines)
        if self._timer is not None:
            self._timer.cancel()
        if self._unfinished:
            self._timer = self._loop.call_later(_REST_OF_LINE, self._say_the_rest)

    def _say_the_rest(self) -> None:
        self._say(self._unfinished)
        self._unfinished = b""

    def _say(self, data: bytes) -> None:
        if data and self._on_speech is not None:
            self._on_speech(data.decode(errors="replace"))
