"""`tunnelkit run`."""

import os
from dataclasses import replace
from typing import Annotated

import typer

from tunnelkit.config.file import DEFAULT_FILE
from tunnelkit.config.request import Request
from tunnelkit.errors import SettingsError
from tunnelkit_cli.options import Flags, Local, Name, Targets, with_flags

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
    from tunnelkit import offload
    from tunnelkit.service.around import Borrowing, run_around
    from tunnelkit_cli.terminal import prompter

    if not context.obj:
        raise SettingsError("The command is missing. Write it after --, as in: run jumpbox db:5432 -- psql …")
    if any(not pair.partition("=")[0] or "=" not in pair for pair in env or ()):
        raise SettingsError("--env takes KEY=VALUE.")
    variables = dict(pair.split("=", 1) for pair in env or ())
    specs = [*(targets or ()), *(local or ())]
    if gateway is None and name is None:
        raise SettingsError("The gateway is missing. Write: run GATEWAY TARGET… -- COMMAND…")
    borrowing: Borrowing = "same"
    if gateway is not None and gateway.startswith("@") and name is None:
        name = gateway[1:]
    if gateway in (None, f"@{name}") and not specs and not flags.settings:
        borrowing = "entry" if gateway or flags.file else "any"

    def request() -> Request:
        if borrowing != "same" and flags.file is None and not os.path.exists(DEFAULT_FILE):
            raise SettingsError(
                f"The tunnel {name} is not running, and there is no {DEFAULT_FILE} here to open it from. "
                "Give a gateway and targets, or name the file with -f."
            )
        return replace(flags.request(gateway or f"@{name}", specs), name=name)

    return offload.run(run_around(request, name, borrowing, flags.file, context.obj, variables, prompter()))
