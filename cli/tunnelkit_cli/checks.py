"""`tunnelkit trust` and `tunnelkit doctor`."""

import logging
import textwrap
from dataclasses import asdict, replace
from typing import TYPE_CHECKING

import typer

from tunnelkit.errors import TunnelError
from tunnelkit_cli import output
from tunnelkit_cli.options import LISTENER_SETTINGS, Flags, Gateway, Targets, with_flags

if TYPE_CHECKING:
    from tunnelkit.service.doctor import Step
    from tunnelkit.ssh.route import Hop

log = logging.getLogger("tunnelkit.cli")
app = typer.Typer()


@app.command()
@with_flags(without=LISTENER_SETTINGS)
def trust(flags: Flags, gateway: Gateway, as_json: output.Json = False) -> int:
    """Record a gateway's host key in known_hosts, without logging in to it.

    With --host-key, only that key is recorded. Without it, a terminal asks first, and a script records the key
    that the gateway shows. A changed key is never replaced. Several gateways are each recorded in turn.

    \b
    Examples:
      tunnelkit trust jumpbox
      tunnelkit trust jumpbox --host-key SHA256:…
    """
    from tunnelkit.ssh.route import plan_routes

    plan = flags.plan(gateway)
    code = 0
    for route in plan_routes(plan):
        try:
            _trust(route, as_json)
        except TunnelError as error:
            output.report(error)
            code = code or error.exit_code
    return code


def _trust(route: "list[Hop]", as_json: bool) -> None:
    from tunnelkit.runtime import loops
    from tunnelkit.ssh.gateway import Gateway as SshGateway
    from tunnelkit.ssh.trust.judge import Basis
    from tunnelkit_cli.terminal import prompter

    on_prompt = prompter()
    *jumps, hop = route
    policy = hop.settings.host_key_policy
    if policy not in ("strict", "accept-new"):
        policy = "ask" if on_prompt and not hop.config.batch_mode else "accept-new"
    unverified = policy == "accept-new" and not hop.pins
    hop = replace(hop, settings=hop.settings.model_copy(update={"host_key_policy": policy}))
    check = loops.run(SshGateway([*jumps, hop], on_prompt).record_key())
    assert check.shown is not None and check.verdict is not None
    found = check.lookup
    kind = check.shown.key.get_algorithm()
    fingerprint = check.shown.key.get_fingerprint()
    recorded = check.verdict.basis is Basis.RECORDED
    if as_json:
        output.print_json(
            {"host": found.name, "type": kind, "fingerprint": fingerprint, "file": found.file, "recorded": recorded}
        )
    else:
        print(f"{found.name} {kind} {fingerprint}: {'' if recorded else 'already '}{check.verdict}")
    if recorded and unverified:
        log.warning("Nobody has compared that fingerprint with the host's own. Next time, give it with --host-key.")


@app.command()
@with_flags()
def doctor(flags: Flags, gateway: Gateway, targets: Targets = None, as_json: output.Json = False) -> int:
    """Walk the way to a gateway and its targets, and say how to fix the first step that fails.

    \b
    Example:
      tunnelkit doctor jumpbox consul:8500
    """
    from tunnelkit.runtime import loops
    from tunnelkit.service.doctor import Doctor
    from tunnelkit_cli.terminal import prompter

    steps: list[Step] = []

    def on_step(step: "Step") -> None:
        if not as_json:
            _print_step(step, heading=not steps or steps[-1].hop != step.hop)
        steps.append(step)

    failure = loops.run(Doctor(flags.plan(gateway, targets or ()), on_step, prompter()).examine())
    if as_json:
        output.print_json({"ok": failure is None, "steps": [asdict(step) for step in steps]})
    elif failure is None:
        checked = any(step.step == "listen" for step in steps)
        print("All is well." + ("" if checked else " Give a target to check forwarding too."))
    return failure.exit_code if failure else 0


def _print_step(step: "Step", heading: bool) -> None:
    if heading and step.hop:
        print(step.hop)
    line = f"  {'ok' if step.ok else 'FAIL':4}  {step.step:10} {step.seconds * 1000:6.0f} ms"
    print(f"{line}  {step.detail}" if step.ok else f"{line}\n{textwrap.indent(step.detail, ' ' * 8)}", flush=True)
    if step.settings:
        rows = [(choice.name, choice.value, f"({choice.origin})") for choice in step.settings]
        print(textwrap.indent(output.table(rows), " " * 8), flush=True)
