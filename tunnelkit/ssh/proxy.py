"""A ProxyCommand process, speaking SSH on one end of a socket pair."""

import contextlib
import logging
import os
import signal
import socket
import subprocess
import sys
import threading

from tunnelkit.model.secrets import printable, public_environ
from tunnelkit.runtime.fork import Owner, keep_from_forks
from tunnelkit.runtime.threads import in_thread

log = logging.getLogger(__name__)

_KEPT_STDERR = 2048


class Proxy:
    """Owns the process, and all that it starts."""

    def __init__(self, command: str) -> None:
        """Start the command. Whoever takes `socket` closes it. Raises OSError."""
        self.socket, theirs = socket.socketpair()
        keep_from_forks(self.socket)
        self._owner = Owner()
        self._stderr = b""
        with theirs:
            try:
                # In its own session it does not get the terminal's Ctrl-C, which the tunnel may have to outlive.
                self._process = subprocess.Popen(
                    command,
                    shell=True,
                    executable=None if sys.platform == "win32" else os.environ.get("SHELL") or None,
                    stdin=theirs.fileno(),
                    stdout=theirs.fileno(),
                    stderr=subprocess.PIPE,
                    bufsize=0,
                    env=public_environ(),
                    start_new_session=True,
                )
            except OSError:
                self.socket.close()
                raise
        self._reader = threading.Thread(target=self._read_stderr, name="tunnelkit-proxy", daemon=True)
        self._reader.start()

    @property
    def report(self) -> str:
        """How the command ended and what it said last, as the end of an error message."""
        status = self._process.returncode
        said = printable(self._stderr.decode(errors="replace"), _KEPT_STDERR)[-500:]
        ended = f"exited with status {status}" if status is not None and status >= 0 else "was running"
        return f"\nIts ProxyCommand {ended}" + (f" and said: {said}" if said else " and said nothing.")

    async def aclose(self) -> None:
        """End the command with all that it started, and reap it, even if this call is cancelled."""
        if not self._owner.was_forked:
            await in_thread(self._stop)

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
        assert self._process.stderr is not None
        with self._process.stderr as pipe:
            while chunk := pipe.read(_KEPT_STDERR):
                self._stderr = (self._stderr + chunk)[-_KEPT_STDERR:]
                log.debug("ProxyCommand: %s", printable(chunk.decode(errors="replace")))
