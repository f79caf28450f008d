"""`tunnelkit up`: the tunnels of a file, or the one of the environment."""

import logging
import os
from typing import Annotated

import typer

from tunnelkit.config.file import DEFAULT_FILE, read_file
from tunnelkit.config.request import Request
from tunnelkit.config.sidecar import sidecar_request
from tunnelkit.errors import SettingsError, TunnelError
from tunnelkit.service import logs
from tunnelkit.status import Status
from tunnelkit_cli import output
from tunnelkit_cli.opening import detach_one
from tunnelkit_cli.options import Detach, Flags, Health, flag_of, health_address, with_flags

log = logging.getLogger("tunnelkit.cli")
app = typer.Typer()


@app.command()
@with_flags(level=logging.INFO)
def up(
    flags: Flags,
    names: Annotated[list[str] | None, typer.Argument(metavar="NAME", help="Which tunnels; default all.")] = None,
    detach: Detach = False,
    health: Health = None,
    as_json: output.Json = False,
) -> int:
    """Run the tunnels of tunnelkit.toml, or of the environment.

    With no file, TUNNELKIT_GATEWAY and TUNNELKIT_TARGETS give one tunnel, and each target listens on its own port.

    \b
    Examples:
      tunnelkit up
      tunnelkit up staging -f ops/tunnelkit.toml --detach
      TUNNELKIT_GATEWAY=jumpbox TUNNELKIT_TARGETS=consul:8500 tunnelkit up --health 9090
    """
    from tunnelkit import offload
    from tunnelkit.service.signals import leave_pid_1_to_an_init

    if names or flags.file or os.path.exists(DEFAULT_FILE):
        wanted = list(dict.fromkeys(name.removeprefix("@") for name in names or ()))
        requests = [flags.request(f"@{name}") for name in wanted or read_file(flags.file)]
    else:
        requests = [sidecar_request(flags.settings, flag_of)]
    several = len(requests) > 1
    output.name_tunnels(several)
    if detach:
        if health is not None:
            raise SettingsError("--health is for tunnels in the foreground. Use `tunnelkit status` with --detach.")
        return offload.run(_detach_all(requests, as_json))

    def on_ready(status: Status) -> None:
        output.print_ready(status, as_json, f"{status.name}." if several else "")
        request = next(request for request in requests if request.name == status.name)
        hosts = {spec.listen.host or request.settings.bind for spec in request.forwards if spec.listen.port}
        if status.name is None and hosts & {"127.0.0.1", "::1", "localhost"}:
            log.info("Ready, on loopback only. For other containers, set TUNNELKIT_BIND=0.0.0.0 and TUNNELKIT_ALLOW.")
        else:
            log.info("Ready.")

    address = health_address(health)
    leave_pid_1_to_an_init()
    from tunnelkit.service.foreground import serve
    from tunnelkit_cli.terminal import prompter

    return offload.run(serve(requests, on_ready, prompter(), address, is_service=True))


async def _detach_all(requests: list[Request], as_json: bool) -> int:
    code = 0
    for request in requests:
        logs.current_tunnel.set(request.name)
        try:
            await detach_one(request, as_json, f"{request.name}." if len(requests) > 1 else "")
        except TunnelError as error:
            output.report(error)
            code = code or error.exit_code
    return code
