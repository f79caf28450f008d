"""`tunnelkit close`."""

import asyncio
import logging
from collections.abc import Iterable
from typing import Annotated

import typer

from tunnelkit.errors import SettingsError
from tunnelkit.named import connection, registry
from tunnelkit.named.state import Identity, is_running, known_identities
from tunnelkit_cli import output
from tunnelkit_cli.arguments import File, Names
from tunnelkit_cli.parsing import TakesText

Parser = TakesText


async def close(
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
    identities = {_find(name, file) for name in names} if names else known_identities()
    return await close_all(identities, as_json, were_named=not every)


def _find(name: str, file: str | None) -> Identity:
    """Return the tunnel to close. The path that `ls` shows for one finds it even if that has since become a link."""
    as_shown = Identity.of(name.removeprefix("@"), file)
    is_shown = file and as_shown in known_identities() and is_running(as_shown)
    return as_shown if is_shown else registry.find(name, file, or_entry=True)


async def close_all(identities: Iterable[Identity], as_json: bool, were_named: bool) -> int:
    """Close tunnels side by side, whatever becomes of each, and return the exit code."""
    output.configure(level=logging.INFO)
    closed = []
    failures = output.Failures()

    async def close_one(identity: Identity) -> None:
        with failures.reported():
            if await connection.close(identity, on_loss=failures.note):
                closed.append(identity.name)
                output.log.info("Closed %s.", identity.name)
            elif were_named:
                output.log.info("%s was not running.", identity.name)

    await asyncio.gather(*map(close_one, identities))
    if as_json:
        output.print_json(sorted(closed))
    return failures.code
