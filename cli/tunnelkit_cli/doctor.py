"""`tunnelkit doctor`."""

import shutil
import sys
import textwrap
from dataclasses import asdict
from typing import Annotated

import typer

from tunnelkit.config.environment import variable
from tunnelkit.config.project import find_file
from tunnelkit.doctor.steps import Step
from tunnelkit.errors import SettingsError
from tunnelkit_cli import completion, output
from tunnelkit_cli.options import Flags, Targets, with_flags
from tunnelkit_cli.terminal import prompter
from tunnelkit_cli.up import requests_of

_INDENT = " " * 8


@with_flags()
async def doctor(
    flags: Flags,
    gateway: Annotated[
        str | None,
        typer.Argument(
            metavar="GATEWAY", autocompletion=completion.gateways, help="As for `open`. Default: what `up` runs."
        ),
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
      tunnelkit doctor jumpbox --route '*.internal' db.internal:5432
    """
    from tunnelkit.doctor.examination import examine

    steps: list[Step] = []

    def on_step(step: Step) -> None:
        if not as_json:
            _print_step(step, heading=not steps or steps[-1].hop != step.hop)
        steps.append(step)

    if gateway is None and not variable("gateway") and find_file(flags.file) is None:
        raise SettingsError("Which gateway? Name one, set TUNNELKIT_GATEWAY, or run this where a tunnelkit.toml is.")
    requests = requests_of(flags, [], None) if gateway is None else [flags.request(gateway, targets or ())]
    failures = [await examine(request, on_step, prompter()) for request in requests]
    failure = next(filter(None, failures), None)
    if as_json:
        output.print_json({"ok": failure is None, "steps": [asdict(step) for step in steps]})
    elif failure is None:
        checked = any(step.step in ("listen", "target") for step in steps)
        print("All is well." + ("" if checked else " Give a target to check forwarding too."))
    return failure.exit_code if failure else 0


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
