"""What the proxy protocols have in common. Each reads where a client wants to go, and says how to answer that client.

A handshake is given functions to read and write with, so that it works over a socket and over a channel alike.
"""

import hmac
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

import anyio

from tunnelkit.errors import TunnelError
from tunnelkit.model.addresses import Endpoint
from tunnelkit.relay.counters import Counters
from tunnelkit.relay.upstream import Upstream

HANDSHAKE_TIMEOUT = 10.0

Read = Callable[[int], Awaitable[bytes]]
"""A function that returns exactly so many bytes, so that what a client sends early is left for the relay."""
Write = Callable[[bytes], Awaitable[None]]


class BadRequest(Exception):
    """A client is turned away. The message says why, and `reply` tells the client so in its own protocol."""

    def __init__(self, why: str, reply: bytes = b"") -> None:
        super().__init__(why)
        self.reply = reply


class Answered(BadRequest):
    """A request that gets its `reply` from the proxy itself. That is part of the protocol, and counts as no failure."""


def is_password(given: bytes, password: str) -> bool:
    """Whether a client gave the password. The time that this takes does not tell how near a guess was."""
    return hmac.compare_digest(given, password.encode(errors="surrogateescape"))


@dataclass(frozen=True)
class ProxyRequest:
    """The target that a client has asked for, and the answers that it understands."""

    target: Endpoint
    success: bytes
    refusal: Callable[[TunnelError], bytes]
    adapt: Callable[[Upstream], Upstream] = lambda upstream: upstream
    """This wraps the upstream, for a protocol that has more to do than to pass bytes on."""


Handshake = Callable[[Read, Write], Awaitable[ProxyRequest]]
"""A function that reads a request in one protocol, or raises BadRequest."""


async def read_in_time(handshake: Handshake, read: Read, write: Write, counters: Counters) -> ProxyRequest:
    """Run a handshake within HANDSHAKE_TIMEOUT. Raises BadRequest or TimeoutError, having counted the failure."""
    try:
        with anyio.fail_after(HANDSHAKE_TIMEOUT):
            return await handshake(read, write)
    except Answered:
        raise
    except (TimeoutError, BadRequest) as problem:
        why = str(problem) or f"it had not said where to connect after {HANDSHAKE_TIMEOUT:g} s"
        counters.failed("bad_request", f"A proxy client was turned away: {why}.")
        raise
