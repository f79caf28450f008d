"""Letting connections finish, when a forward or a whole tunnel closes."""

import logging
import time
from collections.abc import Callable, Sequence

import anyio

from tunnelkit.forward.base import Forward
from tunnelkit.links.pool import LinkPool
from tunnelkit.relay.upstream import Upstream

log = logging.getLogger(__name__)

FLUSH_PATIENCE = 1.5
"""How long to wait while nothing moves."""

_CONTROL_BYTES = 4096
"""Less than this left unsent is taken for our own closing messages."""
_TICK = 0.02


async def drain(forwards: Sequence[Forward], channels: set[Upstream], seconds: float) -> None:
    """Give open relays and streams time to end by themselves."""
    with anyio.move_on_after(seconds):
        while channels or any(forward.relays for forward in forwards):
            await anyio.sleep(_TICK)


async def flush(
    forwards: Sequence[Forward], open_channels: Callable[[], list[Upstream]], pool: LinkPool, seconds: float
) -> None:
    """Pass on what was received, and close the channels. Gives up after `seconds`, or sooner if nothing moves."""
    moved_at = time.monotonic()
    deadline = moved_at + max(seconds, FLUSH_PATIENCE)
    before = None
    while True:
        links = pool.all_links
        # With no link, a client that is still being held has nothing to wait for.
        relays = [relay for forward in forwards for relay in forward.relays if pool.links or relay.is_joined]
        channels = open_channels()
        if not relays and not channels:
            return
        for relay in relays:
            relay.wind_down()
        # On a slow link an upload spends its time in the kernel, and then in sshd, which tells as it drains.
        unsent = sum(channel.unsent for channel in channels) + sum(link.wire.unsent for link in links)
        progress = (unsent, [link.wire.received for link in links], [relay.undelivered for relay in relays])
        if progress != before:
            moved_at = time.monotonic()
            before = progress
        if time.monotonic() > min(deadline, moved_at + FLUSH_PATIENCE):
            if unsent > _CONTROL_BYTES:
                log.warning("Closing with an upload unfinished: the target is not reading, or `drain` is too short.")
            return
        await anyio.sleep(_TICK)
