"""`tunnelkit remove`."""

import logging
from typing import Annotated

import typer

from tunnelkit.named import changes, registry
from tunnelkit.runtime import loops
from tunnelkit_cli import completion, output
from tunnelkit_cli.arguments import File, Name
from tunnelkit_cli.help import App

log = logging.getLogger("tunnelkit.cli")
app = App()


@app.command()
def remove(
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
    status = loops.run(changes.remove(registry.find(name, file), forwards))
    log.info("Removed %s from %s.", ", ".join(dict.fromkeys(forwards)), status.name)
    if as_json:
        output.print_json(status.to_json())
