"""Connecting to a running named tunnel in order to borrow or close it. registry.py asks for a status alone.

Status and close are the two calls that every release of tunnelkit answers, so they work on a tunnel that was started
before an upgrade.
"""

import contextlib
from collections.abc import AsyncIterator, Callable

import anyio

from tunnelkit.control.peer import Handler, Peer, PeerLost, answer_nothing
from tunnelkit.errors import UndeliveredError, reworded
from tunnelkit.model.status import Status
from tunnelkit.named import registry
from tunnelkit.named.registry import NotRunning
from tunnelkit.named.state import Identity


@contextlib.asynccontextmanager
async def connected(identity: Identity, handler: Handler = answer_nothing) -> AsyncIterator[tuple[Peer, Status]]:
    """Yield a connection to a running tunnel's control socket, and the tunnel's status. Leaving closes the connection.

    `handler` answers the calls that the tunnel makes back. Raises NotRunning, or TunnelError if the status does not
    come in time. Other calls have no time limit, so this first one is what detects a stuck tunnel.
    """
    with contextlib.closing(Peer(registry.dial(identity), handler)) as peer:
        try:
            with anyio.fail_after(registry.ANSWER_TIMEOUT):
                found = await peer.ask("status")
        except PeerLost:
            raise registry.just_ended(identity) from None
        except TimeoutError:
            raise registry.not_answering(identity) from None
        yield peer, registry.as_listed(found, identity)


async def close(identity: Identity, on_loss: Callable[[UndeliveredError], object]) -> bool:
    """Close a tunnel, letting its connections drain, and return True once its ports and its name are free.

    Return False if it was not running. If closing cuts off an upload, the tunnel still closes, and the UndeliveredError
    goes to `on_loss` instead of being raised. Raises TunnelError if the tunnel does not answer.
    """
    with contextlib.suppress(NotRunning):
        async with connected(identity) as (peer, _):
            try:
                await peer.ask("close")
            except UndeliveredError as error:
                on_loss(reworded(error, f"Closing {identity.name} lost data. {error}"))
            except PeerLost:
                pass
            await peer.wait_closed()
            return True
    return False
