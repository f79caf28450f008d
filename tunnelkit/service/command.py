"""A local command that is told where a tunnel's forwards are, and gets each of our signals exactly once."""

import asyncio
import contextlib
import logging
import os
import re
import select
import subprocess
import sys
from collections.abc import Mapping, Sequence

from tunnelkit.addressing import Addressed, listener_of
from tunnelkit.config.settings import suggestion
from tunnelkit.offload import in_thread
from tunnelkit.status import Status
from tunnelkit.worker.limits import raise_descriptor_limit

log = logging.getLogger(__name__)

PASSED_SIGNALS = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2")
_PLACEHOLDER = re.compile(r"\{([a-z][a-z0-9_]*)\.(host|port|address|url)\}")
_SETTLE = 0.05
"""Some senders signal us and then the group, or each process in turn. Within this time that is one signal."""
_WITNESS_PATIENCE = 2.0


def fill_in(text: str, status: Status) -> str:
    """Replace `{NAME.port}` and its kin for the tunnel's own forwards. All other braces stay."""
    forwards = {
        forward.name: Addressed(forward.name, forward.kind, forward.target, listener_of(forward))
        for forward in status.forwards
    }

    def value(match: re.Match[str]) -> str:
        if match[1] in forwards:
            return str(getattr(forwards[match[1]], match[2]))
        if hint := suggestion(match[1], forwards):
            log.warning("%s is left as it is: no forward has that name.%s", match[0], hint)
        return match[0]

    return _PLACEHOLDER.sub(value, text)


def variables(status: Status) -> dict[str, str]:
    return {
        f"TUNNEL_{forward.name}_{member}".upper(): str(value)
        for forward in status.forwards
        for member, value in (("host", forward.host), ("port", forward.port), ("address", forward.address))
        if value is not None
    }


class Command:
    """The command shares our process group, so the terminal, pipelines and job control work as without us.

    A signal sent to the group (Ctrl-C, `timeout`, a CI runner) therefore reaches it already, while one sent to us
    alone must be passed on. A witness in the group tells which it was: it dies of the first kind.
    """

    def __init__(self) -> None:
        self.process: subprocess.Popen[bytes] | None = None
        self._witness: subprocess.Popen[bytes] | None = None
        self._pending: set[int] = set()

    async def run(self, words: Sequence[str], environment: Mapping[str, str]) -> int:
        """The status as a shell gives it: 128 + N for signal N, 126 if it cannot run, 127 if it is not found."""
        self._start_witness()
        try:
            try:
                # Descriptors that we inherited are meant for it; our own are not inheritable.
                self.process = subprocess.Popen(words, env=environment, close_fds=False)
            except OSError as error:
                missing = isinstance(error, FileNotFoundError)
                log.error("Cannot run %r: %s.", words[0], "command not found" if missing else error.strerror)
                return 127 if missing else 126
            raise_descriptor_limit()  # only now, so that the command keeps the limit that its user set
            status = await in_thread(self.process.wait)
            return status if status >= 0 else 128 - status
        finally:
            self._stop_witness()

    def signal(self, number: int) -> None:
        if not self._pending:
            asyncio.get_running_loop().call_later(_SETTLE, self._pass_on)
        self._pending.add(number)

    def _pass_on(self) -> None:
        pending, self._pending = self._pending, set()
        if self.process is None or self.process.returncode is not None or sys.platform == "win32":
            return
        with contextlib.suppress(ProcessLookupError):
            if (died := self._witness_status()) is not None:
                self._stop_witness()
                self._start_witness()
                if os.getpgid(self.process.pid) == os.getpgrp():
                    pending.discard(-died)
            for number in pending:
                os.kill(self.process.pid, number)

    def _witness_status(self) -> int | None:
        """On a busy machine it may not have had its turn to die. But with a fatal signal pending it cannot echo."""
        witness = self._witness
        if witness is None or witness.stdin is None or witness.stdout is None:
            return None
        with contextlib.suppress(BrokenPipeError):
            witness.stdin.write(b".")
            if not select.select([witness.stdout], [], [], _WITNESS_PATIENCE)[0] or witness.stdout.read(64):
                return None
        return witness.wait()

    def _start_witness(self) -> None:
        if sys.platform != "win32":
            with contextlib.suppress(OSError):  # with no shell, every signal is passed on
                self._witness = subprocess.Popen(
                    "ulimit -c 0; exec cat -u",
                    shell=True,
                    bufsize=0,
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.DEVNULL,
                    env={"PATH": os.environ.get("PATH", os.defpath)},
                )

    def _stop_witness(self) -> None:
        if self._witness is not None:
            with self._witness as witness:
                witness.kill()
            self._witness = None
