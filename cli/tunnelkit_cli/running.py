"""`tunnelkit run`."""

from dataclasses import replace
from typing import Annotated

import typer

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
    from tunnelkit.service.around import run_around
    from tunnelkit_cli.terminal import prompter

    if not context.obj:
        raise SettingsError("The command is missing. Write it after --, as in: run jumpbox db:5432 -- psql …")
    if any(not pair.partition("=")[0] or "=" not in pair for pair in env or ()):
        raise SettingsError("--env takes KEY=VALUE.")
    variables = dict(pair.split("=", 1) for pair in env or ())
    specs = [*(targets or ()), *(local or ())]
    if gateway is None and name is None:
        raise SettingsError("The gateway is missing. Write: run GATEWAY TARGET… -- COMMAND…")
    gateway = gateway or f"@{name}"
    name = name or (gateway[1:] if gateway.startswith("@") else None)

    def request() -> Request:
        return replace(flags.request(gateway, specs), name=name)

    # A tunnel that is only named, with nothing else asked of it, is borrowed however it was started.
    as_it_is = gateway == f"@{name}" and not specs and not flags.settings
    return offload.run(run_around(request, name, as_it_is, context.obj, variables, prompter()))
