"""`tunnelkit ssh`."""

import logging
import os
from dataclasses import replace
from typing import Annotated, Any

import typer

from tunnelkit.config.plan import AsSsh, Plan
from tunnelkit.config.sources import make_plan
from tunnelkit.errors import SettingsError
from tunnelkit.model.addresses import local_path
from tunnelkit.model.secrets import masked_address, printable
from tunnelkit.named.request import Request
from tunnelkit.runtime import loops
from tunnelkit.ssh.chain import plan_chain
from tunnelkit.ssh.config_forwards import forwards_of
from tunnelkit.ssh.ssh_config.host_config import HostConfig
from tunnelkit_cli import output
from tunnelkit_cli.help import Command
from tunnelkit_cli.open import keep_open
from tunnelkit_cli.options import Detach, Flags, Health, NewName, flag_of, with_flags
from tunnelkit_cli.ssh_arguments import SshArguments, read_arguments
from tunnelkit_cli.ssh_control import control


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
    control_path = config.control_path and local_path(config.control_path)
    if arguments.request is not None:
        return loops.run(control(arguments.request, control_path, forwards_of(plan, config)))
    if arguments.session_refusal and config.session_type != "none":
        raise SettingsError(arguments.session_refusal)
    is_addressable = config.control_master or config.origins.get("controlpath") == "-o"  # -S counts as an -o there.
    as_ssh = AsSsh(_command(arguments, config), arguments.unnamed, control_path if is_addressable else None)
    # ssh puts a master that persists in the background. One of ssh_config's would do that to every line, unasked.
    persists = config.control_master and config.control_persist and config.origins["controlpersist"] == "-o"
    detach = detach or config.fork_after_authentication or bool(persists and as_ssh.control_path and not as_ssh.command)
    plan = replace(plan, as_ssh=_like_autossh(as_ssh, arguments, detach))
    if config.stdin_null:
        with open(os.devnull) as nothing:
            os.dup2(nothing.fileno(), 0)
    request = Request(plan.gateways, name=name, prepared=plan)
    return keep_open(request, detach, health, as_json)


def _plan(arguments: SshArguments, flags: Flags) -> Plan:
    if not arguments.gateway:
        raise SettingsError("The gateway is missing, as in: tunnelkit ssh -NL 5432:localhost:5432 jumpbox")
    ours = flags.settings.get("ssh_option", [])
    assert isinstance(ours, list)
    lines = [*arguments.overrides, *arguments.options, *ours]
    settings = arguments.settings | flags.settings | {"ssh_option": lines or None}
    plan = make_plan([arguments.gateway], (), settings, origin=flag_of)
    return replace(plan, as_ssh=AsSsh(" ".join(arguments.command) or None, arguments.unnamed))


def _like_autossh(as_ssh: AsSsh, arguments: SshArguments, is_detached: bool) -> AsSsh:
    """Add what autossh would make of the line and of its variables, and warn of the variables that are ignored."""
    variables = {name: value for name, value in os.environ.items() if name.startswith("AUTOSSH_") and value}
    is_autossh = variables.pop("AUTOSSH_PORT", None) is not None or arguments.is_autossh
    keeps_trying = variables.pop("AUTOSSH_GATETIME", None) == "0" or (is_autossh and is_detached)
    pid_file = variables.pop("AUTOSSH_PIDFILE", None)
    if variables:
        output.log.warning("These have no effect in tunnelkit: %s.", printable(", ".join(sorted(variables))))
    line = " ".join(["autossh" if is_autossh else "ssh", *map(masked_address, arguments.words)])
    return replace(as_ssh, keeps_trying=keeps_trying, pid_file=pid_file and local_path(pid_file), line=line)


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
