"""`tunnelkit run`."""

import os
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated

import typer

from tunnelkit.config.file import DEFAULT_FILE
from tunnelkit.config.plan import Plan
from tunnelkit.errors import SettingsError
from tunnelkit_cli.options import Flags, Local, Name, Targets, with_flags

if TYPE_CHECKING:
    from tunnelkit.service.run import TunnelChoice

app = typer.Typer()


@app.command()
@with_flags()
def run(
    flags: Flags,
    context: typer.Context,
    gateway: Annotated[
        str | None, typer.Argument(metavar="GATEWAY", help="As for `open`. @NAME borrows that tunnel if it is running.")
    ] = None,
    targets: Targets = None,
    local: Local = None,
    env: Annotated[list[str] | None, typer.Option("-e", "--env", metavar="KEY=VALUE", help="Set a variable.")] = None,
    name: Name = None,
) -> int:
    """Run a local command, given after --, with a tunnel for as long as it lasts.

    {NAME.host}, {NAME.port}, {NAME.address} and {NAME.url} are filled in, in its arguments and in --env, and it
    gets TUNNEL_<NAME>_HOST, _PORT and _ADDRESS. The exit status is the command's; tunnelkit's own failures are 125.

    \b
    Examples:
      tunnelkit run jumpbox db:5432 -- psql -h {db.host} -p {db.port}
      tunnelkit run jumpbox consul:8500 --env CONSUL_HTTP_ADDR={consul.address} -- terraform apply
      tunnelkit run @staging -- ./migrate.sh
    """
    from tunnelkit.runtime import loops
    from tunnelkit.service.run import run_with_tunnel
    from tunnelkit_cli.terminal import prompter

    if not context.obj:
        raise SettingsError("The command is missing. Write it after --, as in: run jumpbox db:5432 -- psql …")
    if any(not pair.partition("=")[0] or "=" not in pair for pair in env or ()):
        raise SettingsError("--env takes KEY=VALUE.")
    variables = dict(pair.split("=", 1) for pair in env or ())
    choice = _choose(flags, gateway, [*(targets or ()), *(local or ())], name)
    return loops.run(run_with_tunnel(choice, context.obj, variables, prompter()))


def _choose(flags: Flags, gateway: str | None, targets: list[str], name: str | None) -> "TunnelChoice":
    from tunnelkit.service.borrowing import AnyTunnel, FromEntry, SameAs
    from tunnelkit.service.run import TunnelChoice

    if gateway is None and name is None:
        raise SettingsError("The gateway is missing. Write: run GATEWAY TARGET… -- COMMAND…")
    if gateway is not None and gateway.startswith("@") and name is None:
        name = gateway[1:]
    if gateway not in (None, f"@{name}") or targets or flags.settings:
        plan = replace(flags.plan(gateway or f"@{name}", targets), name=name)
        # A borrower keeps the tunnel from being idle, so it need not repeat the timeout.
        return TunnelChoice(name, SameAs(plan, ["idle_timeout"]), lambda: plan)

    def read_entry() -> Plan:
        if flags.file is None and not os.path.exists(DEFAULT_FILE):
            raise SettingsError(
                f"The tunnel {name} is not running, and there is no {DEFAULT_FILE} here to open it from. "
                "Give a gateway and targets, or name the file with -f."
            )
        return flags.plan(f"@{name}")

    return TunnelChoice(name, FromEntry(read_entry, flags.file) if gateway or flags.file else AnyTunnel(), read_entry)
