"""`tunnelkit connect`."""

from typing import Annotated

import typer

from tunnelkit.model.addresses import is_ip_address, parse_target
from tunnelkit.run.stdio import run_connect
from tunnelkit_cli import output
from tunnelkit_cli.options import LISTENER_SETTINGS, Flags, Gateway, with_flags
from tunnelkit_cli.terminal import prompter


@with_flags(without=[name for name in LISTENER_SETTINGS if name not in ("consul_addr", "drain")])
async def connect(
    flags: Flags,
    gateway: Gateway,
    target: Annotated[str, typer.Argument(metavar="TARGET", help="HOST:PORT, a socket's path, or consul://SERVICE.")],
) -> int:
    """Join stdin and stdout to a target, as ssh -W does.

    This makes tunnelkit a ProxyCommand for ssh and git.

    \b
    Examples:
      tunnelkit connect jumpbox redis:6379
      ssh -o ProxyCommand='tunnelkit connect @staging %h:%p' app.internal
    """
    host, _, port = target.rpartition(":")
    if is_ip_address(host):  # ssh's %h gives an IPv6 address without brackets.
        target = f"[{host}]:{port}"
    with output.failed_connections_unlogged():
        return await run_connect(flags.request(gateway), parse_target(target), prompter())
