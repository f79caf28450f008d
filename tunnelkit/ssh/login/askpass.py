"""SSH_ASKPASS: a program that puts a question to the person, and prints the answer."""

import contextlib
import logging
import os
import subprocess

from tunnelkit.model.events import Prompt
from tunnelkit.model.secrets import public_environ
from tunnelkit.runtime.threads import in_thread

log = logging.getLogger(__name__)

MAX_ANSWER = 4096


def is_forced() -> bool:
    return _requirement() == "force" and bool(os.environ.get("SSH_ASKPASS"))


def is_wanted(has_terminal: bool) -> bool:
    """Whether ssh would ask through the program."""
    if not os.environ.get("SSH_ASKPASS") or _requirement() == "never":
        return False
    has_display = bool(os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY"))
    return is_forced() or (has_display and (_requirement() == "prefer" or not has_terminal))


async def ask(prompt: Prompt) -> str | None:
    """An `on_prompt`. A program that fails has been cancelled by the person."""
    program = os.environ["SSH_ASKPASS"]
    try:
        process = subprocess.Popen(
            [program, prompt.text], stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, env=public_environ()
        )
    except OSError as error:
        log.warning("Cannot run SSH_ASKPASS, %s: %s.", program, error.strerror)
        return None
    try:
        return await in_thread(_answer_of, process)
    finally:
        with contextlib.suppress(OSError):
            process.kill()


def _answer_of(process: subprocess.Popen[bytes]) -> str | None:
    assert process.stdout is not None
    with process:
        said = process.stdout.read(MAX_ANSWER)
    return None if process.returncode else os.fsdecode([*said.splitlines(), b""][0])


def _requirement() -> str:
    return os.environ.get("SSH_ASKPASS_REQUIRE", "").lower()
