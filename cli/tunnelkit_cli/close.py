"""`tunnelkit close`."""

import logging
from collections.abc import Iterable
from typing import Annotated

import anyio
import typer

from tunnelkit.errors import SettingsError, TunnelError, UndeliveredError
from tunnelkit.named import registry
from tunnelkit.named.state import Identity, known_identities
from tunnelkit.runtime import loops
from tunnelkit_cli import output
from tunnelkit_cli.arguments import File, Names
from tunnelkit_cli.help import App

log = logging.getLogger("tunnelkit.cli")
app = App()


@app.command()
def close(
    names: Names = None,
    every: Annotated[bool, typer.Option("--all", help="Close every running tunnel, of every project.")] = False,
    file: File = None,
    as_json: output.Json = False,
) -> int:
    """Close tunnels.

    Open connections get their tunnel's `drain` time to finish. It exits with 1 if a finished upload was cut off.
    """
    if bool(names) == every:
        raise SettingsError("Say which tunnel to close, or --all. `tunnelkit down` closes those of this project.")
    identities = {registry.find(name, file) for name in names} if names else known_identities()
    return close_all(identities, as_json, were_named=not every)


def close_all(identities: Iterable[Identity], as_json: bool, were_named: bool) -> int:
    """Close tunnels side by side, whatever becomes of each, and return the exit code."""
    output.configure(level=logging.INFO)
    closed = []
    codes = [0]

    async def close_one(identity: Identity) -> None:
        try:
            await registry.close(identity)
            closed.append(identity.name)
            log.info("Closed %s.", identity.name)
        except registry.NotRunning:
            log.log(logging.INFO if were_named else logging.DEBUG, "%s was not running.", identity.name)
        except UndeliveredError as error:
            closed.append(identity.name)
            output.report(error, f"Closed {identity.name}. {error}")
            codes.append(error.exit_code)
        except TunnelError as error:
            output.report(error)
            codes.append(error.exit_code)

    async def close_each() -> None:
        async with anyio.create_task_group() as group:
            for identity in identities:
                group.start_soon(close_one, identity)

    loops.run(close_each())
    if as_json:
        output.print_json(sorted(closed))
    return max(codes)
