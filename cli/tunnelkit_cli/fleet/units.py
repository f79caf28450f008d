"""The commands of `tunnelkit fleet` that change units. Each checks all of its units before it changes one."""

import asyncio
import os
from collections.abc import Iterable
from dataclasses import asdict
from typing import Annotated, cast

import typer

from tunnelkit.fleet import Applied, Fleet, State, Unit, rules
from tunnelkit.fleet.client import no_such_unit
from tunnelkit.http.rest import seconds
from tunnelkit_cli import output
from tunnelkit_cli.adapters import DryRun
from tunnelkit_cli.fleet.files import read_units, text_for_new_unit, warn_if_file_differs
from tunnelkit_cli.fleet.settings import with_fleet
from tunnelkit_cli.help import App

app = App()

Names = Annotated[list[str], typer.Argument(metavar="UNIT...", help="With no suffix, .service is meant.")]
Wait = Annotated[
    str | None, typer.Option(metavar="TIME", help="Wait up to this long for machines to act; fail if they do not.")
]


@app.command()
def apply(
    context: typer.Context,
    files: Annotated[list[str], typer.Argument(metavar="FILE...", help="Unit files, each named as its unit.")],
    state: Annotated[
        str | None,
        typer.Option("--state", metavar="STATE", help="inactive, loaded or launched (as it is; launched if new)."),
    ] = None,
    replace: Annotated[bool, typer.Option("--replace", help="Replace other content, which restarts the unit.")] = False,
    wait: Wait = None,
    dry_run: DryRun = False,
    as_json: output.Json = False,
) -> None:
    """Make units match these files, changing only those that differ."""
    texts = read_units(files)
    # `Fleet.apply` checks the state, and refuses any other word.
    wanted = cast(State | None, state)
    report = _UnitReport(as_json, wait)

    def is_refused(plan: Applied) -> bool:
        return plan.action == "replaced" and not replace

    async def work(fleet: Fleet) -> None:
        plans = [await fleet.apply(name, text, state=wanted, dry_run=True) for name, text in texts.items()]
        # A unit that will be refused goes first, so that its refusal comes before any change.
        for plan in sorted(plans, key=is_refused, reverse=True):
            applied = plan if dry_run else await fleet.apply(plan.name, texts[plan.name], state=wanted, replace=replace)
            report.add(asdict(applied) | {"dry_run": dry_run}, _describe(applied, dry_run, is_refused(plan)))
        await report.finish(fleet, () if dry_run else texts)

    with_fleet(context, work)


@app.command()
def start(context: typer.Context, names: Names, wait: Wait = None, as_json: output.Json = False) -> None:
    """Launch units. One that fleet lacks is made from its file or, like www@1, from its template."""
    _move(context, names, "launched", _UnitReport(as_json, wait))


@app.command()
def stop(context: typer.Context, names: Names, wait: Wait = None, as_json: output.Json = False) -> None:
    """Stop launched units. They stay loaded on their machines."""
    _move(context, names, "loaded", _UnitReport(as_json, wait))


@app.command()
def destroy(context: typer.Context, names: Names, as_json: output.Json = False) -> None:
    """Stop and remove units. A missing one is no error."""
    names = [unit_name(name) for name in names]
    report = _UnitReport(as_json, None)

    async def work(fleet: Fleet) -> None:
        for name in names:
            action = "destroyed" if await fleet.destroy(name) else "absent"
            report.add({"name": name, "action": action}, f"{name} {action}")
        await report.finish(fleet, ())

    with_fleet(context, work)


def unit_name(typed: str) -> str:
    """Return the checked name of a unit. As in fleetctl, a file's path will do, and the suffix may be left out."""
    name = os.path.basename(typed)
    suffix = os.path.splitext(name)[1].removeprefix(".")
    if suffix not in rules.TYPES:
        name += ".service"
    return rules.check_name(name)


def _describe(applied: Applied, dry_run: bool, needs_replace: bool) -> str:
    """Return what `apply` prints for one unit."""
    if dry_run and applied.action != "unchanged":
        advice = ", which takes --replace" if needs_replace else ""
        return f"{applied.diff}{applied.name} would be {applied.action} ({applied.state}){advice}"
    return f"{applied.name} {applied.action} ({applied.state})"


def _move(context: typer.Context, names: list[str], goal: State, report: "_UnitReport") -> None:
    """Start units if `goal` is launched, and otherwise stop them. A start creates a missing unit; a stop refuses it."""
    folders = {unit_name(typed): os.path.dirname(typed) for typed in names}

    async def look_up(fleet: Fleet, name: str) -> Unit | str:
        """Return the unit or, if it is to be made, its text."""
        unit = await fleet.unit(name)
        if goal == "launched":
            rules.check_state(name, goal)
            if unit is None:
                return await text_for_new_unit(fleet, name, folders[name])
            warn_if_file_differs(unit, folders[name])
        if unit is None:
            raise no_such_unit(name)
        return unit

    async def work(fleet: Fleet) -> None:
        for name, found in [(name, await look_up(fleet, name)) for name in folders]:
            if isinstance(found, str):
                await fleet.apply(name, found, state=goal)
                action, state = "created", goal
            # A stop moves only a launched unit. Setting an inactive one to loaded would put it on a machine.
            elif (found.desired_state == "launched") != (goal == "launched"):
                await fleet.set_state(name, goal)
                action, state = "updated", goal
            else:
                action, state = "unchanged", found.desired_state
            report.add({"name": name, "action": action, "state": state}, f"{name} {action} ({state})")
        await report.finish(fleet, folders)

    with_fleet(context, work)


class _UnitReport:
    """What one command prints about its units, and the --wait that follows.

    Lines are printed as things happen, so that a failure leaves a record. JSON is one list at the end.
    """

    def __init__(self, as_json: bool, wait: str | None) -> None:
        self._as_json = as_json
        self._items: list[dict[str, object]] = []
        self._wait = None if wait is None else seconds(wait, "--wait")

    def add(self, item: dict[str, object], line: str) -> None:
        """Report one unit, as `item` with --json and as `line` without."""
        self._items.append(item)
        if not self._as_json:
            print(line, flush=True)

    async def finish(self, fleet: Fleet, names: Iterable[str]) -> None:
        """Print the JSON and then, with --wait, wait for all of `names` at once. Raises the first one's failure."""
        if self._as_json:
            output.print_json(self._items)
        if self._wait is not None:
            waits = (fleet.wait(name, timeout=self._wait) for name in names)
            for result in await asyncio.gather(*waits, return_exceptions=True):
                if isinstance(result, BaseException):
                    raise result
