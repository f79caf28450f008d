"""SSH_ASKPASS: a program that puts a question to the person, and prints the answer."""

import logging
import os

from tunnelkit.model.events import Prompt
from tunnelkit.runtime.threads import in_thread
from tunnelkit.ssh.program import Program

log = logging.getLogger(__name__)

MAX_ANSWER = 4096
"""The most bytes that are read of the program's answer."""


def is_forced() -> bool:
    """Whether SSH_ASKPASS_REQUIRE says to ask through the program even where nobody would otherwise be asked."""
    return _requirement() == "force" and bool(os.environ.get("SSH_ASKPASS"))


def is_wanted(has_terminal: bool) -> bool:
    """Whether ssh would ask through the program."""
    if not os.environ.get("SSH_ASKPASS") or _requirement() == "never":
        return False
    has_display = bool(os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY"))
    return is_forced() or (has_display and (_requirement() == "prefer" or not has_terminal))


async def ask(prompt: Prompt) -> str | None:
    """Put a question through the program, as an `on_prompt`. If the program fails, the person has cancelled it."""
    path = os.environ["SSH_ASKPASS"]
    try:
        program = Program([path, prompt.text], stderr=None)
    except OSError as error:
        log.warning("Cannot run SSH_ASKPASS, %s: %s.", path, error.strerror)
        return None
    try:
        answer = await in_thread(program.finish, None, MAX_ANSWER)
    finally:
        program.process.kill()  # If we were cancelled, this closes its window, and the thread reaps it.
    return None if program.process.returncode else os.fsdecode([*answer.splitlines(), b""][0])


def _requirement() -> str:
    return os.environ.get("SSH_ASKPASS_REQUIRE", "").lower()
