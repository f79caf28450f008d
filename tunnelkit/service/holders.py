"""Finding out whether what holds a port is a tunnel of ours."""

import anyio

from tunnelkit.errors import AddressInUse, TunnelError, reworded
from tunnelkit.model.status import ForwardStatus, Status
from tunnelkit.service import running

_PATIENCE = 2.0
"""A tunnel that does not answer must not hold up the error for long."""


async def holder_of(error: TunnelError) -> tuple[Status, ForwardStatus] | None:
    if isinstance(error, AddressInUse):
        with anyio.move_on_after(_PATIENCE):
            for tunnel in await running.statuses():
                for forward in tunnel.forwards:
                    if forward.kind != "reverse" and error.address in (forward.port, forward.address):
                        return tunnel, forward
    return None


async def with_holder(error: TunnelError) -> TunnelError:
    """The same error, naming the running tunnel that caused it if one did."""
    if (holder := await holder_of(error)) is None:
        return error
    tunnel, forward = holder
    return reworded(
        error,
        f"Cannot listen on {forward.address}: it is already in use by your tunnel {tunnel.name}, "
        f"for {forward.name} -> {forward.target or 'SOCKS'}. Use that, choose another address, "
        f"or free it with `tunnelkit remove {tunnel.name} {forward.name}`.",
    )
