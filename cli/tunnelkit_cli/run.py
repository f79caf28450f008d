"""`tunnelkit run`."""

from typing import Annotated

import typer

from tunnelkit.config.environment import variable
from tunnelkit.config.sidecar import targets_of_environment
from tunnelkit.errors import SettingsError
from tunnelkit.named.request import Request
from tunnelkit.run.command import Surroundings, run_with_tunnel
from tunnelkit_cli import completion
from tunnelkit_cli.help import TakesCommand
from tunnelkit_cli.options import Flags, Local, NewName, Targets, with_flags
from tunnelkit_cli.terminal import prompter

Parser = TakesCommand


@with_flags()
async def run(
    flags: Flags,
    context: typer.Context,
    gateway: Annotated[
        str | None,
        typer.Argument(
            metavar="GATEWAY",
            autocompletion=completion.gateways,
            help="As for `open`. @NAME borrows that tunnel if it is running. Default: TUNNELKIT_GATEWAY.",
        ),
    ] = None,
    targets: Targets = None,
    local: Local = None,
    env: Annotated[list[str] | None, typer.Option("-e", "--env", metavar="KEY=VALUE", help="Set a variable.")] = None,
    name: NewName = None,
    proxy: Annotated[
        bool, typer.Option("--proxy", help="Point HTTP_PROXY, HTTPS_PROXY and ALL_PROXY at the tunnel.")
    ] = False,
) -> int:
    """Run a local command, with a tunnel for as long as it lasts.

    {NAME.host}, {NAME.port}, {NAME.address} and {NAME.url} are filled in, in its arguments and in --env, and it
    gets TUNNEL_<NAME>_HOST, _PORT and _ADDRESS. The exit status is the command's; tunnelkit's own failures are 125.
    With --route, it reaches those names and networks as they are, with no forward.

    \b
    Examples:
      tunnelkit run jumpbox db:5432 -- psql -h {db.host} -p {db.port}
      tunnelkit run jumpbox db:5432 --env PGPORT={db.port} -- ./migrate.sh
      tunnelkit run jumpbox --route '*.internal' -- terraform apply
      tunnelkit run --proxy jumpbox -- curl https://api.internal/
      tunnelkit run @staging -- terraform plan
    """
    if not context.obj:
        raise SettingsError("The command is missing. Write it after --, as in: run jumpbox db:5432 -- psql …")
    if any(not pair.partition("=")[0] or "=" not in pair for pair in env or ()):
        raise SettingsError("--env takes KEY=VALUE.")
    variables = dict(pair.split("=", 1) for pair in env or ())
    request = _request(flags, gateway, [*(targets or ()), *(local or ())], name)
    return await run_with_tunnel(request, context.obj, Surroundings(variables, proxy), prompter())


def _request(flags: Flags, gateway: str | None, targets: list[str], name: str | None) -> Request:
    if gateway is not None or name is not None:
        return flags.request(gateway, targets, name)
    if variable("gateway") is None:
        raise SettingsError("The gateway is missing. Write: run GATEWAY TARGET… -- COMMAND…, or set TUNNELKIT_GATEWAY.")
    # Unlike a sidecar's, these targets get free ports, because the command is told which they are.
    return flags.request(variable("gateway"), [*targets_of_environment(), *targets])
