"""`tunnelkit up`: the tunnels of a file, or the one of the environment."""

import logging
import os
from typing import Annotated

import typer

from tunnelkit.config.environment import health_address, variable
from tunnelkit.config.file import read_file
from tunnelkit.config.finding import DEFAULT_FILE, find_file
from tunnelkit.config.plan import Plan
from tunnelkit.config.sidecar import sidecar_plan
from tunnelkit.errors import SettingsError, TunnelError
from tunnelkit.model.addresses import Endpoint
from tunnelkit.model.status import Status
from tunnelkit.service import logs
from tunnelkit_cli import output
from tunnelkit_cli.help import App
from tunnelkit_cli.opening import detach_one
from tunnelkit_cli.options import Detach, Flags, Health, flag_of, with_flags

log = logging.getLogger("tunnelkit.cli")
app = App()


@app.command()
@with_flags(level=logging.INFO)
def up(
    flags: Flags,
    names: Annotated[list[str] | None, typer.Argument(metavar="NAME", help="Which tunnels; default all.")] = None,
    detach: Detach = False,
    health: Health = None,
    as_json: output.Json = False,
) -> int:
    """Run the tunnels of tunnelkit.toml, or of the environment.

    With no file, TUNNELKIT_GATEWAY and TUNNELKIT_TARGETS give one tunnel, and each target listens on its own port.

    \b
    Examples:
      tunnelkit up
      tunnelkit up staging -f ops/tunnelkit.toml --detach
      TUNNELKIT_GATEWAY=jumpbox TUNNELKIT_TARGETS=db:5432 tunnelkit up
    """
    from tunnelkit.runtime import loops
    from tunnelkit.service.signals import leave_pid_1_to_an_init

    leave_pid_1_to_an_init()  # early: the kernel drops a signal that PID 1 does not handle
    address = health_address(health)
    plans = plans_of(flags, names or [], address)
    several = len(plans) > 1
    output.name_tunnels(several)
    if detach:
        if health is not None:
            raise SettingsError("--health is for tunnels in the foreground. Use `tunnelkit status` with --detach.")
        return loops.run(_detach_all(plans, as_json))

    def on_ready(status: Status) -> None:
        output.print_ready(status, as_json or _logs_json(), f"{status.name}." if several else "")
        if status.name is None and _is_kept_to_loopback(plans[0]):
            log.info("Ready, on loopback only. For other containers, set TUNNELKIT_BIND=0.0.0.0 and TUNNELKIT_ALLOW.")
        else:
            log.info("Ready.")

    from tunnelkit.service.foreground import serve
    from tunnelkit_cli.terminal import prompter

    return loops.run(serve(plans, on_ready, prompter(), address, is_service=True))


def plans_of(flags: Flags, names: list[str], health: Endpoint | None) -> list[Plan]:
    """A file in this folder comes first, then the environment, and then a file in a parent folder."""
    if not (names or flags.file or os.path.exists(DEFAULT_FILE)) and (variable("gateway") or find_file() is None):
        return [sidecar_plan(flags.settings, flag_of, health)]
    if not names and not flags.file and variable("gateway") and variable("targets"):
        log.warning("Using %s. TUNNELKIT_GATEWAY and TUNNELKIT_TARGETS count only with no file.", DEFAULT_FILE)
    wanted = list(dict.fromkeys(name.removeprefix("@") for name in names))
    return [flags.plan(f"@{name}") for name in wanted or read_file(flags.file)]


def _logs_json() -> bool:
    """A container's log is stdout and stderr together, so then the ready line is JSON too."""
    return any(isinstance(handler.formatter, logs.JsonFormat) for handler in logging.getLogger("tunnelkit").handlers)


def _is_kept_to_loopback(plan: Plan) -> bool:
    """Whether `bind` is all that keeps other containers out."""
    follows_bind = any(s.kind != "reverse" and not s.listen.host and not s.listen.path for s in plan.forwards)
    return follows_bind and plan.settings.bind in ("127.0.0.1", "::1", "localhost")


async def _detach_all(plans: list[Plan], as_json: bool) -> int:
    from tunnelkit.service.holders import with_holder

    code = 0
    for plan in plans:
        logs.current_tunnel.set(plan.name)
        try:
            await detach_one(plan, as_json, f"{plan.name}." if len(plans) > 1 else "")
        except TunnelError as error:
            output.report(await with_holder(error))
            code = code or error.exit_code
    return code
