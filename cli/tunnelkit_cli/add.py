"""`tunnelkit add`."""

from dataclasses import replace
from typing import Annotated

import typer

from tunnelkit.errors import SettingsError
from tunnelkit.model.addresses import ForwardKind, parse_forward
from tunnelkit.named import changes, registry
from tunnelkit_cli import output
from tunnelkit_cli.arguments import File, Name
from tunnelkit_cli.options import Local, Targets


async def add(
    name: Name,
    targets: Targets = None,
    local: Local = None,
    reverse: Annotated[
        list[str] | None, typer.Option("-R", "--reverse", metavar="[ADDR:]PORT:HOST:PORT", help="A reverse forward.")
    ] = None,
    socks: Annotated[
        list[str] | None, typer.Option("-D", "--socks", metavar="[ADDR:]PORT", help="A SOCKS and HTTP proxy.")
    ] = None,
    file: File = None,
    as_json: output.Json = False,
) -> None:
    """Add forwards to a running tunnel.

    If one cannot be added, none is. They last until the tunnel is reloaded or ends.

    \b
    Examples:
      tunnelkit add staging redis:6379
      tunnelkit add staging -D 1080 -R 8080:localhost:3000
    """
    typed: dict[ForwardKind, list[str]] = {
        "local": [*(targets or ()), *(local or ())],
        "reverse": reverse or [],
        "socks": socks or [],
    }
    specs = [parse_forward(text, kind) for kind, texts in typed.items() for text in texts]
    if not specs:
        raise SettingsError("Say what to add, as in: tunnelkit add staging redis:6379")
    added, status = await changes.add(registry.find(name, file), specs)
    output.print_ready(status if as_json else replace(status, forwards=added), as_json)
