"""Running an `Engine` for a command: either for that command's own use, or under a name that others can connect to.

A `Claim` is the lock on a tunnel's name. It gives the right to change the name's record, the file that remembers the
tunnel's ports between starts.
"""

import contextlib
import logging
import os
from collections.abc import Callable, Iterator

import anyio

from tunnelkit.config.plan import Plan
from tunnelkit.control.local import LocalHandle, PortMemory
from tunnelkit.control.server import ControlServer
from tunnelkit.engine.engine import Engine
from tunnelkit.errors import GatewayError, SettingsError, TunnelError, UndeliveredError
from tunnelkit.model.events import Event, PromptHandler
from tunnelkit.model.status import Status
from tunnelkit.named import log_file
from tunnelkit.named.holders import naming_holder
from tunnelkit.named.ports import RecordedPorts
from tunnelkit.named.records import prepare_record
from tunnelkit.named.state import Claim
from tunnelkit.relay.remote import RemoteCommand
from tunnelkit.relay.stdio import join_command
from tunnelkit.runtime.files import replace_file
from tunnelkit.runtime.own_file import OwnFile

log = logging.getLogger(__name__)

_TICK = 0.05


async def open_for_command(
    plan: Plan, claim: Claim | None, on_prompt: PromptHandler | None, *, logs_failure: bool
) -> LocalHandle:
    """Start a tunnel with no control socket, and return its handle for the caller to close. Raises TunnelError.

    With a `claim`, the tunnel listens on the ports that the claimed name remembers. With `logs_failure`, a failure
    after the start is logged. That is for a caller that only uses the ports, and so makes no call that would raise it.
    """
    has_started = False

    def on_event(event: Event) -> None:
        if event.kind == "failed" and has_started and logs_failure:
            log.error("%s", event.message)

    engine = Engine(plan, on_event, on_prompt)
    if claim is not None:
        await prepare_record(claim, plan)
    await start(engine, RecordedPorts(engine, claim, is_passing=True) if claim else PortMemory())
    has_started = True
    return LocalHandle(engine)


async def start(engine: Engine, ports: PortMemory) -> None:
    """Start an engine on the ports that `ports` remembers, and store those that it gets. Raises TunnelError."""
    async with naming_holder():
        await engine.start(ports.recall())
    ports.note()


async def keep_named(engine: Engine, claim: Claim, on_ready: Callable[[Status], None]) -> int:
    """Start a tunnel, answer on its control socket until it ends, and return its exit status. Closes the claim.

    `on_ready` and the exit status are as for `keep`. Raises the TunnelError that made the tunnel fail, or
    UndeliveredError if closing cut off an upload.
    """
    # The name is released before the control connections are closed, because `tunnelkit close` takes the end of its
    # connection to mean that the name is free.
    async with contextlib.AsyncExitStack() as callers:
        with claim, contextlib.ExitStack() as undo:
            await prepare_record(claim, engine.plan)
            undo.callback(claim.remove_socket)
            ports = RecordedPorts(engine, claim)
            callers.push_async_callback(ControlServer(claim.listen(), engine, ports).aclose)
            with log_file.to_file(claim), _recorded_as_running(engine, claim):
                return await keep(engine, ports, on_ready)


async def keep(engine: Engine, ports: PortMemory, on_ready: Callable[[Status], None]) -> int:
    """Start a tunnel, call `on_ready` with its status, wait for it to end, and close it.

    Return the exit status of the plan's remote command, or 0 if it has none. Raises the TunnelError that made the
    tunnel fail, or UndeliveredError if closing cut off an upload.
    """
    try:
        with _pid_file(engine.plan.as_ssh.pid_file if engine.plan.as_ssh else None):
            await start(engine, ports)
            status = engine.status()
            _warn_if_unused(engine.plan, status)
            on_ready(status)
            return await _wait_for_end(engine)
    finally:
        await engine.close()


@contextlib.contextmanager
def _pid_file(path: str | None) -> Iterator[None]:
    """Keep this process's id in a file for the length of the block, if there is a path. Raises SettingsError."""
    with contextlib.ExitStack() as undo:
        if path is not None:
            try:
                replace_file(path, f"{os.getpid()}\n")
                undo.callback(OwnFile(path).remove)
                os.chmod(path, 0o644)  # A supervisor that reads it may run as another user.
            except OSError as error:
                raise SettingsError(f"Cannot write AUTOSSH_PIDFILE, {path}: {error.strerror}.") from None
        yield


def _warn_if_unused(plan: Plan, status: Status) -> None:
    """Say so if the tunnel carries nothing, or if its user may think that its routes apply to the whole machine."""
    if plan.settings.route:
        if not plan.project and all(forward.kind != "socks" for forward in status.forwards):
            log.warning(
                "Routes apply only to a command that `tunnelkit run` starts, and not to this machine's other programs. "
                "Write `tunnelkit run GATEWAY --route PATTERN -- COMMAND`, or add -D for a browser."
            )
    elif not (status.forwards or (plan.as_ssh and (plan.as_ssh.command or plan.as_ssh.control_path))):
        log.warning("The tunnel leads nowhere: give a target such as consul:8500, or LocalForward in ssh_config.")


async def _wait_for_end(engine: Engine) -> int:
    """Wait until the tunnel is closed and return 0 or, as ssh does, run its remote command and return its status."""
    command = engine.plan.as_ssh and engine.plan.as_ssh.command
    if not command:
        await engine.wait()
        return 0
    try:
        status = await join_command(await engine.open_remote(command, RemoteCommand))
    except (anyio.ClosedResourceError, anyio.BrokenResourceError):
        if not engine.lifecycle.is_ending:
            raise
        await engine.wait()  # The tunnel was closed on purpose.
        return 0
    engine.lifecycle.why_closed = f"Its remote command ended with status {status}."
    # Connections that are open outlast the command. `ssh -f … sleep 10` relies on that.
    while any(forward.relays for forward in engine.forwards):
        await anyio.sleep(_TICK)
    return status


@contextlib.contextmanager
def _recorded_as_running(engine: Engine, claim: Claim) -> Iterator[None]:
    """Keep our pid in the record for the length of the block, and then note in the record and the log how it ended."""
    claim.note_start()
    failure = None
    try:
        yield
    except TunnelError as error:
        if engine.lifecycle.failure is None and not isinstance(error, UndeliveredError | SettingsError):
            raise GatewayError(f"The tunnel {claim.files.name} was closed before it was ready.") from None
        failure = error
        log.error("%s", error, extra={"file_only": True})
        raise
    finally:
        claim.note_end(str(failure or engine.lifecycle.why_closed), failure.exit_code if failure else 0)
