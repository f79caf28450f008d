"""`tunnelkit open`."""

import itertools
import logging
import os
import re
from functools import partial
from typing import Annotated, Any

import typer

from tunnelkit.config.environment import health_address
from tunnelkit.errors import SettingsError
from tunnelkit.model.status import Status
from tunnelkit.named.detach import detach
from tunnelkit.named.identity import as_typed
from tunnelkit.named.request import Request
from tunnelkit.runtime import loops
from tunnelkit.runtime.signals import leave_pid_1_to_an_init
from tunnelkit_cli import output
from tunnelkit_cli.help import Command
from tunnelkit_cli.options import Detach, Flags, Gateway, Health, Local, NewName, Targets, with_flags
from tunnelkit_cli.ssh_arguments import quoted
from tunnelkit_cli.terminal import prompter


class Parser(Command):
    """To ssh, -f means the background. Here it takes the tunnelkit.toml, which is only of use with a name."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        for word, following in itertools.pairwise([*args, "-"]):
            if found := re.fullmatch(r"-[NnTC46Aqv]*f(.*)", word):
                file = found[1] or following
                has_entry = any(other.startswith(("@", "--name")) for other in args if other != file)
                is_ssh_flags = bool(re.fullmatch(r"[NnTC46Aqvg]*([LRD].*)?", found[1] or "?"))
                if not (os.path.isfile(file) or file.endswith(".toml")) and (
                    file.startswith("-") or is_ssh_flags or not has_entry
                ):
                    raise SettingsError(
                        "Here -f is --file, the tunnelkit.toml. For the background, write --detach; "
                        "or give the whole line to `tunnelkit ssh`, which reads it as ssh does."
                    )
        return super().parse_args(ctx, args)


@with_flags(level=logging.INFO)
def open(
    flags: Flags,
    gateway: Gateway,
    targets: Targets = None,
    local: Local = None,
    in_background: Detach = False,
    name: NewName = None,
    health: Health = None,
    as_json: output.Json = False,
    compress: Annotated[bool, typer.Option("-C", help="Compress, as in ssh.")] = False,
    only_ipv4: Annotated[bool, typer.Option("-4", help="Reach the gateway over IPv4.")] = False,
    only_ipv6: Annotated[bool, typer.Option("-6", help="Reach the gateway over IPv6.")] = False,
    provider: Annotated[str | None, typer.Option("-I", metavar="LIBRARY", help="Use a PKCS#11 token's keys.")] = None,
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
    lines = {"Compression=yes": compress, "AddressFamily=inet": only_ipv4, "AddressFamily=inet6": only_ipv6}
    if provider:
        lines[f"PKCS11Provider={quoted('I', provider)}"] = True
    if any(lines.values()):
        options = [line for line, is_wanted in lines.items() if is_wanted]
        options += flags.request(gateway, targets, name).plan().settings.ssh_option
        flags = Flags(flags.settings | {"ssh_option": options}, flags.file)
    return keep_open(flags.request(gateway, targets, name), in_background, health, as_json)


def keep_open(request: Request, in_background: bool, health: str | None, as_json: bool) -> int:
    """Open the requested tunnel, print its forwards, and return the exit code: at once, or when the tunnel ends."""
    if in_background:
        if health is not None:
            raise SettingsError("--health is for a tunnel in the foreground. Use `tunnelkit status` with --detach.")
        return loops.run(detach_one(request, as_json))

    from tunnelkit.named.foreground import serve

    leave_pid_1_to_an_init()
    request.locate(is_looking=False)  # This refuses a name that is a project's.
    on_ready = partial(_print_ready, request, as_json)
    return loops.run(serve([request.plan()], on_ready, prompter(), health_address(health)))


async def detach_one(request: Request, as_json: bool, prefix: str = "") -> int:
    """Start or reuse a background tunnel, and print its forwards, each name after the `prefix`."""
    status = await detach(request, prompter())
    _print_ready(request, as_json, status, prefix)
    if not status.ready:
        output.log.warning("Not ready yet, and still trying. %s", status.reason)
    output.log.info("Running in the background. End it with `tunnelkit close %s`.", as_typed(status.name, status.file))
    return 0


def _print_ready(request: Request, as_json: bool, status: Status, prefix: str = "") -> None:
    as_ssh = request.prepared and request.prepared.as_ssh
    if as_json or not (as_ssh and as_ssh.command):
        return output.print_ready(status, as_json, prefix)
    for line in output.forward_table(status).splitlines():  # stdout is the remote command's.
        output.log.info("%s", line)
