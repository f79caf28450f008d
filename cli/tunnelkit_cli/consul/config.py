"""`tunnelkit consul config`."""

import json
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from tunnelkit.errors import ConsulError
from tunnelkit_cli import output
from tunnelkit_cli.adapters import DryRun
from tunnelkit_cli.consul.client import with_consul
from tunnelkit_cli.consul.files import read_entries
from tunnelkit_cli.help import App

if TYPE_CHECKING:
    from tunnelkit.consul import Consul
    from tunnelkit.consul.documents import Document

app = App(help="Config entries, such as proxy-defaults and service-router.")

Kind = Annotated[str, typer.Argument(metavar="KIND")]
Name = Annotated[str, typer.Argument(metavar="NAME")]


@app.command()
def apply(
    context: typer.Context,
    paths: Annotated[
        list[str], typer.Argument(metavar="PATH...", help="Files in HCL or JSON, or folders of them; - is stdin.")
    ],
    dry_run: DryRun = False,
    as_json: output.Json = False,
) -> None:
    """Make entries match these files, in dependency order, writing only those that differ."""
    from tunnelkit.consul.documents import placement

    entries = read_entries(paths)
    results = with_consul(context, lambda consul: consul.config.apply_all(entries, dry_run=dry_run))
    if as_json:
        given = [{key: value for key, value in asdict(applied).items() if value is not None} for applied in results]
        output.print_json([fields | {"dry_run": dry_run} for fields in given])
        return
    for applied in results:
        label = f"{applied.kind}/{applied.name}"
        place = placement(applied.namespace, applied.partition)
        if dry_run and applied.diff:
            print(f"{applied.diff}{label} would be {applied.action}{place}")
        else:
            print(f"{label} {applied.action}{place}")


@app.command()
def get(context: typer.Context, kind: Kind, name: Name, as_json: output.Json = False) -> None:
    """Print an entry, as JSON that `apply` takes. A missing one exits with 15."""
    entry = with_consul(context, lambda consul: consul.config.get(kind, name))
    if entry is None:
        raise ConsulError(f"Consul has no entry {kind}/{name}. `tunnelkit consul config ls` lists those it has.", 404)
    if as_json:
        output.print_json(entry)
    else:
        print(json.dumps(entry, indent=2))


@app.command()
def ls(
    context: typer.Context,
    kind: Annotated[str | None, typer.Argument(metavar="KIND", help="By default, all the usual kinds.")] = None,
    as_json: output.Json = False,
) -> None:
    """List entries; with --json, whole."""
    from tunnelkit.consul.kinds import kind_called

    entries = with_consul(context, lambda consul: consul.config.list(kind))
    if as_json:
        output.print_json(entries)
    elif entries:
        rows = [(entry["Kind"], entry.get("Name") or kind_called(entry["Kind"]).only_name) for entry in entries]
        print(output.table(rows))


@app.command()
def delete(
    context: typer.Context, kind: Kind, name: Name, dry_run: DryRun = False, as_json: output.Json = False
) -> None:
    """Delete an entry. A missing one is no error."""
    from tunnelkit.consul.comparison import Comparison
    from tunnelkit.http.diffs import diff

    async def work(consul: "Consul") -> "Document | bool | None":
        if dry_run:
            return await consul.config.get(kind, name)
        return await consul.config.delete(kind, name)

    found = with_consul(context, work)
    label = f"{kind}/{name}"
    action = "deleted" if found else "absent"
    if as_json:
        output.print_json({"kind": kind, "name": name, "action": action, "dry_run": dry_run})
    elif isinstance(found, dict):
        removal = diff(label, Comparison(kind, found, {}, {}).live, None)
        print(f"{removal}{label} would be deleted")
    else:
        print(f"{label} {action}")
