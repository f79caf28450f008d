"""`tunnelkit open`."""

import itertools
import logging
import os
import re
from dataclasses import replace
from functools import partial
from typing import Annotated, Any

import typer

from tunnelkit.config.environment import health_address
from tunnelkit.config.plan import Plan
from tunnelkit.errors import SettingsError
from tunnelkit.model.names import check_tunnel_name
from tunnelkit.model.status import Status
from tunnelkit_cli import output
from tunnelkit_cli.help import App, Command
from tunnelkit_cli.options import Detach, Flags, Gateway, Health, Local, Name, Targets, with_flags

log = logging.getLogger("tunnelkit.cli")
app = App()


class _MindsDashF(Command):
    """To ssh, -f means the background. Here it takes the tunnelkit.toml, which is only of use with an @NAME."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        for word, following in itertools.pairwise([*args, "-"]):
            if found := re.fullmatch(r"-[NnTC46Aqv]*f(.*)", word):
                file = found[1] or following
                has_entry = any(other.startswith("@") for other in args if other != file)
                is_ssh_flags = bool(re.fullmatch(r"[NnTC46Aqvg]*([LRD].*)?", found[1] or "?"))
                if not (os.path.isfile(file) or file.endswith(".toml")) and (
                    file.startswith("-") or is_ssh_flags or not has_entry
                ):
                    raise SettingsError(
                        "Here -f is --file, the tunnelkit.toml. For the background, write --detach; "
                        "or give the whole line to `tunnelkit ssh`, which reads it as ssh does."
                    )
        return super().parse_args(ctx, args)


@app.command("open", cls=_MindsDashF)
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
    compress: Annotated[bool, typer.Option("-C", help="Compress, as in ssh.")] = False,
    only_ipv4: Annotated[bool, typer.Option("-4", help="Reach the gateway over IPv4.")] = False,
    only_ipv6: Annotated[bool, typer.Option("-6", help="Reach the gateway over IPv6.")] = False,
    no_session: Annotated[bool, typer.Option("-N", "-n", "-T", help="As in ssh. They change nothing here.")] = False,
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
    targets = [*(targets or ()), *(local or ())]
    plan = flags.plan(gateway, targets)
    lines = {"Compression=yes": compress, "AddressFamily=inet": only_ipv4, "AddressFamily=inet6": only_ipv6}
    if any(lines.values()):
        options = [*(line for line, is_wanted in lines.items() if is_wanted), *plan.settings.ssh_option]
        plan = Flags(flags.settings | {"ssh_option": options}, flags.file).plan(gateway, targets)
    if name is not None:
        plan = replace(plan, name=check_tunnel_name(name))
    return keep_open(plan, detach, health, as_json)


def keep_open(plan: Plan, detach: bool, health: str | None, as_json: bool) -> int:
    from tunnelkit.runtime import loops
    from tunnelkit_cli.terminal import prompter

    if detach:
        if health is not None:
            raise SettingsError("--health is for a tunnel in the foreground. Use `tunnelkit status` with --detach.")
        return loops.run(detach_one(plan, as_json))

    from tunnelkit.service.foreground import serve
    from tunnelkit.service.signals import leave_pid_1_to_an_init

    leave_pid_1_to_an_init()
    return loops.run(serve([plan], partial(_print_ready, plan, as_json), prompter(), health_address(health)))


def _print_ready(plan: Plan, as_json: bool, status: Status, prefix: str = "") -> None:
    if as_json or not (plan.as_ssh and plan.as_ssh.command):
        return output.print_ready(status, as_json, prefix)
    for line in output.forward_table(status).splitlines():  # stdout is the remote command's.
        log.info("%s", line)


async def detach_one(plan: Plan, as_json: bool, prefix: str = "") -> int:
    from tunnelkit.service.detach import detach
    from tunnelkit_cli.terminal import prompter

    status = await detach(plan, prompter())
    _print_ready(plan, as_json, status, prefix)
    log.info("Running in the background. End it with `tunnelkit close %s`.", status.name)
    return 0
