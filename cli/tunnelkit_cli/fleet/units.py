"""The commands of `tunnelkit fleet` that change units. Each checks all of its units before it changes one."""

import asyncio
import os
from collections.abc import Iterable
from dataclasses import asdict
from typing import Annotated, cast

import typer

from tunnelkit.fleet import Applied, Fleet, State, rules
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
            if dry_run:
                applied = plan
                line = _describe_plan(plan, is_refused(plan))
            else:
                applied = await fleet.apply(plan.name, texts[plan.name], state=wanted, replace=replace)
                line = f"{applied.name} {applied.action} ({applied.state})"
            report.add(asdict(applied) | {"dry_run": dry_run}, line)
        await report.finish(fleet, () if dry_run else texts)

    with_fleet(context, work)


@app.command()
def start(context: typer.Context, names: Names, wait: Wait = None, as_json: output.Json = False) -> None:
    """Launch units. One that fleet lacks is made from its file or, like www@1, from its template."""
    folders = {unit_name(typed): os.path.dirname(typed) for typed in names}
    report = _UnitReport(as_json, wait)

    async def work(fleet: Fleet) -> None:
        desired = {}
        new_texts = {}
        for name, folder in folders.items():
            rules.check_state(name, "launched")
            unit = await fleet.unit(name)
            if unit is None:
                new_texts[name] = await text_for_new_unit(fleet, name, folder)
            else:
                warn_if_file_differs(unit, folder)
                desired[name] = unit.desired_state
        for name in folders:
            if name in new_texts:
                await fleet.apply(name, new_texts[name], state="launched")
                report.moved(name, "created", "launched")
            else:
                await _move(fleet, report, name, desired[name], "launched")
        await report.finish(fleet, folders)

    with_fleet(context, work)


@app.command()
def stop(context: typer.Context, names: Names, wait: Wait = None, as_json: output.Json = False) -> None:
    """Stop launched units. They stay loaded on their machines."""
    names = [unit_name(name) for name in names]
    report = _UnitReport(as_json, wait)

    async def work(fleet: Fleet) -> None:
        desired = {}
        for name in names:
            unit = await fleet.unit(name)
            if unit is None:
                raise no_such_unit(name)
            desired[name] = unit.desired_state
        for name, state in desired.items():
            # Only a launched unit moves. Setting an inactive one to loaded would put it on a machine.
            after = "loaded" if state == "launched" else state
            await _move(fleet, report, name, state, after)
        await report.finish(fleet, desired)

    with_fleet(context, work)


@app.command()
def destroy(context: typer.Context, names: Names, as_json: output.Json = False) -> None:
    """Stop and remove units. A missing one is no error."""
    names = [unit_name(name) for name in names]
    report = _UnitReport(as_json, None)

    async def work(fleet: Fleet) -> None:
        for name in names:
            existed = await fleet.destroy(name)
            action = "destroyed" if existed else "absent"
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


def _describe_plan(plan: Applied, needs_replace: bool) -> str:
    """Return what a dry run prints for one unit."""
    if plan.action == "unchanged":
        return f"{plan.name} unchanged ({plan.state})"
    line = f"{plan.diff}{plan.name} would be {plan.action} ({plan.state})"
    if needs_replace:
        line += ", which takes --replace"
    return line


async def _move(fleet: Fleet, report: "_UnitReport", name: str, before: State, after: State) -> None:
    """Set a unit's desired state if it differs, and report it either way."""
    if before == after:
        report.moved(name, "unchanged", after)
    else:
        await fleet.set_state(name, after)
        report.moved(name, "updated", after)


class _UnitReport:
    """What one command prints about its units, and the --wait that follows.

    Lines are printed as things happen, so that a failure leaves a record. JSON is one list at the end.
    """

    def __init__(self, as_json: bool, wait: str | None) -> None:
        self._as_json = as_json
        self._items: list[dict[str, object]] = []
        self._wait = None if wait is None else seconds(wait, "--wait")

    def add(self, item: dict[str, object], line: str) -> None:
        self._items.append(item)
        if not self._as_json:
            print(line, flush=True)

    def moved(self, name: str, action: str, state: str) -> None:
        self.add({"name": name, "action": action, "state": state}, f"{name} {action} ({state})")

    async def finish(self, fleet: Fleet, names: Iterable[str]) -> None:
        """Print the JSON and then, with --wait, wait for all of `names` at once. Raises the first one's failure."""
        if self._as_json:
            output.print_json(self._items)
        if self._wait is not None:
            waits = (fleet.wait(name, timeout=self._wait) for name in names)
            for result in await asyncio.gather(*waits, return_exceptions=True):
                if isinstance(result, BaseException):
                    raise result
