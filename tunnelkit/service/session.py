"""How long a tunnel that is ready lasts: until it is closed or, as with ssh, until its remote command is done."""

import anyio

from tunnelkit.engine.engine import Engine
from tunnelkit.relay.remote import RemoteCommand

_TICK = 0.05


async def wait_for_end(engine: Engine) -> int:
    """Returns the exit status of the plan's command, or 0. Raises the cause if the tunnel fails."""
    command = engine.plan.as_ssh and engine.plan.as_ssh.command
    if not command:
        await engine.wait()
        return 0
    from tunnelkit.service.remote import join_standard_streams

    try:
        status = await join_standard_streams(engine, await engine.open_remote(command, RemoteCommand))
    except (anyio.ClosedResourceError, anyio.BrokenResourceError):
        if not engine.lifecycle.is_ending:
            raise
        await engine.wait()  # It was closed on purpose.
        return 0
    engine.lifecycle.why_closed = f"Its remote command ended with status {status}."
    # Connections that are open outlast the command. `ssh -f … sleep 10` relies on that.
    while any(forward.relays for forward in engine.forwards):
        await anyio.sleep(_TICK)
    return status
