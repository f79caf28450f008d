"""`tunnelkit doctor`."""

import shutil
import sys
import textwrap
from collections.abc import Callable, Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from tunnelkit.config.environment import variable
from tunnelkit.config.finding import find_file
from tunnelkit.config.plan import Plan
from tunnelkit.errors import SettingsError, TunnelError
from tunnelkit.model.addresses import parse_forward
from tunnelkit.service.steps import Step
from tunnelkit_cli import output
from tunnelkit_cli.help import App
from tunnelkit_cli.options import Flags, Targets, with_flags

if TYPE_CHECKING:
    from tunnelkit.service.wanted import TunnelChoice

app = App()

_INDENT = " " * 8


@app.command()
@with_flags()
def doctor(
    flags: Flags,
    gateway: Annotated[
        str | None, typer.Argument(metavar="GATEWAY", help="As for `open`. Default: what `up` runs.")
    ] = None,
    targets: Targets = None,
    as_json: output.Json = False,
) -> int:
    """Check each step to a gateway and its targets.

    For each step that fails, it says how to fix it. A running @NAME is checked over its own link.

    \b
    Examples:
      tunnelkit doctor jumpbox consul:8500
      tunnelkit doctor @staging
    """
    from tunnelkit.runtime import loops

    steps: list[Step] = []

    def on_step(step: Step) -> None:
        if not as_json:
            _print_step(step, heading=not steps or steps[-1].hop != step.hop)
        steps.append(step)

    choices = _choices(flags, gateway, targets or ())
    failures = [loops.run(_examine(choice, targets or (), on_step)) for choice in choices]
    failure = next(filter(None, failures), None)
    if as_json:
        output.print_json({"ok": failure is None, "steps": [asdict(step) for step in steps]})
    elif failure is None:
        checked = any(step.step == "listen" for step in steps)
        print("All is well." + ("" if checked else " Give a target to check forwarding too."))
    return failure.exit_code if failure else 0


def _choices(flags: Flags, gateway: str | None, targets: Sequence[str]) -> "list[TunnelChoice]":
    from tunnelkit.service.wanted import AnyTunnel, TunnelChoice
    from tunnelkit_cli.up import plans_of

    def of_plan(plan: Plan) -> TunnelChoice:
        if plan.name is None:
            return TunnelChoice(None, AnyTunnel(), lambda: plan)
        return flags.choice(f"@{plan.name}", uses_forwards=True)

    if gateway is not None:
        choice = flags.choice(gateway, uses_forwards=True)
        return [TunnelChoice(choice.name, choice.wanted, lambda: flags.plan(gateway, targets))]
    if not variable("gateway") and find_file(flags.file) is None:
        raise SettingsError("Which gateway? Name one, set TUNNELKIT_GATEWAY, or run this where a tunnelkit.toml is.")
    return [of_plan(plan) for plan in plans_of(flags, [], None)]


async def _examine(
    choice: "TunnelChoice", targets: Sequence[str], on_step: Callable[[Step], None]
) -> TunnelError | None:
    from tunnelkit.service.borrowing import borrow_link_or_plan, own_plan
    from tunnelkit.service.doctor import Doctor
    from tunnelkit.service.forward_checks import examine_running
    from tunnelkit_cli.terminal import prompter

    found = await borrow_link_or_plan(choice)
    if not isinstance(found, Plan):
        status = found.status()
        try:
            if status.state in ("up", "idle"):
                return await examine_running(found, [*map(parse_forward, targets)], on_step)
        finally:
            await found.close()
        # Only a dial of our own can show at which step its dials fail.
        found = own_plan(choice, TunnelError(f"{status.name} is running, but has no link. {status.reason}"))
    return await Doctor(found, on_step, prompter()).examine()


def _print_step(step: Step, heading: bool) -> None:
    if heading and step.hop:
        print(step.hop)
    plain = f"  {'ok' if step.ok else 'FAIL':4}  {step.step:10} {step.seconds * 1000:6.0f} ms"
    verdict = plain.split()[0]
    line = plain.replace(verdict, output.coloured(verdict, "green" if step.ok else "red"), 1)
    fits = not sys.stdout.isatty() or len(f"{plain}  {step.detail}") <= shutil.get_terminal_size().columns
    print(
        f"{line}  {step.detail}" if step.ok and fits else f"{line}\n{output.wrapped(step.detail, _INDENT)}", flush=True
    )
    if step.settings:
        rows = [(choice.name, choice.value, f"({choice.origin})") for choice in step.settings]
        print(textwrap.indent(output.table(rows), _INDENT), flush=True)
