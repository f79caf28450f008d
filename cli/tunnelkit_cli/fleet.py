"""`tunnelkit fleet`, and its commands that only read."""

import sys
from collections.abc import Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tunnelkit_cli import fleet_units, output
from tunnelkit_cli.adapters import OptionsAnywhere, Timeout
from tunnelkit_cli.fleet_settings import Way, with_fleet
from tunnelkit_cli.options import LISTENER_SETTINGS, Flags, with_flags

if TYPE_CHECKING:
    from tunnelkit.fleet import Unit

_STRICT = "--strict-host-key-checking"


class _Group(OptionsAnywhere):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """As in fleetctl, the switch may stand alone or take `=false`."""
        words = [
            f"{word}=true"
            if word == _STRICT and after.lower() not in ("true", "false", "yes", "no", "1", "0")
            else word
            for word, after in zip(args, [*args[1:], ""], strict=False)
        ]
        return super().parse_args(ctx, words)


app, group = typer.Typer(), typer.Typer(cls=_Group)
app.add_typer(group, name="fleet")
group.add_typer(fleet_units.app)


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
    tls = {"ca_file": ca_file, "cert_file": cert_file, "key_file": key_file}
    context.obj = Way(flags, ssh, {"endpoint": endpoint, "timeout": timeout, **tls})


@group.command()
def machines(context: typer.Context, as_json: output.Json = False) -> None:
    """List the cluster's machines."""
    found = with_fleet(context, lambda fleet: fleet.machines())
    rows = [(m.id, m.primary_ip, ",".join(f"{k}={v}" for k, v in sorted(m.metadata.items()))) for m in found]
    _print(as_json, [asdict(machine) for machine in found], ("MACHINE", "IP", "METADATA"), rows)


@group.command()
def units(context: typer.Context, as_json: output.Json = False) -> None:
    """List the units, with their desired and current states."""
    from tunnelkit.fleet.rules import is_global

    found = with_fleet(context, lambda fleet: fleet.units())
    rows = [
        (u.name, u.desired_state, *((None, "global") if is_global(u.options) else (u.current_state, u.machine_id)))
        for u in found
    ]
    _print(as_json, [_as_json(unit) for unit in found], ("UNIT", "DESIRED", "CURRENT", "MACHINE"), rows)


@group.command()
def states(
    context: typer.Context,
    name: Annotated[str | None, typer.Argument(metavar="UNIT", help="Only this one.")] = None,
    as_json: output.Json = False,
) -> None:
    """List what systemd says of each unit on each machine."""
    wanted = name and fleet_units.unit_name(name)
    found = with_fleet(context, lambda fleet: fleet.states(wanted))
    rows = [(s.name, s.machine_id, s.load_state, s.active_state, s.sub_state) for s in found]
    _print(as_json, [asdict(state) for state in found], ("UNIT", "MACHINE", "LOAD", "ACTIVE", "SUB"), rows)


@group.command()
def cat(
    context: typer.Context, name: Annotated[str, typer.Argument(metavar="UNIT")], as_json: output.Json = False
) -> None:
    """Print a unit's file, as fleet stores it."""
    from tunnelkit.fleet.client import no_such_unit

    name = fleet_units.unit_name(name)
    unit = with_fleet(context, lambda fleet: fleet.unit(name))
    if unit is None:
        raise no_such_unit(name)
    if as_json:
        output.print_json(_as_json(unit) | {"text": unit.text})
    else:
        sys.stdout.buffer.write(unit.text.encode(errors="replace"))  # UTF-8 in any locale, so that `apply` takes it


def _as_json(unit: "Unit") -> dict[str, Any]:
    return asdict(unit) | {"options": [option._asdict() for option in unit.options]}


def _print(as_json: bool, items: object, header: Sequence[str], rows: Sequence[Sequence[str | None]]) -> None:
    if as_json:
        output.print_json(items)
    else:
        print(output.table([header, *([cell or "-" for cell in row] for row in rows)]))
