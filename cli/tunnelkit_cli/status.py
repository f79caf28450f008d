"""`tunnelkit status`."""

import time
from typing import Annotated

import typer

from tunnelkit.config.document import entry_names
from tunnelkit.errors import TunnelError
from tunnelkit.model.status import ForwardStatus, Status
from tunnelkit.named import registry
from tunnelkit.named.identity import identify, project_in_force
from tunnelkit.named.state import is_running, of_project
from tunnelkit_cli import completion, output
from tunnelkit_cli.arguments import File
from tunnelkit_cli.parsing import TakesText

Parser = TakesText


def status(
    name: Annotated[
        str | None,
        typer.Argument(metavar="NAME", autocompletion=completion.names, help="Default: this project's tunnels."),
    ] = None,
    file: File = None,
    as_json: output.Json = False,
) -> int:
    """Show a tunnel's state, forwards and counters."""
    tunnels = _of_project(file) if name is None else [_named(name, file)]
    try:
        if as_json:
            output.print_json([each.to_json() for each in tunnels] if name is None else tunnels[0].to_json())
        else:
            print("\n\n".join(map(_description, tunnels)))
    except BrokenPipeError:  # Typer would catch this before `main` could, and exit with 1.
        return output.give_up_stdout()
    return 0


def _named(name: str, file: str | None) -> Status:
    identity = identify(name, file)
    if not is_running(identity) and (earlier := registry.earlier_namesake(identity)):
        output.log.warning(
            "An earlier release started this %s, so it is not known to be this project's.", identity.name
        )
        identity = earlier
    registry.check_known(identity, file)
    return registry.status(identity)


def _of_project(file: str | None) -> list[Status]:
    """Return the project's running tunnels or, where there is no file, all that are running."""
    project = project_in_force(file)
    tunnels = registry.statuses(of_project(project) if project else None)
    missing = [name for name in entry_names(file) if all(each.name != name for each in tunnels)]
    if not tunnels:
        registry.check_none_earlier(missing)
        raise TunnelError(f"No tunnel of {project} is running." if project else "No tunnel is running.")
    if missing:
        output.log.warning("Not running: %s.", ", ".join(missing))
    return tunnels


def _description(tunnel: Status) -> str:
    state = "up but not ready" if tunnel.state == "up" and not tunnel.ready else tunnel.state
    lines = [f"{tunnel.name}: {state}, through {tunnel.gateway}; pid {tunnel.pid}, {tunnel.reconnects} reconnect(s)"]
    if tunnel.reason:
        length = f" for {output.duration(time.time() - tunnel.down_since)}" if tunnel.down_since else ""
        lines.append(output.coloured(output.wrapped(f"Not ready{length}: {tunnel.reason}"), "yellow"))
    if tunnel.file:
        lines.append(f"From {tunnel.file}")
    if tunnel.failovers:
        lines.append(f"It has failed over to another gateway {tunnel.failovers} time(s).")
    if tunnel.resumed:
        lines.append(f"A connection has outlived its link {tunnel.resumed} time(s).")
    lines += [
        f"Link to {link.gateway}: {link.state}, {link.round_trip_ms:.3g} ms, {link.connections} connection(s)"
        for link in tunnel.links
    ]
    lines += [
        f"Instances of {forward.name}: {', '.join(forward.instances) or 'none is healthy'}"
        for forward in tunnel.forwards
        if forward.instances is not None
    ]
    header = ("FORWARD", "ADDRESS", "TARGET", "OPEN", "TOTAL", "SENT", "RECEIVED", "ERRORS")
    rows = [
        [each.name, each.listen or each.address, each.target or "SOCKS", *_counts(each)] for each in tunnel.forwards
    ]
    if tunnel.connections_total > sum(each.connections_total for each in tunnel.forwards):
        rows.append(["(all)", "-", "-", *_counts(tunnel)])  # Routed connections and streams belong to no forward.
    return "\n".join([*lines, output.fitted([header, *rows])])


def _counts(status: Status | ForwardStatus) -> list[object]:
    return [
        status.connections,
        status.connections_total,
        output.size(status.bytes_sent),
        output.size(status.bytes_received),
        ",".join(f"{cause}={count}" for cause, count in status.errors.items()) or "-",
    ]
