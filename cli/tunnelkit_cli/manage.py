"""`tunnelkit status`, `logs` and `close`: named tunnels that are running."""

import contextlib
import logging
import os
import sys
import time
from typing import Annotated

import typer

from tunnelkit.errors import SettingsError, TunnelError
from tunnelkit.model.status import ForwardStatus
from tunnelkit_cli import output
from tunnelkit_cli.help import App

log = logging.getLogger("tunnelkit.cli")
app = App()

_FOLLOW_INTERVAL = 0.2


def complete_name(incomplete: str) -> list[str]:
    from tunnelkit.service.state import known_names

    return [name for name in known_names() if name.startswith(incomplete)]


Name = Annotated[str, typer.Argument(metavar="NAME", autocompletion=complete_name, help="As `tunnelkit ls` shows it.")]


@app.command()
def status(name: Name, as_json: output.Json = False) -> None:
    """Show a tunnel's state, forwards and counters."""
    from tunnelkit.runtime import loops
    from tunnelkit.service import running

    running.check_known(name := name.removeprefix("@"))
    found = loops.run(running.status(name))
    if as_json:
        return output.print_json(found.to_json())
    print(f"{name}: {found.state}, through {found.gateway}; pid {found.pid}, {found.reconnects} reconnect(s)")
    if found.failovers:
        print(f"It has failed over to another gateway {found.failovers} time(s).")
    if found.resumed:
        print(f"A connection has outlived its link {found.resumed} time(s).")
    if found.reason:
        length = f" for {output.duration(time.time() - found.down_since)}" if found.down_since else ""
        print(output.coloured(output.wrapped(f"Not ready{length}: {found.reason}"), "yellow"))
    for link in found.links:
        print(f"Link to {link.gateway}: {link.state}, {link.round_trip_ms:.3g} ms, {link.connections} connection(s)")
    for forward in found.forwards:
        if forward.instances is not None:
            print(f"Instances of {forward.name}: {', '.join(forward.instances) or 'none is healthy'}")
    rows = [
        (f.name, f.listen or f.address, f.target or "SOCKS", f.connections, f.connections_total, *_bytes(f), _errors(f))
        for f in found.forwards
    ]
    print(output.fitted([("FORWARD", "ADDRESS", "TARGET", "OPEN", "TOTAL", "SENT", "RECEIVED", "ERRORS"), *rows]))


@app.command()
def logs(
    name: Name,
    follow: Annotated[bool, typer.Option("-f", "--follow", help="Keep printing new lines.")] = False,
    lines: Annotated[int | None, typer.Option("-n", "--lines", min=0, metavar="N", help="Only the last N.")] = None,
) -> None:
    """Print a tunnel's log, also after it has ended."""
    from tunnelkit.service import running
    from tunnelkit.service.state import StateFiles

    running.check_known(name := name.removeprefix("@"))
    path = StateFiles(name).path("log")
    inode, text = _read(path)
    kept = (_read(path + ".1")[1] + text).splitlines(keepends=True)
    new = b"".join(kept if lines is None else kept[max(len(kept) - lines, 0) :])
    while True:
        sys.stdout.buffer.write(new)
        sys.stdout.buffer.flush()
        if not follow:
            return
        time.sleep(_FOLLOW_INTERVAL)
        old_inode = inode
        seen = len(text)
        inode, text = _read(path)
        new = text[seen:] if inode == old_inode or not seen else _read(path + ".1")[1][seen:] + text


@app.command()
def close(
    names: Annotated[
        list[str] | None,
        typer.Argument(metavar="NAME", autocompletion=complete_name, help="As `tunnelkit ls` shows it."),
    ] = None,
    every: Annotated[bool, typer.Option("--all", help="Close every running tunnel.")] = False,
    as_json: output.Json = False,
) -> int:
    """Close tunnels.

    Open connections get their tunnel's `drain` time to finish.
    """
    import anyio

    from tunnelkit.runtime import loops
    from tunnelkit.service import running
    from tunnelkit.service.state import known_names

    if bool(names) == every:
        raise SettingsError("Say which tunnel to close, or --all. See `tunnelkit ls`.")
    wanted = [name.removeprefix("@") for name in names] if names else known_names()
    for name in wanted:
        running.check_known(name)
    output.configure(level=logging.INFO)
    closed = []
    codes = [0]

    async def close_one(name: str) -> None:
        try:
            await running.close(name)
            closed.append(name)
            log.info("Closed %s.", name)
        except running.NotRunning:
            log.log(logging.DEBUG if every else logging.INFO, "%s was not running.", name)
        except TunnelError as error:
            output.report(error)
            codes.append(error.exit_code)

    async def close_all() -> None:
        async with anyio.create_task_group() as group:
            for name in wanted:
                group.start_soon(close_one, name)

    loops.run(close_all())
    if as_json:
        output.print_json(sorted(set(closed)))
    return max(codes)


def _bytes(forward: ForwardStatus) -> list[str]:
    return [output.size(forward.bytes_sent), output.size(forward.bytes_received)]


def _errors(forward: ForwardStatus) -> str:
    return ",".join(f"{cause}={count}" for cause, count in forward.errors.items()) or "-"


def _read(path: str) -> tuple[int, bytes]:
    with contextlib.suppress(OSError), open(path, "rb") as file:
        return os.fstat(file.fileno()).st_ino, file.read()
    return 0, b""
