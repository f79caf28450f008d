"""`tunnelkit fleet`, and its commands that only read."""

import itertools
import sys
from collections.abc import Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tunnelkit_cli import output
from tunnelkit_cli.adapters import OptionsAnywhere, Timeout
from tunnelkit_cli.fleet import units
from tunnelkit_cli.fleet.settings import FleetOptions, with_fleet
from tunnelkit_cli.help import App
from tunnelkit_cli.options import LISTENER_SETTINGS, Flags, with_flags

if TYPE_CHECKING:
    from tunnelkit.fleet import Machine, Unit

_STRICT = "--strict-host-key-checking"
_BOOLEANS = ("true", "false", "yes", "no", "1", "0")

_Row = Sequence[str | None]


class _Group(OptionsAnywhere):
    """The group of `fleet`. As in fleetctl, its --strict-host-key-checking may stand alone or take a value."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        words = []
        for word, following in itertools.zip_longest(args, args[1:], fillvalue=""):
            if word == _STRICT and following.lower() not in _BOOLEANS:
                words.append(f"{word}=true")
            else:
                words.append(word)
        return super().parse_args(ctx, words)


app = App()
group = App(cls=_Group)
app.add_typer(group, name="fleet")
group.add_typer(units.app)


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


@group.command()
def machines(context: typer.Context, as_json: output.Json = False) -> None:
    """List the cluster's machines."""
    found = with_fleet(context, lambda fleet: fleet.machines())
    rows = [_machine_row(machine) for machine in found]
    _print(as_json, [asdict(machine) for machine in found], ("MACHINE", "IP", "METADATA"), rows)


@group.command("units")
def list_units(context: typer.Context, as_json: output.Json = False) -> None:
    """List the units, with their desired and current states."""
    found = with_fleet(context, lambda fleet: fleet.units())
    rows = [_unit_row(unit) for unit in found]
    _print(as_json, [_as_json(unit) for unit in found], ("UNIT", "DESIRED", "CURRENT", "MACHINE"), rows)


@group.command()
def states(
    context: typer.Context,
    name: Annotated[str | None, typer.Argument(metavar="UNIT", help="Only this one.")] = None,
    as_json: output.Json = False,
) -> None:
    """List what systemd says of each unit on each machine."""
    if name:
        name = units.unit_name(name)
    found = with_fleet(context, lambda fleet: fleet.states(name))
    rows = [(state.name, state.machine_id, state.load_state, state.active_state, state.sub_state) for state in found]
    _print(as_json, [asdict(state) for state in found], ("UNIT", "MACHINE", "LOAD", "ACTIVE", "SUB"), rows)


@group.command()
def cat(
    context: typer.Context, name: Annotated[str, typer.Argument(metavar="UNIT")], as_json: output.Json = False
) -> None:
    """Print a unit's file, as fleet stores it."""
    from tunnelkit.fleet.client import no_such_unit

    name = units.unit_name(name)
    unit = with_fleet(context, lambda fleet: fleet.unit(name))
    if unit is None:
        raise no_such_unit(name)
    if as_json:
        output.print_json(_as_json(unit) | {"text": unit.text})
    else:
        # The text is written as UTF-8 whatever the locale, so that `apply` can read it back.
        sys.stdout.buffer.write(unit.text.encode(errors="replace"))


def _machine_row(machine: "Machine") -> _Row:
    metadata = ",".join(f"{key}={value}" for key, value in sorted(machine.metadata.items()))
    return machine.id, machine.primary_ip, metadata


def _unit_row(unit: "Unit") -> _Row:
    from tunnelkit.fleet.rules import is_global

    if is_global(unit.options):
        # A global unit is on no one machine, and the current state that fleet gives for it means nothing.
        return unit.name, unit.desired_state, None, "global"
    return unit.name, unit.desired_state, unit.current_state, unit.machine_id


def _as_json(unit: "Unit") -> dict[str, object]:
    return asdict(unit) | {"options": [option._asdict() for option in unit.options]}


def _print(as_json: bool, items: object, header: Sequence[str], rows: Sequence[_Row]) -> None:
    """Print `items` as JSON, or else the rows as a table. An empty cell is a dash, so that `awk` keeps its columns."""
    if as_json:
        output.print_json(items)
    else:
        filled = [[cell or "-" for cell in row] for row in rows]
        print(output.table([header, *filled]))
