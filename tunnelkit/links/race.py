"""Racing several gateways for one link: each starts a little after the one before, and the first to log in wins."""

from collections.abc import Awaitable, Callable, Sequence

import anyio

from tunnelkit.errors import GatewayError, TunnelError, reworded
from tunnelkit.links.dialler import Dialler
from tunnelkit.ssh.link import Link
from tunnelkit.ssh.turns import Turns

STAGGER = 1.0
"""The head start that each gateway gets over the next. It does not run while a gateway is being logged in to."""

Entrant = Callable[[Dialler, Turns, Callable[[], None]], Awaitable[Link]]
"""One gateway's part in a race. It may call its last argument to let the next gateway start at once."""


async def race(diallers: Sequence[Dialler], run: Entrant, on_link: Callable[[Dialler, Link], None]) -> bool:
    """Call `run` for each dialler in turn until one gives a link, and return whether one did.

    The link goes to `on_link`, and not to the caller, so that it has an owner even if the race is being cancelled.
    """
    turns = Turns()

    async def run_one(dialler: Dialler, head_start: anyio.CancelScope) -> None:
        try:
            link = await run(dialler, turns, head_start.cancel)
        except TunnelError:  # The dialler keeps the cause.
            head_start.cancel()
        else:
            group.cancel_scope.cancel()
            on_link(dialler, link)

    async with anyio.create_task_group() as group:
        for dialler in diallers:
            with anyio.CancelScope() as head_start:
                group.start_soon(run_one, dialler, head_start)
                await turns.free_for(STAGGER)
    return group.cancel_scope.cancel_called


def combined_error(diallers: Sequence[Dialler]) -> TunnelError | None:
    """Return each gateway's latest failure as one error, or None if none has failed.

    The error has the class, and so the exit code, of the first failure that is more than an outage.
    """
    errors = [dialler.error for dialler in diallers if dialler.error is not None]
    if len(diallers) == 1 or not errors:
        return next(iter(errors), None)
    gravest = next((error for error in errors if not isinstance(error, GatewayError)), errors[0])
    causes = [f"{each.gateway.hop.label}: {each.error}" for each in diallers if each.error is not None]
    return reworded(gravest, "\n".join(["No gateway has given a link.", *causes]))
