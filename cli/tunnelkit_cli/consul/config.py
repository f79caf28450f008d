"""`tunnelkit consul config`, which reads and changes config entries."""

import json
import os
from collections.abc import Mapping
from dataclasses import asdict
from typing import Annotated

import typer

from tunnelkit.consul import hcl
from tunnelkit.consul.comparison import Comparison
from tunnelkit.consul.documents import placement, prepare
from tunnelkit.consul.kinds import kind_called
from tunnelkit.consul.origins import FromFile
from tunnelkit.errors import ConsulError, SettingsError
from tunnelkit.http.diffs import diff
from tunnelkit.model.secrets import shown
from tunnelkit_cli import output
from tunnelkit_cli.adapters import DryRun
from tunnelkit_cli.consul.client import with_consul
from tunnelkit_cli.consul.folders import Include, Upload
from tunnelkit_cli.help import App
from tunnelkit_cli.inputs import about, parse_json, read_text

_NOT_ENTRIES = ["*", "!*/", "!*.[hH][cC][lL]", "!*.[jJ][sS][oO][nN]", ".*"]
"""The patterns for what `apply` leaves out of a folder: all but HCL and JSON files, and anything hidden."""

app = App(help="Config entries, such as proxy-defaults and service-router.")

Kind = Annotated[str, typer.Argument(metavar="KIND")]
Name = Annotated[str, typer.Argument(metavar="NAME")]


@app.command()
def apply(
    context: typer.Context,
    paths: Annotated[
        list[str], typer.Argument(metavar="PATH...", help="Files in HCL or JSON, or folders of them; - is stdin.")
    ],
    exclude: Annotated[
        list[str] | None, typer.Option(metavar="PATTERN", help="Skip a folder's files that fit this, as in .gitignore.")
    ] = None,
    include: Include = None,
    dry_run: DryRun = False,
    as_json: output.Json = False,
) -> None:
    """Make entries match these files, in dependency order, writing only those that differ."""
    files = [file for path in paths for file in _files_at(path, exclude or [], include or [])]
    entries = [entry for file in files for entry in _entries_in(file)]
    # The entries are checked here as well as when they are applied, so that a mistake is reported before any login.
    for entry in entries:
        prepare(entry)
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
    found: object = with_consul(
        context, lambda consul: consul.config.get(kind, name) if dry_run else consul.config.delete(kind, name)
    )
    label = f"{kind}/{name}"
    action = "deleted" if found else "absent"
    if as_json:
        output.print_json({"kind": kind, "name": name, "action": action, "dry_run": dry_run})
    elif isinstance(found, dict):
        removal = diff(label, Comparison(kind, found, {}, {}).live, None)
        print(f"{removal}{label} would be deleted")
    else:
        print(f"{label} {action}")


def _files_at(path: str, exclude: list[str], include: list[str]) -> list[str]:
    """Return the path itself or, for a folder, the paths of the entry files in it."""
    if path == "-" or not os.path.isdir(path):
        return [path]
    # An inline-certificate entry is there to give Consul a private key. Any file that is no entry is refused later.
    names = Upload(path, [*_NOT_ENTRIES, *exclude], include, allow_keys=True).files
    if not names:
        raise SettingsError(f"The folder {shown(path)} holds no .hcl or .json file.")
    return [os.path.join(path, name) for name in names]


def _entries_in(path: str) -> list[Mapping[str, object]]:
    """Parse a file. As in `consul config write`, its content tells JSON from HCL, and its name does not."""
    text = read_text(path)
    if not text.lstrip().startswith(("{", "[")):
        return [hcl.parse(text, path)]
    with about(path):
        found = parse_json(text)
        documents = found if isinstance(found, list) else [found]
        if not all(isinstance(document, dict) for document in documents):
            raise SettingsError("Each item of the list must be an object with a kind and a name.")
        return [FromFile(path, document) for document in documents]
