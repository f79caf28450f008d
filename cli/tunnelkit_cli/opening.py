"""`tunnelkit open`."""

import logging
from dataclasses import replace

import typer

from tunnelkit.config.environment import health_address
from tunnelkit.config.plan import Plan
from tunnelkit.errors import SettingsError
from tunnelkit.model.names import check_tunnel_name
from tunnelkit_cli import output
from tunnelkit_cli.options import Detach, Flags, Gateway, Health, Local, Name, Targets, with_flags

log = logging.getLogger("tunnelkit.cli")
app = typer.Typer()


@app.command("open")
@with_flags(level=logging.INFO)
def open_tunnel(
    flags: Flags,
    gateway: Gateway,
    targets: Targets = None,
    local: Local = None,
    detach: Detach = False,
    name: Name = None,
    health: Health = None,
    as_json: output.Json = False,
) -> int:
    """Open a tunnel, and keep it open through any outage.

    \b
    Examples:
      tunnelkit open jumpbox:22 consul:8500          a free local port
      tunnelkit open jumpbox 5432:db.internal:5432   local port 5432
      tunnelkit open jumpbox ./d.sock:/var/run/docker.sock
      tunnelkit open jumpbox -D 1080 -R 8080:localhost:3000
      tunnelkit open jumpbox db:5432 --detach --name db
    """
    from tunnelkit.runtime import loops
    from tunnelkit_cli.terminal import prompter

    plan = flags.plan(gateway, [*(targets or ()), *(local or ())])
    if name is not None:
        plan = replace(plan, name=check_tunnel_name(name))
    if detach:
        if health is not None:
            raise SettingsError("--health is for a tunnel in the foreground. Use `tunnelkit status` with --detach.")
        return loops.run(detach_one(plan, as_json))

    from tunnelkit.service.foreground import serve
    from tunnelkit.service.signals import leave_pid_1_to_an_init

    leave_pid_1_to_an_init()
    return loops.run(
        serve([plan], lambda status: output.print_ready(status, as_json), prompter(), health_address(health))
    )


async def detach_one(plan: Plan, as_json: bool, prefix: str = "") -> int:
    from tunnelkit.service.detach import detach
    from tunnelkit_cli.terminal import prompter

    status = await detach(plan, prompter())
    output.print_ready(status, as_json, prefix)
    log.info("Running in the background. End it with `tunnelkit close %s`.", status.name)
    return 0
