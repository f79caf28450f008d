"""`tunnelkit ssh -O`: what ssh asks of its master process is asked of the tunnels that have the same ControlPath.

The path only identifies them. No file is made there, and a real ssh's socket is never used.
"""

import contextlib
import sys
from collections.abc import Sequence
from dataclasses import replace

from tunnelkit.errors import SettingsError, TunnelError
from tunnelkit.model.addresses import ForwardSpec, is_ip_address
from tunnelkit.model.status import ForwardStatus, Status
from tunnelkit.named import changes, connection
from tunnelkit.named.acquire import borrowed
from tunnelkit.named.state import Identity, of_project
from tunnelkit_cli import output

FAILURE = 255
"""ssh's exit code, on which scripts branch."""

Tunnels = dict[Identity, Status]


async def control(request: str, path: str | None, specs: Sequence[ForwardSpec]) -> int:
    """Carry out `check`, `exit`, `forward` or `cancel`, and return the exit code. `specs` are the line's forwards."""
    try:
        tunnels = await _find(path)
        if request == "check":
            print(f"Master running (pid={next(iter(tunnels.values())).pid})", file=sys.stderr)
        elif request == "exit":
            await _exit(tunnels)
        elif request == "forward":
            await _forward(tunnels, specs)
        else:
            await _cancel(tunnels, specs)
    except TunnelError as error:
        output.log.error("%s", error)
        return FAILURE
    return 0


async def _find(path: str | None) -> Tunnels:
    if path is None:
        raise SettingsError("-O needs the -S or the ControlPath that the tunnel was started with.")
    found = {}
    for identity in of_project(None):
        with contextlib.suppress(TunnelError):  # It has ended, or cannot say how it was started.
            async with borrowed(identity) as tunnel:
                if tunnel.plan.as_ssh and tunnel.plan.as_ssh.control_path == path:
                    found[identity] = await tunnel.status()
    if not found:
        raise TunnelError(f"No tunnel is running with the control path {path}.")
    return found


async def _exit(tunnels: Tunnels) -> None:
    losses: list[TunnelError] = []
    for identity in tunnels:
        await connection.close(identity, on_loss=losses.append)
    if losses:
        raise losses[0]
    print("Exit request sent.", file=sys.stderr)


async def _forward(tunnels: Tunnels, specs: Sequence[ForwardSpec]) -> None:
    """Add the forwards that are not there yet. As ssh does, print each port that the gateway has chosen."""
    forwards = [forward for status in tunnels.values() for forward in status.forwards]
    new = [spec for spec in specs if not any(_is_same(spec, forward) for forward in forwards)]
    if new:
        unnamed = [spec if spec.name_given else replace(spec, name="") for spec in new]
        forwards += (await changes.add(next(iter(tunnels)), unnamed))[0]
    for spec in specs:
        if spec.kind == "reverse" and not (spec.listen.port or spec.listen.path):
            print(next(forward.port for forward in forwards if _is_same(spec, forward)))


async def _cancel(tunnels: Tunnels, specs: Sequence[ForwardSpec]) -> None:
    for spec in specs:
        found = [
            (key, each.name) for key, status in tunnels.items() for each in status.forwards if _is_same(spec, each)
        ]
        if not found:
            output.log.warning("There is no forward from %s to cancel.", spec.listen)
        for identity, name in found:
            await changes.remove(identity, [name])


def _is_same(spec: ForwardSpec, forward: ForwardStatus) -> bool:
    listen = spec.listen
    if (spec.kind, spec.target and str(spec.target)) != (forward.kind, forward.target):
        return False
    if listen.path or forward.port is None:
        return listen.path == forward.address
    is_same_host = not is_ip_address(listen.host) or str(replace(listen, port=forward.port)) == forward.listen
    return is_same_host and listen.port in (0, forward.port)
