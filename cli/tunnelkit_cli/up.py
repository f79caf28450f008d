"""`tunnelkit up`: the tunnels of a file, or the one of the environment."""

import contextlib
import logging
import os
from collections.abc import Iterator
from typing import Annotated

import typer

from tunnelkit.config.environment import health_address, variable
from tunnelkit.config.file import read_file
from tunnelkit.config.plan import Plan
from tunnelkit.config.project import DEFAULT_FILE, find_file, real_path
from tunnelkit.config.sidecar import sidecar_plan
from tunnelkit.errors import SettingsError, TunnelError
from tunnelkit.model.addresses import Endpoint
from tunnelkit.model.status import Status
from tunnelkit.named import logs
from tunnelkit.named.records import note_failure
from tunnelkit.named.request import Request
from tunnelkit.named.state import Identity
from tunnelkit.runtime import loops
from tunnelkit.runtime.signals import leave_pid_1_to_an_init
from tunnelkit_cli import completion, output
from tunnelkit_cli.open import detach_one
from tunnelkit_cli.options import Detach, Flags, Health, flag_of, with_flags
from tunnelkit_cli.terminal import prompter


@with_flags(level=logging.INFO)
def up(
    flags: Flags,
    names: Annotated[
        list[str] | None,
        typer.Argument(metavar="NAME", autocompletion=completion.entries, help="Default: all but `autostart = false`."),
    ] = None,
    detach: Detach = False,
    health: Health = None,
    as_json: output.Json = False,
) -> int:
    """Run the tunnels of tunnelkit.toml, or of the environment.

    With no file, TUNNELKIT_GATEWAY and TUNNELKIT_TARGETS give one tunnel, and each target listens on its own port.

    \b
    Examples:
      tunnelkit up -d
      tunnelkit up staging -f ops/tunnelkit.toml
      TUNNELKIT_GATEWAY=jumpbox TUNNELKIT_TARGETS=db:5432 tunnelkit up
    """
    leave_pid_1_to_an_init()  # This comes first, because the kernel drops a signal that PID 1 does not handle.
    address = health_address(health)
    requests = requests_of(flags, names or [], address)
    with _noting_failure(requests):
        plans = [request.plan() for request in requests]  # A mistake in any of them starts nothing.
    several = len(plans) > 1
    output.name_tunnels(several)
    if detach:
        if health is not None:
            raise SettingsError("--health is for tunnels in the foreground. Use `tunnelkit status` with --detach.")
        return loops.run(_detach_all(requests, as_json))

    def on_ready(status: Status) -> None:
        output.print_ready(status, as_json or _logs_json(), f"{status.name}." if several else "")
        if status.name is None and _is_kept_to_loopback(plans[0]):
            output.log.info(
                "Ready, on loopback only. For other containers, set TUNNELKIT_BIND=0.0.0.0 and TUNNELKIT_ALLOW."
            )
        else:
            output.log.info("Ready.")

    from tunnelkit.named.foreground import serve

    with _noting_failure(requests):  # The health port may be in use.
        return loops.run(serve(plans, on_ready, prompter(), address, is_service=True))


def requests_of(flags: Flags, names: list[str], health: Endpoint | None) -> list[Request]:
    """Return what `up` runs. A file in this folder comes first, then the environment, then a parent folder's file."""
    if not (names or flags.file or os.path.exists(DEFAULT_FILE)) and (variable("gateway") or find_file() is None):
        plan = sidecar_plan(flags.settings, flag_of, health)
        return [Request(plan.gateways, prepared=plan)]
    if not names and not flags.file and variable("gateway") and variable("targets"):
        output.log.warning("Using %s. TUNNELKIT_GATEWAY and TUNNELKIT_TARGETS count only with no file.", DEFAULT_FILE)
    entries = read_file(flags.file)
    wanted = [name.removeprefix("@") for name in names] or [name for name, each in entries.items() if each.autostart]
    if not wanted:
        raise SettingsError(f"Every entry has `autostart = false`. Name those to start: {', '.join(entries)}.")
    read_file(flags.file, [name for name in wanted if name not in entries])  # This refuses a name that is no entry's.
    return [flags.request(f"@{name}") for name in dict.fromkeys(wanted)]


@contextlib.contextmanager
def _noting_failure(requests: list[Request]) -> Iterator[None]:
    """Record an error as the end of each requested entry that is not running, so that `wait` need not wait for it."""
    try:
        yield
    except TunnelError as error:
        for request in requests:
            if request.reference is not None:
                note_failure(Identity.of(request.reference, real_path(request.file)), error)
        raise


def _logs_json() -> bool:
    """Return whether the log is JSON. The ready line then is too, as a container's log mixes the two."""
    return any(isinstance(handler.formatter, logs.JsonFormat) for handler in logging.getLogger("tunnelkit").handlers)


def _is_kept_to_loopback(plan: Plan) -> bool:
    """Return whether `bind` is all that keeps other containers out."""
    follows_bind = any(s.kind != "reverse" and not s.listen.host and not s.listen.path for s in plan.forwards)
    return follows_bind and plan.settings.bind in ("127.0.0.1", "::1", "localhost")


async def _detach_all(requests: list[Request], as_json: bool) -> int:
    failures = output.Failures()
    for request in requests:
        logs.current_tunnel.set(request.reference)
        with failures.reported(), _noting_failure([request]):
            await detach_one(request, as_json, f"{request.reference}." if len(requests) > 1 else "")
    return failures.code
