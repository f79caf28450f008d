"""Finding out whether what holds a port is a tunnel of ours."""

import contextlib
from collections.abc import AsyncIterator

import anyio

from tunnelkit.errors import AddressInUse, TunnelError, reworded
from tunnelkit.model.status import ForwardStatus, Status
from tunnelkit.named import registry
from tunnelkit.named.identity import as_typed

_PATIENCE = 2.0
"""A tunnel that does not answer must not hold up the error for long."""


async def holder_of(error: TunnelError) -> tuple[Status, ForwardStatus] | None:
    """Return the running tunnel, and its forward, that has the address which `error` says is in use."""
    if isinstance(error, AddressInUse):
        with anyio.move_on_after(_PATIENCE):
            for tunnel in await registry.statuses():
                for forward in tunnel.forwards:
                    if forward.kind != "reverse" and error.address in (forward.port, forward.address):
                        return tunnel, forward
    return None


async def with_holder(error: TunnelError) -> TunnelError:
    """Return the same error, naming the running tunnel that caused it if one did."""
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
    """Make an AddressInUse from the block name the running tunnel that has the address."""
    try:
        yield
    except AddressInUse as error:
        raise await with_holder(error) from error.__cause__
