"""A ProxyCommand: a helper program that carries SSH over one end of a socket pair."""

import asyncio
import contextlib
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Callable

import anyio

from tunnelkit.runtime import windows
from tunnelkit.runtime.fork import Owner, keep_from_forks
from tunnelkit.runtime.threads import in_thread
from tunnelkit.ssh.notices import MAX_LINE, MAX_LINES
from tunnelkit.ssh.program import Program
from tunnelkit.ssh.terminal import TerminalLoan, can_lend_terminal

_REST_OF_LINE = 0.2
"""Seconds to wait for a newline before showing a partial line of stderr, which may be a prompt."""


class Proxy:
    """A running ProxyCommand. It owns the process and all that the process starts, until `aclose`.

    Whoever takes `socket` closes it. `on_speech` is called with the command's stderr, in whole lines where possible,
    and with an empty string when the command takes the terminal. Raises OSError if the command cannot be started.
    """

    def __init__(self, command: str, on_speech: Callable[[str], None], may_use_terminal: bool) -> None:
        self._owner = Owner()
        self._loop = asyncio.get_running_loop()
        self._on_speech: Callable[[str], None] | None = on_speech
        self._stderr_size = 0
        self._partial_line = b""
        self._timer: asyncio.TimerHandle | None = None
        has_terminal = may_use_terminal and can_lend_terminal()
        self.socket, theirs = socket.socketpair()
        keep_from_forks(self.socket)
        with theirs, contextlib.ExitStack() as undo:
            undo.enter_context(self.socket)
            # Outside our process group the command does not get Ctrl-C, which the tunnel may have to outlive. It
            # stays in our session only if it may need the terminal.
            streams = subprocess.PIPE if sys.platform == "win32" else theirs.fileno()
            self._program = Program(
                command,
                self._pass_to_loop,
                stdin=streams,
                stdout=streams,
                start_new_session=not has_terminal,
                process_group=0 if has_terminal else None,
            )
            if (process := self._program.process).stdin and process.stdout:
                windows.join_pipes(theirs.dup(), process.stdin, process.stdout)
            undo.pop_all()
        self._loan = TerminalLoan(self._program.process.pid, lambda: on_speech("")) if has_terminal else None

    @property
    def report(self) -> str:
        """A line to end an error message with: how the command ended, and what it said last."""
        status = self._program.process.returncode
        said = self._program.said
        ended = f"exited with status {status}" if status is not None and status >= 0 else "was running"
        return f"\nIts ProxyCommand {ended}" + (f" and said: {said}" if said else " and said nothing.")

    async def passed_socket(self) -> socket.socket:
        """Receive the connection that the command hands over under ProxyUseFdpass. The caller closes it.

        Raises OSError.
        """
        with self.socket:
            if sys.platform == "win32":
                raise ConnectionAbortedError("ProxyUseFdpass needs a Unix system")
            await anyio.wait_readable(self.socket.fileno())
            _, descriptors, _, _ = socket.recv_fds(self.socket, 1, 1)
        if not descriptors:
            raise ConnectionAbortedError("it passed no socket, though ProxyUseFdpass is on")
        os.set_inheritable(descriptors[0], False)
        sock = socket.socket(fileno=descriptors[0])
        keep_from_forks(sock)
        return sock

    def take_terminal_back(self) -> bool:
        """Stop lending the terminal to the command, and return whether the command had it."""
        loan, self._loan = self._loan, None
        return loan is not None and loan.end()

    async def aclose(self) -> None:
        """End the command with all that it started, and reap it, even if this call is cancelled."""
        if self._owner.was_forked:
            return
        had_terminal = self.take_terminal_back()
        self._say_partial_line()
        self._on_speech = None  # What the command says as it is being killed would only confuse.
        await in_thread(self._program.stop)
        was_interrupted = self._program.process.returncode in (-signal.SIGINT, 128 + signal.SIGINT)
        if sys.platform != "win32" and had_terminal and was_interrupted:
            os.killpg(os.getpgrp(), signal.SIGINT)  # The person pressed Ctrl-C at its prompt, and meant us too.

    def _pass_to_loop(self, chunk: bytes) -> None:
        """Hand a chunk of stderr from the reading thread to the loop, until there is more than would be shown."""
        self._stderr_size += len(chunk)
        if self._stderr_size <= MAX_LINE * MAX_LINES:
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                self._loop.call_soon_threadsafe(self._heard, chunk)

    def _heard(self, chunk: bytes) -> None:
        lines, _, self._partial_line = (self._partial_line + chunk).rpartition(b"\n")
        self._say(lines)
        if self._timer is not None:
            self._timer.cancel()
        self._timer = self._loop.call_later(_REST_OF_LINE, self._say_partial_line)

    def _say_partial_line(self) -> None:
        self._say(self._partial_line)
        self._partial_line = b""

    def _say(self, data: bytes) -> None:
        if data and self._on_speech is not None:
            self._on_speech(data.decode(errors="replace"))
