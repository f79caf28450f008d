"""Racing several gateways for one link."""

from collections.abc import Awaitable, Callable, Sequence

import anyio

from tunnelkit.errors import GatewayError, TunnelError, reworded
from tunnelkit.links.dialler import Dialler
from tunnelkit.ssh.link import Link
from tunnelkit.ssh.turns import Turns

STAGGER = 1.0
"""The head start that each gateway gets over the next. It does not run while one is being logged in to."""

Run = Callable[[Dialler, Turns, Callable[[], None]], Awaitable[Link | None]]
"""One gateway's part in a race. It calls its last argument to let the next start at once."""


async def race(diallers: Sequence[Dialler], run: Run, on_link: Callable[[Dialler, Link], None]) -> bool:
    """Start each in turn until one has a link, which `on_link` gets even if this is cancelled. Says if one had."""
    turns = Turns()
    has_winner = False

    async def run_one(dialler: Dialler, head_start: anyio.CancelScope) -> None:
        nonlocal has_winner
        try:
            link = await run(dialler, turns, head_start.cancel)
        except TunnelError:
            link = None  # Its dialler has the cause.
        head_start.cancel()
        if link is not None:
            has_winner = True
            group.cancel_scope.cancel()
            on_link(dialler, link)

    async with anyio.create_task_group() as group:
        for dialler in diallers:
            with anyio.CancelScope() as head_start:
                group.start_soon(run_one, dialler, head_start)
                await turns.free_for(STAGGER)
    return has_winner


def combined_error(diallers: Sequence[Dialler]) -> TunnelError | None:
    """Each gateway's latest failure as one error. Its class is that of the first that is more than an outage."""
    errors = [dialler.error for dialler in diallers if dialler.error is not None]
    if len(diallers) == 1 or not errors:
        return next(iter(errors), None)
    gravest = next((error for error in errors if not isinstance(error, GatewayError)), errors[0])
    causes = [f"{each.gateway.hop.label}: {each.error}" for each in diallers if each.error is not None]
    return reworded(gravest, "\n".join(["No gateway has given a link.", *causes]))
