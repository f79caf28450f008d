"""Putting a question to a program's `on_prompt` handler.

This is apart from events.py because it needs asyncio, which a command that only reads a status does not load.
"""

import inspect
import logging

from tunnelkit.model.events import Prompt, PromptHandler
from tunnelkit.runtime.threads import in_thread

log = logging.getLogger(__name__)


async def ask(handler: PromptHandler | None, prompt: Prompt) -> str | None:
    """Put a question to an `on_prompt` handler, and return its answer, or None if it gives none or fails.

    A plain function may block, so it runs in a thread.
    """
    if handler is None:
        return None
    try:
        answer: object = handler(prompt) if inspect.iscoroutinefunction(handler) else await in_thread(handler, prompt)
        if inspect.isawaitable(answer):
            answer = await answer
    except Exception:
        log.exception("on_prompt failed, so the question goes unanswered.")
        return None
    if isinstance(answer, bool):
        return ("yes" if answer else "no") if prompt.kind == "host_key" else None
    return None if answer is None else str(answer)
