"""Running the real `tunnelkit` command."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.lab.programs import skip_if_quick
from tests.lab.waiting import PATIENCE, until

TUNNELKIT = str(Path(sys.executable).with_name("tunnelkit"))
COMMAND = [sys.executable, "-m", "tunnelkit_cli"] if sys.platform == "win32" else [TUNNELKIT]


def tunnelkit(*arguments, env=None, input="", **options):
    """Run to the end, with no terminal. `env` is added to the test's own."""
    skip_if_quick()
    return subprocess.run(
        [*COMMAND, *map(str, arguments)],
        env=os.environ | (env or {}),
        input=input,
        text=isinstance(input, str),
        capture_output=True,
        timeout=2 * PATIENCE,
        start_new_session=True,
        **options,
    )


def tab_variables(typed, shell="bash"):
    """The variables with which a shell starts the command, for a Tab after `tunnelkit` and these characters."""
    line = f"tunnelkit {typed}"
    if shell == "bash":
        return {"_TUNNELKIT_COMPLETE": "complete_bash", "COMP_WORDS": line, "COMP_CWORD": str(line.count(" "))}
    action = {"_TYPER_COMPLETE_FISH_ACTION": "get-args"}
    return {"_TUNNELKIT_COMPLETE": f"complete_{shell}", "_TYPER_COMPLETE_ARGS": line, **action}


class Running(subprocess.Popen):
    """The command in the background, in its own session. Leaving the block kills it."""

    def __init__(self, *arguments, env=None, **options):
        skip_if_quick()
        self._log = tempfile.NamedTemporaryFile()  # noqa: SIM115  (closed on leaving)
        super().__init__(
            [*COMMAND, *map(str, arguments)],
            env=os.environ | (env or {}),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=self._log,
            text=True,
            start_new_session=True,
            **options,
        )

    @property
    def log(self):
        """Its stderr so far."""
        return Path(self._log.name).read_text(errors="replace")

    def ready(self):
        """The next line of `--json` output."""
        line = self.stdout.readline()
        assert line, f"it exited with {self.wait()}: {self.log}"
        return json.loads(line)

    def wait_for_log(self, text):
        try:
            until(lambda: text in self.log, f"{text!r} in the log")
        except AssertionError as error:
            error.add_note(self.log)
            raise

    def __exit__(self, *error):
        with contextlib.closing(self._log):
            self.kill()
            super().__exit__(*error)
