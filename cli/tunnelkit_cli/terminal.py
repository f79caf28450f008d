"""Asking the person at the terminal, if there is one."""

import asyncio
import contextlib
import os
import select
import sys

from tunnelkit.model.events import Prompt, PromptHandler
from tunnelkit.runtime.threads import in_thread
from tunnelkit.ssh.login import askpass

MAX_ANSWER = 4096
_POLL = 0.03


def prompter() -> PromptHandler | None:
    """Return an `on_prompt` that asks at the terminal or through SSH_ASKPASS, or None if nobody can be asked."""
    has_terminal = os.isatty(0) or os.isatty(2)
    put = askpass.ask if askpass.is_wanted(has_terminal) else _ask
    if put is _ask and not has_terminal:
        return None
    one_at_a_time = asyncio.Lock()

    async def ask(prompt: Prompt) -> str | None:
        async with one_at_a_time:
            with contextlib.suppress(OSError, EOFError):
                return await put(prompt)
        return None

    return ask


async def _ask(prompt: Prompt) -> str | None:
    if sys.platform == "win32":
        import getpass

        return await in_thread(input if prompt.echo else getpass.getpass, prompt.text)
    import termios

    with open(os.dup(0) if os.isatty(0) else "/dev/tty", "rb", buffering=0) as terminal:
        with contextlib.suppress(OSError):
            if os.tcgetpgrp(terminal.fileno()) != os.getpgrp():  # Reading would stop a background job.
                return None
        before = termios.tcgetattr(terminal)
        hidden = [*before[:3], before[3] & ~termios.ECHO, *before[4:]]
        try:
            termios.tcsetattr(terminal, termios.TCSANOW, before if prompt.echo else hidden)
            with contextlib.nullcontext(sys.stderr) if os.isatty(2) else open(os.ttyname(0), "w") as screen:
                print(prompt.text, end="", file=screen, flush=True)
                # This polls, as a thread that read on after a question was given up would steal the next answer.
                while not select.select([terminal], [], [], 0)[0]:
                    await asyncio.sleep(_POLL)
                line = os.read(terminal.fileno(), MAX_ANSWER)
                print(end="" if prompt.echo else "\n", file=screen, flush=True)
        finally:
            termios.tcsetattr(terminal, termios.TCSANOW, before)
    return line.decode(errors="surrogateescape").rstrip("\r\n") if line else None
