"""The options of `tunnelkit fleet` itself, which all of its subcommands share."""

import itertools
from typing import Annotated, Any, NamedTuple

import typer

from tunnelkit_cli.adapter_group import AdapterGroup
from tunnelkit_cli.adapters import Timeout
from tunnelkit_cli.help import App
from tunnelkit_cli.options import LISTENER_SETTINGS, Flags, with_flags

_STRICT = "--strict-host-key-checking"
_BOOLEANS = ("true", "false", "yes", "no", "1", "0")


class FleetOptions(NamedTuple):
    """What a subcommand finds in its context: tunnelkit's flags, fleetctl's SSH flags, and arguments for `Fleet`."""

    flags: Flags
    fleetctl: dict[str, str | None]
    arguments: dict[str, Any]


class _FleetGroup(AdapterGroup):
    """The group of `fleet`. As in fleetctl, its --strict-host-key-checking may stand alone or take a value."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        words = []
        for word, following in itertools.zip_longest(args, args[1:], fillvalue=""):
            stands_alone = word == _STRICT and following.lower() not in _BOOLEANS
            words.append(f"{word}=true" if stands_alone else word)
        return super().parse_args(ctx, words)


group = App(cls=_FleetGroup)


@group.callback()
@with_flags(without=(*LISTENER_SETTINGS, "forward_agent", "forward_agent_keys"))
def fleet(
    flags: Flags,
    context: typer.Context,
    tunnel: Annotated[str | None, typer.Option("--tunnel", "--via", metavar="GATEWAY", help="The gateway.")] = None,
    endpoint: Annotated[
        str | None, typer.Option(metavar="URL", help="fleet, as the gateway sees it (unix:///var/run/fleet.sock).")
    ] = None,
    ssh_username: Annotated[str | None, typer.Option(metavar="NAME", help="Login name on the gateway (core).")] = None,
    ssh_timeout: Annotated[str | None, typer.Option(metavar="TIME", help="For connecting to it (10s).")] = None,
    known_hosts_file: Annotated[
        str | None, typer.Option(metavar="FILE", help="fleetctl's known hosts (~/.fleetctl/known_hosts, and ssh's).")
    ] = None,
    strict_host_key_checking: Annotated[
        str | None, typer.Option(metavar="BOOL", help="=false accepts any host key (true).")
    ] = None,
    ca_file: Annotated[str | None, typer.Option(metavar="FILE", help="The CA of an https endpoint.")] = None,
    cert_file: Annotated[str | None, typer.Option(metavar="FILE", help="A client certificate for it.")] = None,
    key_file: Annotated[str | None, typer.Option(metavar="FILE", help="That certificate's key.")] = None,
    timeout: Timeout = "60s",
) -> None:
    """Manage a CoreOS fleet cluster through a gateway.

    These options may also follow the subcommand. Those from --tunnel to --key-file are fleetctl's, and can be set as
    variables, as in FLEETCTL_TUNNEL.

    \b
    Examples:
      tunnelkit fleet --tunnel 10.0.0.5 machines
      tunnelkit fleet --tunnel 10.0.0.5 apply www.service --wait 60s
    """
    ssh = {
        "tunnel": tunnel,
        "ssh_username": ssh_username,
        "ssh_timeout": ssh_timeout,
        "known_hosts_file": known_hosts_file,
        "strict_host_key_checking": strict_host_key_checking,
    }
    arguments = {
        "endpoint": endpoint,
        "ca_file": ca_file,
        "cert_file": cert_file,
        "key_file": key_file,
        "timeout": timeout,
    }
    context.obj = FleetOptions(flags, ssh, arguments)
