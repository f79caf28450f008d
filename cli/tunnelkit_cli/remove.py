"""`tunnelkit remove`."""

import logging
from typing import Annotated

import typer

from tunnelkit.named import changes, registry
from tunnelkit_cli import completion, output
from tunnelkit_cli.arguments import File, Name


async def remove(
    name: Name,
    forwards: Annotated[
        list[str],
        typer.Argument(metavar="FORWARD", autocompletion=completion.forwards, help="As `tunnelkit status` names it."),
    ],
    file: File = None,
    as_json: output.Json = False,
) -> None:
    """Remove forwards from a running tunnel.

    Their open connections are ended. Those of other forwards are untouched.
    """
    output.configure(level=logging.INFO)
    status = await changes.remove(registry.find(name, file), forwards)
    output.log.info("Removed %s from %s.", ", ".join(dict.fromkeys(forwards)), status.name)
    if as_json:
        output.print_json(status.to_json())
