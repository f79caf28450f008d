"""`tunnelkit consul config`."""

import json
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from tunnelkit.errors import ConsulError, SettingsError
from tunnelkit_cli import output
from tunnelkit_cli.adapters import DryRun, about, parse_json, read_text
from tunnelkit_cli.consul.client import with_consul

if TYPE_CHECKING:
    from tunnelkit.consul import Consul
    from tunnelkit.consul.documents import Document

app = typer.Typer(help="Config entries, such as proxy-defaults and service-router.")

Kind = Annotated[str, typer.Argument(metavar="KIND")]
Name = Annotated[str, typer.Argument(metavar="NAME")]


@app.command()
def apply(
    context: typer.Context,
    files: Annotated[
        list[str], typer.Argument(metavar="FILE...", help="JSON: an entry or a list of them; - is stdin.")
    ],
    dry_run: DryRun = False,
    as_json: output.Json = False,
) -> None:
    """Make entries match these files, in dependency order, writing only those that differ."""
    entries = [entry for path in files for entry in _read_entries(path)]
    results = with_consul(context, lambda consul: consul.config.apply_all(entries, dry_run=dry_run))
    if as_json:
        output.print_json([asdict(applied) | {"dry_run": dry_run} for applied in results])
        return
    for applied in results:
        label = f"{applied.kind}/{applied.name}"
        if dry_run and applied.diff:
            print(f"{applied.diff}{label} would be {applied.action}")
        else:
            print(f"{label} {applied.action}")


@app.command()
def get(context: typer.Context, kind: Kind, name: Name, as_json: output.Json = False) -> None:
    """Print an entry, as JSON that `apply` takes. A missing one exits with 15."""
    entry = with_consul(context, lambda consul: consul.config.get(kind, name))
    if entry is None:
        raise ConsulError(f"Consul has no entry {kind}/{name}. `tunnelkit consul config ls` lists those it has.", 404)
    if as_json:
        output.print_json(entry)
    else:
        print(_indented(entry))


@app.command()
def ls(
    context: typer.Context,
    kind: Annotated[str | None, typer.Argument(metavar="KIND", help="By default, all the usual kinds.")] = None,
    as_json: output.Json = False,
) -> None:
    """List entries; with --json, whole."""
    entries = with_consul(context, lambda consul: consul.config.list(kind))
    if as_json:
        output.print_json(entries)
    elif entries:
        print(output.table([(entry["Kind"], entry.get("Name", "")) for entry in entries]))


@app.command()
def delete(
    context: typer.Context, kind: Kind, name: Name, dry_run: DryRun = False, as_json: output.Json = False
) -> None:
    """Delete an entry. A missing one is no error."""
    from tunnelkit.http.service import diff

    async def work(consul: "Consul") -> "Document | bool | None":
        if dry_run:
            return await consul.config.get(kind, name)
        return await consul.config.delete(kind, name)

    found = with_consul(context, work)
    label = f"{kind}/{name}"
    action = "deleted" if found else "absent"
    if as_json:
        output.print_json({"kind": kind, "name": name, "action": action, "dry_run": dry_run})
    elif found and dry_run:
        removal = diff(label, _indented(found) + "\n", None)
        print(f"{removal}{label} would be deleted")
    else:
        print(f"{label} {action}")


def _indented(entry: object) -> str:
    return json.dumps(entry, indent=2)


def _read_entries(path: str) -> list["Document"]:
    """The entry or entries in a JSON file, ready to send. Raises SettingsError, naming the file."""
    from tunnelkit.consul.documents import to_send

    text = read_text(path)
    with about(path):
        if not text.lstrip().startswith(("{", "[")):
            raise SettingsError('It is not a JSON object. Write {"Kind": …, "Name": …}; HCL and comments are not read.')
        found = parse_json(text)
        if isinstance(found, list):
            return [to_send(entry) for entry in found]
        return [to_send(found)]
