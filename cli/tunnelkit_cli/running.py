"""`tunnelkit run`."""

from dataclasses import replace
from typing import TYPE_CHECKING, Annotated

import typer

from tunnelkit.config.finding import DEFAULT_FILE, find_file
from tunnelkit.config.plan import Plan
from tunnelkit.errors import SettingsError
from tunnelkit_cli.help import App, TakesCommand
from tunnelkit_cli.options import LISTENER_SETTINGS, Flags, Local, Name, Targets, with_flags

if TYPE_CHECKING:
    from tunnelkit.service.wanted import TunnelChoice

app = App()


@app.command(cls=TakesCommand)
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
    proxy: Annotated[
        bool, typer.Option("--proxy", help="Point HTTP_PROXY, HTTPS_PROXY and ALL_PROXY at the tunnel.")
    ] = False,
) -> int:
    """Run a local command, with a tunnel for as long as it lasts.

    {NAME.host}, {NAME.port}, {NAME.address} and {NAME.url} are filled in, in its arguments and in --env, and it
    gets TUNNEL_<NAME>_HOST, _PORT and _ADDRESS. The exit status is the command's; tunnelkit's own failures are 125.

    \b
    Examples:
      tunnelkit run jumpbox db:5432 -- psql -h {db.host} -p {db.port}
      tunnelkit run jumpbox db:5432 --env PGPORT={db.port} -- ./migrate.sh
      tunnelkit run --proxy jumpbox -- curl https://api.internal/
      tunnelkit run @staging -- terraform plan
    """
    from tunnelkit.runtime import loops
    from tunnelkit.service.run import Surroundings, run_with_tunnel
    from tunnelkit_cli.terminal import prompter

    if not context.obj:
        raise SettingsError("The command is missing. Write it after --, as in: run jumpbox db:5432 -- psql …")
    if any(not pair.partition("=")[0] or "=" not in pair for pair in env or ()):
        raise SettingsError("--env takes KEY=VALUE.")
    variables = dict(pair.split("=", 1) for pair in env or ())
    choice = _choose(flags, gateway, [*(targets or ()), *(local or ())], name)
    entry = choice.name if gateway is None else gateway[1:] if gateway.startswith("@") else None
    surroundings = Surroundings(variables, proxy, entry, flags.file)
    return loops.run(run_with_tunnel(choice, context.obj, surroundings, prompter()))


def _choose(flags: Flags, gateway: str | None, targets: list[str], name: str | None) -> "TunnelChoice":
    from tunnelkit.service.wanted import AnyTunnel, SameAs, TunnelChoice

    if gateway is None and name is None:
        raise SettingsError("The gateway is missing. Write: run GATEWAY TARGET… -- COMMAND…")
    if gateway is not None and gateway.startswith("@") and name is None:
        name = gateway[1:]
    # With @NAME, only flags that concern its ports make it another tunnel than the entry's.
    other_flags = [each for each in flags.settings if gateway is None or each in LISTENER_SETTINGS]
    if gateway not in (None, f"@{name}") or targets or other_flags:
        plan = replace(flags.plan(gateway or f"@{name}", targets), name=name)
        # A borrower keeps the tunnel from being idle, so it need not repeat the timeout.
        return TunnelChoice(name, SameAs(plan, ["idle_timeout"]), lambda: plan)

    def read_entry() -> Plan:
        if find_file(flags.file) is None:
            raise SettingsError(
                f"The tunnel {name} is not running as asked, and there is no {DEFAULT_FILE} here to open it from. "
                "Give a gateway and targets, or name the file with -f."
            )
        return flags.plan(f"@{name}")

    wanted = flags.choice(f"@{name}", uses_forwards=True).wanted if gateway or flags.file else AnyTunnel()
    return TunnelChoice(name, wanted, read_entry)
