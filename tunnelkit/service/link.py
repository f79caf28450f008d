"""The tunnel of a command that opens no port: `remote`, `connect`, `consul` and `fleet`."""

import contextlib
from collections.abc import AsyncIterator
from typing import TYPE_CHECKING, TypeAlias

from tunnelkit.control.attachment import Attachment
from tunnelkit.model.events import PromptHandler
from tunnelkit.service.borrowing import borrow_link_or_plan
from tunnelkit.service.wanted import TunnelChoice

if TYPE_CHECKING:
    from tunnelkit.engine.engine import Engine

Linked: TypeAlias = "Engine | Attachment"


@contextlib.asynccontextmanager
async def linked(
    choice: TunnelChoice, on_prompt: PromptHandler | None, for_command: bool = False
) -> AsyncIterator[Linked]:
    """The running tunnel if it will do, or else one that has logged in for this block alone."""
    found = await borrow_link_or_plan(choice)
    tunnel: Linked
    if isinstance(found, Attachment):
        tunnel = found
    else:
        from tunnelkit.engine.engine import Engine  # A borrower never needs it, nor asyncssh.

        if for_command:  # A command is on one link, and does not resume.
            found = found.with_settings(resume=False, links=1)
        tunnel = Engine(found.without_forwards(), on_prompt=on_prompt)
        await tunnel.start()
    try:
        yield tunnel
    finally:
        await tunnel.close()
