"""`tunnelkit ssh`."""

import logging
import os
from dataclasses import replace
from typing import Annotated, Any

import typer

from tunnelkit.config.plan import AsSsh, Plan
from tunnelkit.config.sources import make_plan
from tunnelkit.errors import SettingsError
from tunnelkit.named.request import Request
from tunnelkit.ssh.chain import plan_chain
from tunnelkit.ssh.ssh_config import HostConfig
from tunnelkit_cli import output
from tunnelkit_cli.help import Command
from tunnelkit_cli.open import keep_open
from tunnelkit_cli.options import Detach, Flags, Health, NewName, flag_of, with_flags
from tunnelkit_cli.ssh_arguments import SshArguments, read_arguments


class Parser(Command):
    """Leaves only the long options to typer. The rest becomes the context's `obj`."""

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return ["[SSH'S OPTIONS] [OPTIONS] GATEWAY [COMMAND…]"]

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        takes_value = [p for p in self.params if not (getattr(p, "is_flag", False) or getattr(p, "count", False))]
        ctx.obj = read_arguments(args, [name for parameter in takes_value for name in parameter.opts])
        return super().parse_args(ctx, ctx.obj.ours)


@with_flags(without=["file"], level=logging.INFO, short=False)
def ssh(
    flags: Flags,
    context: typer.Context,
    detach: Detach = False,
    name: NewName = None,
    health: Health = None,
    as_json: output.Json = False,
    version: Annotated[bool, typer.Option("--version", callback=output.print_version, hidden=True)] = False,
) -> int:
    """Make a tunnel from an ssh or autossh command line.

    The arguments are read as ssh reads them, and mean what they mean there. The long options below work too.

    \b
    Examples:
      tunnelkit ssh -fNL 5432:localhost:5432 box
      tunnelkit ssh -D 1080 -C -N box --name proxy
      tunnelkit ssh -M 0 -f -N -R 2222:localhost:22 box
    """
    arguments: SshArguments = context.obj
    for warning in arguments.warnings:
        output.log.warning("%s", warning)
    plan = _plan(arguments, flags)
    config = plan_chain(plan, plan.gateway)[-1].config
    plan = replace(plan, as_ssh=AsSsh(_command(arguments, config)))
    if config.stdin_null:
        with open(os.devnull) as nothing:
            os.dup2(nothing.fileno(), 0)
    request = Request(plan.gateways, name=name, prepared=plan)
    return keep_open(request, detach or config.fork_after_authentication, health, as_json)


def _plan(arguments: SshArguments, flags: Flags) -> Plan:
    if not arguments.gateway:
        raise SettingsError("The gateway is missing, as in: tunnelkit ssh -NL 5432:localhost:5432 jumpbox")
    ours = flags.settings.get("ssh_option", [])
    assert isinstance(ours, list)
    lines = [*arguments.overrides, *arguments.options, *ours]
    settings = arguments.settings | flags.settings | {"ssh_option": lines or None}
    plan = make_plan([arguments.gateway], (), settings, origin=flag_of)
    return replace(plan, as_ssh=AsSsh(" ".join(arguments.command) or None))


def _command(arguments: SshArguments, config: HostConfig) -> str | None:
    """Return the remote command, with its words joined by spaces as ssh joins them, or None if there is none.

    Where ssh would open an interactive shell, a tunnel runs nothing.
    """
    if config.session_type == "none":
        return None
    if arguments.command and config.remote_command:
        raise SettingsError("There is a command, and a RemoteCommand in ssh_config. Add -o RemoteCommand=none.")
    is_for_a_person = config.request_tty in ("yes", "force") or config.session_type == "subsystem"
    return " ".join(arguments.command) or (None if is_for_a_person else config.remote_command)
