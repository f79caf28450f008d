"""`tunnelkit consul kv`, which reads and changes keys."""

import base64
import contextlib
import logging
import os
import sys
from collections.abc import Mapping
from dataclasses import asdict
from typing import Annotated

import anyio
import typer

from tunnelkit.consul import Changes, Consul, Entry
from tunnelkit.consul.keys import MAX_KEY
from tunnelkit.consul.sync import KeyChange, summarise
from tunnelkit.errors import ConsulError, SettingsError
from tunnelkit.model.secrets import printable, shown
from tunnelkit.runtime import signals
from tunnelkit_cli import output
from tunnelkit_cli.adapters import DryRun
from tunnelkit_cli.consul.client import with_consul
from tunnelkit_cli.consul.folders import Include, Upload
from tunnelkit_cli.help import App
from tunnelkit_cli.inputs import read_bytes

log = logging.getLogger("tunnelkit.cli")

app = App(help="Keys and values.")

Key = Annotated[str, typer.Argument(metavar="KEY")]
Cas = Annotated[int | None, typer.Option(metavar="INDEX", help="Only if this is the key's modify_index; 0: if new.")]
Recurse = Annotated[bool, typer.Option("--recurse", help="KEY is a prefix: everything under KEY/.")]


@app.command()
def get(context: typer.Context, key: Key, as_json: output.Json = False) -> None:
    """Print a key's value, exactly. A missing key exits with 15."""
    entry = with_consul(context, lambda consul: consul.kv.get(key))
    if entry is None:
        raise ConsulError(f"Consul has no key {key!r}. `tunnelkit consul kv ls` lists those that it has.", 404)
    if as_json:
        output.print_json(_as_json(entry))
        return
    value = entry.value
    # A terminal gets a last line break, so that the prompt starts on its own line. A pipe gets the exact bytes.
    if sys.stdout.isatty() and not value.endswith(b"\n"):
        value += b"\n"
    sys.stdout.buffer.write(value)


@app.command()
def put(
    context: typer.Context,
    key: Key,
    value: Annotated[str | None, typer.Argument(metavar="VALUE", help="The value, or - to read it from stdin.")] = None,
    from_file: Annotated[str | None, typer.Option(metavar="FILE", help="Take the value from this file.")] = None,
    cas: Cas = None,
    flags: Annotated[int, typer.Option(metavar="N", help="A number to store beside the value.")] = 0,
    dry_run: DryRun = False,
    as_json: output.Json = False,
) -> None:
    """Set a key."""
    data = _value_to_put(value, from_file)
    if dry_run:
        _report(with_consul(context, lambda consul: _preview(consul, key, data, cas, flags)), dry_run, as_json)
    else:
        held = with_consul(context, lambda consul: consul.kv.put(key, data, cas=cas, flags=flags))
        _report_write(held, key, cas, as_json)


@app.command()
def delete(
    context: typer.Context,
    key: Key,
    recurse: Recurse = False,
    cas: Cas = None,
    dry_run: DryRun = False,
    as_json: output.Json = False,
) -> None:
    """Delete a key, or all under a prefix. A missing one is no error."""
    if recurse and cas is not None:
        raise SettingsError("--cas is for one key, so it cannot go with --recurse.")
    if not dry_run:
        held = with_consul(context, lambda consul: consul.kv.delete(key, cas=cas, recurse=recurse))
        _report_write(held, key, cas, as_json)
    elif recurse:
        changes = with_consul(context, lambda consul: consul.kv.sync(key, {}, allow_empty=True, dry_run=True))
        _report(changes, dry_run, as_json)
    else:
        _report(with_consul(context, lambda consul: _preview(consul, key, None, cas)), dry_run, as_json)


@app.command()
def ls(
    context: typer.Context,
    prefix: Annotated[str, typer.Argument(metavar="PREFIX", show_default=False)] = "",
    as_json: output.Json = False,
) -> None:
    """List the keys under a prefix; with --json, their values too."""
    entries = with_consul(context, lambda consul: consul.kv.list(prefix))
    if as_json:
        output.print_json([_as_json(entry) for entry in entries])
    elif entries:
        print(output.table([[entry.key] for entry in entries]))


@app.command()
def watch(context: typer.Context, key: Key, recurse: Recurse = False, as_json: output.Json = False) -> None:
    """Print a key now and whenever it changes, one line each time, through any outage."""

    async def follow(consul: Consul) -> None:
        before: Mapping[str, Entry | None] = {}
        with anyio.CancelScope() as following, signals.handling(["SIGTERM"], lambda number: following.cancel()):
            async for found in consul.kv.watch(key, recurse=True) if recurse else consul.kv.watch(key):
                now = {entry.key: entry for entry in found} if isinstance(found, list) else {key: found}
                for name in sorted(before.keys() | now.keys()):
                    if name not in before or before[name] != now.get(name):
                        _print_change(name, now.get(name), as_json)
                before = now

    with_consul(context, follow)


@app.command()
def sync(
    context: typer.Context,
    prefix: Annotated[str, typer.Argument(metavar="PREFIX")],
    folder: Annotated[str, typer.Argument(metavar="DIR")],
    exclude: Annotated[
        list[str] | None,
        typer.Option(metavar="PATTERN", help="Neither write nor delete the keys that fit this, as in .gitignore."),
    ] = None,
    include: Include = None,
    allow_empty: Annotated[bool, typer.Option("--allow-empty", help="Let an empty DIR empty the prefix.")] = False,
    dry_run: DryRun = False,
    as_json: output.Json = False,
) -> None:
    """Make the keys under PREFIX exactly the files under DIR. Other keys there are deleted."""
    files = Upload(folder, exclude or [], include or []).files
    changes = with_consul(
        context,
        lambda consul: consul.kv.sync(
            prefix, files, exclude=exclude or [], allow_empty=allow_empty, dry_run=dry_run, progress=_show_progress
        ),
    )
    _report(changes, dry_run, as_json)


def _value_to_put(value: str | None, file: str | None) -> bytes:
    if file is not None and value is None:
        return read_bytes(file)
    if value is None or file is not None:
        raise SettingsError("Give either a VALUE or --from-file FILE.")
    if value.startswith("@") and os.path.isfile(value[1:]):
        # `consul kv put` would read the file. We do not, or a value from elsewhere could upload any file of the user's.
        log.warning("The value %s is stored as typed. To store that file, use --from-file.", shown(value))
    return read_bytes("-") if value == "-" else os.fsencode(value)


def _show_progress(done: int, total: int) -> None:
    """On a terminal, keep a count of a sync's changes on one line, and erase it at the end."""
    if sys.stderr and sys.stderr.isatty():
        line = f"Syncing {done}/{total}"
        print(line if done < total else " " * len(line), end="\r", file=sys.stderr, flush=True)


async def _preview(consul: Consul, key: str, value: bytes | None, cas: int | None, flags: int = 0) -> Changes:
    """Return what setting a key would change or, if `value` is None, what deleting it would."""
    entry = await consul.kv.get(key)
    if entry or value is not None:
        _report_write(cas in (None, entry.modify_index if entry else 0), key, cas, as_json=False)
    is_same = (entry.value, entry.flags) == (value, flags) if entry else value is None
    return summarise([] if is_same else [KeyChange(key, entry, value)])


def _report_write(held: bool, key: str, cas: int | None, as_json: bool) -> None:
    """Raise ConsulError unless a write's compare-and-set held. A write that succeeds prints only with --json."""
    if not held:
        raise ConsulError(
            f"{key!r} was not changed, as its modify_index is not {cas}. Read it again with `kv get --json`.", 409
        )
    if as_json:
        output.print_json({"key": key})


def _report(changes: Changes, dry_run: bool, as_json: bool) -> None:
    lists = {"created": changes.created, "updated": changes.updated, "deleted": changes.deleted}
    if as_json:
        output.print_json({**lists, "dry_run": dry_run})
    elif not changes:
        print("No changes.")
    elif dry_run:
        counts = f"{len(changes.created)} to create, {len(changes.updated)} to update, {len(changes.deleted)} to delete"
        print(f"{changes.diff}Dry run: {counts}.")
    else:
        print(output.table([(action, key) for action, keys in lists.items() for key in keys]))


def _print_change(key: str, entry: Entry | None, as_json: bool) -> None:
    if as_json:
        output.print_json({**_as_json(entry), "exists": True} if entry else {"key": key, "exists": False})
    else:
        state = f"= {entry.value.decode(errors='backslashreplace')!r}" if entry else "is absent"
        print(printable(key, MAX_KEY), state, flush=True)


def _as_json(entry: Entry) -> dict[str, object]:
    """Return the entry's fields, with its value both in base64 and as text, which is None if it is not UTF-8."""
    text = None
    with contextlib.suppress(UnicodeError):
        text = entry.value.decode()
    return asdict(entry) | {"value": text, "value_base64": base64.b64encode(entry.value).decode()}
