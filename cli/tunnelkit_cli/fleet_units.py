"""The commands of `tunnelkit fleet` that change units. Each checks all of its units before it changes one."""

import logging
import os
import re
from collections.abc import Iterable
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any, cast

import typer

from tunnelkit.errors import SettingsError
from tunnelkit_cli import output
from tunnelkit_cli.adapters import DryRun, about, read_text
from tunnelkit_cli.fleet_settings import with_fleet

if TYPE_CHECKING:
    from tunnelkit.fleet import Fleet, State

log = logging.getLogger("tunnelkit.cli")
app = typer.Typer()

_DOUBTFUL = {
    r"(?m)^[^\"'\n]*\s# ": "a '#', which stays in its value: unit files have no trailing comments",
    "\xa0": "a no-break space, which systemd does not take for a space",
}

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
    from tunnelkit.fleet import parse_unit, rules

    texts: dict[str, str] = {}
    for path in files:
        name, text = os.path.basename(path), read_text(path)
        with about(path):
            if rules.check_name(name) in texts:
                raise SettingsError(f"Another file is also called {name}. Keep one.")
            rules.check_options(name, options := parse_unit(text))
        for option in options:
            for pattern, doubt in _DOUBTFUL.items():
                if re.search(pattern, option.value):
                    log.warning("%s: %s has %s.", name, option.name, doubt)
        texts[name] = text
    wanted, report = cast("State | None", state), _Report(as_json, wait)

    async def work(fleet: "Fleet") -> None:
        plans = [await fleet.apply(name, text, state=wanted, dry_run=True) for name, text in texts.items()]
        # One that will be refused goes first, so that the refusal has changed nothing.
        for plan in sorted(plans, key=lambda plan: plan.action == "replaced" and not replace, reverse=True):
            if dry_run:
                would = "" if plan.action == "unchanged" else "would be "
                needs = ", which takes --replace" if plan.action == "replaced" and not replace else ""
                line = f"{plan.diff}{plan.name} {would}{plan.action} ({plan.state}){needs}"
            else:
                plan = await fleet.apply(plan.name, texts[plan.name], state=wanted, replace=replace)
                line = f"{plan.name} {plan.action} ({plan.state})"
            report.add(asdict(plan) | {"dry_run": dry_run}, line)
        await report.finish(fleet, () if dry_run else texts)

    with_fleet(context, work)


@app.command()
def start(context: typer.Context, names: Names, wait: Wait = None, as_json: output.Json = False) -> None:
    """Launch units. An instance that does not exist, such as www@1, is made from its template."""
    from tunnelkit.fleet.client import no_such_unit
    from tunnelkit.fleet.rules import check_state

    names, report = [unit_name(name) for name in names], _Report(as_json, wait)

    async def work(fleet: "Fleet") -> None:
        units = {}
        for name in names:
            check_state(name, "launched")
            template = f"{name.partition('@')[0]}@.{name.rpartition('.')[2]}"
            unit = await fleet.unit(name) or ("@" in name and await fleet.unit(template))
            if not unit:
                raise no_such_unit(name)
            units[name] = unit
        for name, unit in units.items():
            if unit.name != name:
                await fleet.apply(name, unit.text, state="launched")
                report.moved(name, "created", "launched")
            else:
                await _move(fleet, report, name, unit.desired_state, "launched")
        await report.finish(fleet, units)

    with_fleet(context, work)


@app.command()
def stop(context: typer.Context, names: Names, wait: Wait = None, as_json: output.Json = False) -> None:
    """Stop launched units. They stay loaded on their machines."""
    from tunnelkit.fleet.client import no_such_unit

    names, report = [unit_name(name) for name in names], _Report(as_json, wait)

    async def work(fleet: "Fleet") -> None:
        desired = {}
        for name in names:
            unit = await fleet.unit(name)
            if unit is None:
                raise no_such_unit(name)
            desired[name] = unit.desired_state
        for name, state in desired.items():
            await _move(fleet, report, name, state, "loaded" if state == "launched" else state)
        await report.finish(fleet, desired)

    with_fleet(context, work)


@app.command()
def destroy(context: typer.Context, names: Names, as_json: output.Json = False) -> None:
    """Stop and remove units. A missing one is no error."""
    names, report = [unit_name(name) for name in names], _Report(as_json, None)

    async def work(fleet: "Fleet") -> None:
        for name in names:
            action = "destroyed" if await fleet.destroy(name) else "absent"
            report.add({"name": name, "action": action}, f"{name} {action}")
        await report.finish(fleet, ())

    with_fleet(context, work)


def unit_name(typed: str) -> str:
    """As in fleetctl, a file's path stands for its unit, and the suffix may be left out."""
    from tunnelkit.fleet import rules

    name = os.path.basename(typed)
    return rules.check_name(name if os.path.splitext(name)[1][1:] in rules.TYPES else name + ".service")


async def _move(fleet: "Fleet", report: "_Report", name: str, before: "State", after: "State") -> None:
    if before != after:
        await fleet.set_state(name, after)
    report.moved(name, "unchanged" if before == after else "updated", after)


class _Report:
    """Lines are printed as things happen, so that a failure leaves a record. JSON is one list at the end."""

    def __init__(self, as_json: bool, wait: str | None) -> None:
        from tunnelkit.http.service import seconds

        self._as_json, self._wait = as_json, None if wait is None else seconds(wait, "--wait")
        self._items: list[dict[str, Any]] = []

    def add(self, item: dict[str, Any], line: str) -> None:
        self._items.append(item)
        if not self._as_json:
            print(line, flush=True)

    def moved(self, name: str, action: str, state: str) -> None:
        self.add({"name": name, "action": action, "state": state}, f"{name} {action} ({state})")

    async def finish(self, fleet: "Fleet", names: Iterable[str]) -> None:
        import asyncio

        if self._as_json:
            output.print_json(self._items)
        if self._wait is not None:
            waits = [fleet.wait(name, timeout=self._wait) for name in names]
            for outcome in await asyncio.gather(*waits, return_exceptions=True):
                if isinstance(outcome, BaseException):
                    raise outcome
