"""The subcommands of `tunnelkit consul`: the groups `kv` and `config`, and `services` and `instances`."""

import logging
from dataclasses import asdict
from typing import Annotated

import typer

from tunnelkit.model.addresses import Endpoint
from tunnelkit.model.secrets import printable
from tunnelkit_cli import output
from tunnelkit_cli.consul import config, kv
from tunnelkit_cli.consul.client import with_consul
from tunnelkit_cli.help import App

log = logging.getLogger("tunnelkit.cli")

app = App(rich_markup_mode=None)
app.add_typer(kv.app, name="kv")
app.add_typer(config.app, name="config")


@app.command()
def services(context: typer.Context, as_json: output.Json = False) -> None:
    """List the services in the catalog, with their tags."""
    found = with_consul(context, lambda consul: consul.services())
    if as_json:
        output.print_json(found)
    elif found:
        print(output.table([("SERVICE", "TAGS"), *((name, ",".join(tags)) for name, tags in found.items())]))
    else:
        log.warning("The catalog has no service that this token may see.")


@app.command()
def instances(
    context: typer.Context,
    name: Annotated[str, typer.Argument(metavar="NAME", help="The service.")],
    tag: Annotated[list[str] | None, typer.Option(metavar="TAG", help="Only those with this tag.")] = None,
    as_json: output.Json = False,
) -> None:
    """List the healthy instances of a service."""
    found = with_consul(context, lambda consul: consul.instances(name, tags=tag or ()))
    if as_json:
        output.print_json([asdict(each) for each in found])
    elif found:
        rows = [(Endpoint(each.address, each.port), each.node, each.id, ",".join(each.tags)) for each in found]
        print(output.table([("ADDRESS", "NODE", "ID", "TAGS"), *rows]))
    else:
        log.warning("%s has no healthy instance that this token may see.", printable(name))
