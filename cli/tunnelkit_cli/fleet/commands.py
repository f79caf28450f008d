"""The subcommands of `tunnelkit fleet`. Those that only read are here, and the others are added from `units`."""

import sys
from collections.abc import Sequence
from dataclasses import asdict
from typing import Annotated

import typer

from tunnelkit.fleet import Machine, Unit
from tunnelkit.fleet.client import no_such_unit
from tunnelkit.fleet.rules import is_global
from tunnelkit_cli import output
from tunnelkit_cli.fleet import units
from tunnelkit_cli.fleet.settings import with_fleet
from tunnelkit_cli.help import App

_Row = Sequence[str | None]

app = App(rich_markup_mode=None)
app.add_typer(units.app)


@app.command()
def machines(context: typer.Context, as_json: output.Json = False) -> None:
    """List the cluster's machines."""
    found = with_fleet(context, lambda fleet: fleet.machines())
    rows = [_machine_row(machine) for machine in found]
    _print(as_json, [asdict(machine) for machine in found], ("MACHINE", "IP", "METADATA"), rows)


@app.command("units")
def list_units(context: typer.Context, as_json: output.Json = False) -> None:
    """List the units, with their desired and current states."""
    found = with_fleet(context, lambda fleet: fleet.units())
    rows = [_unit_row(unit) for unit in found]
    _print(as_json, [_as_json(unit) for unit in found], ("UNIT", "DESIRED", "CURRENT", "MACHINE"), rows)


@app.command()
def states(
    context: typer.Context,
    name: Annotated[str | None, typer.Argument(metavar="UNIT", help="Only this one.")] = None,
    as_json: output.Json = False,
) -> None:
    """List what systemd says of each unit on each machine."""
    if name:
        name = units.unit_name(name)
    found = with_fleet(context, lambda fleet: fleet.states(name))
    rows = [(state.name, state.machine_id, state.load_state, state.active_state, state.sub_state) for state in found]
    _print(as_json, [asdict(state) for state in found], ("UNIT", "MACHINE", "LOAD", "ACTIVE", "SUB"), rows)


@app.command()
def cat(
    context: typer.Context, name: Annotated[str, typer.Argument(metavar="UNIT")], as_json: output.Json = False
) -> None:
    """Print a unit's file, as fleet stores it."""
    name = units.unit_name(name)
    unit = with_fleet(context, lambda fleet: fleet.unit(name))
    if unit is None:
        raise no_such_unit(name)
    if as_json:
        output.print_json(_as_json(unit) | {"text": unit.text})
    else:
        # The text is written as UTF-8 whatever the locale, so that `apply` can read it back.
        sys.stdout.buffer.write(unit.text.encode(errors="replace"))


def _machine_row(machine: Machine) -> _Row:
    metadata = ",".join(f"{key}={value}" for key, value in sorted(machine.metadata.items()))
    return machine.id, machine.primary_ip, metadata


def _unit_row(unit: Unit) -> _Row:
    if is_global(unit.options):
        # A global unit is on no one machine, and the current state that fleet gives for it means nothing.
        return unit.name, unit.desired_state, None, "global"
    return unit.name, unit.desired_state, unit.current_state, unit.machine_id


def _as_json(unit: Unit) -> dict[str, object]:
    return asdict(unit) | {"options": [option._asdict() for option in unit.options]}


def _print(as_json: bool, items: object, header: Sequence[str], rows: Sequence[_Row]) -> None:
    """Print `items` as JSON, or else the rows as a table. An empty cell is a dash, so that `awk` keeps its columns."""
    if as_json:
        output.print_json(items)
    else:
        filled = [[cell or "-" for cell in row] for row in rows]
        print(output.table([header, *filled]))
