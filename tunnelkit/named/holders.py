"""Finding which of the user's running tunnels listens on an address, so that an "address in use" error can name it."""

import contextlib
from collections.abc import AsyncIterator

import anyio

from tunnelkit.errors import AddressInUse, TunnelError, reworded
from tunnelkit.model.status import ForwardStatus, Status
from tunnelkit.named.connection import connected
from tunnelkit.named.identity import as_typed
from tunnelkit.named.state import Identity, known_identities

_PATIENCE = 2.0
"""How many seconds the search may take, so that a tunnel which does not answer cannot hold up the error for long."""


async def holder_of(error: TunnelError) -> tuple[Status, ForwardStatus] | None:
    """If `error` is an AddressInUse, return the running tunnel and the forward that listen on its address.

    Return None for any other error, and if no such tunnel is found in time.
    """
    if isinstance(error, AddressInUse):
        with anyio.move_on_after(_PATIENCE):
            for identity in known_identities():
                if holder := await _listening_on(error.address, identity):
                    return holder
    return None


async def _listening_on(address: int | str, identity: Identity) -> tuple[Status, ForwardStatus] | None:
    with contextlib.suppress(TunnelError):
        async with connected(identity) as (_, tunnel):
            for forward in tunnel.forwards:
                if forward.kind != "reverse" and address in (forward.port, forward.address):
                    return tunnel, forward
    return None


async def with_holder(error: TunnelError) -> TunnelError:
    """Return `error` reworded to name the running tunnel that listens on its address, or unchanged if none does."""
    if (holder := await holder_of(error)) is None:
        return error
    tunnel, forward = holder
    project = f" of {tunnel.file}" if tunnel.file else ""
    return reworded(
        error,
        f"Cannot listen on {forward.address}: it is already in use by your tunnel {tunnel.name}{project}, "
        f"for {forward.name} -> {forward.target or 'SOCKS'}. Use that, choose another address, "
        f"or free it with `tunnelkit remove {as_typed(tunnel.name, tunnel.file)} {forward.name}`.",
    )


@contextlib.asynccontextmanager
async def naming_holder() -> AsyncIterator[None]:
    """Reword an AddressInUse that the block raises, so that it names the running tunnel that listens on the address."""
    try:
        yield
    except AddressInUse as error:
        raise await with_holder(error) from error.__cause__
