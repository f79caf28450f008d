"""Tunnels that run in this process until they end or a signal stops them: `open`, `up` and the sidecar."""

import contextlib
import logging
import signal
from collections.abc import Callable, Sequence
from functools import partial

import anyio

from tunnelkit.config.plan import Plan
from tunnelkit.control.local import PortMemory
from tunnelkit.engine.engine import Engine
from tunnelkit.engine.lifecycle import Phase
from tunnelkit.errors import TunnelError, UndeliveredError
from tunnelkit.health import systemd
from tunnelkit.model.addresses import Endpoint
from tunnelkit.model.events import PromptHandler
from tunnelkit.model.status import Status
from tunnelkit.named import logs
from tunnelkit.named.derived import derived_identities
from tunnelkit.named.records import claim_name
from tunnelkit.named.service import keep, keep_named
from tunnelkit.named.state import Claim, Identity, NoStateFolder, StateFiles, has_place
from tunnelkit.runtime import signals
from tunnelkit.runtime.limits import raise_descriptor_limit
from tunnelkit.runtime.tasks import TaskScope

log = logging.getLogger(__name__)


class Stopper:
    """A signal handler that closes the given engines.

    The first signal starts to close them, and lets open connections drain unless it is SIGINT (Ctrl-C). A second signal
    cuts the closing short.
    """

    def __init__(self, engines: Sequence[Engine]) -> None:
        self._engines = engines
        self._closing = TaskScope(partial(_crash_all, engines))
        self.signal: int | None = None
        """The number of the first signal, or None if none has come."""

    def __call__(self, number: int) -> None:
        if self.signal is not None:
            return self._closing.cancel()
        self.signal = number
        drain = number != signal.SIGINT
        count = sum(engine.status().connections for engine in self._engines)
        if drain and count:
            log.info("Draining %d open connection(s). Another signal ends them at once.", count)
        for engine in self._engines:
            engine.lifecycle.why_closed = f"It was stopped by {signal.Signals(number).name}."
            self._closing.spawn(_close, engine, drain)


async def serve(
    plans: Sequence[Plan],
    on_ready: Callable[[Status], None],
    on_prompt: PromptHandler | None,
    health: Endpoint | None = None,
    is_service: bool = False,
) -> int:
    """Run one tunnel for each plan until all have ended, and return the process's exit code.

    A tunnel's failure is logged, and not raised. The exit code is that of a cut-off upload if there was one. Otherwise
    it is 130 after Ctrl-C and 0 after another stop signal; with no signal, it is that of the first tunnel or remote
    command to fail, or 0.

    `on_ready` is called with each tunnel's status once it is ready. `health` is the address for the health server, and
    ListenError is raised if it cannot be bound. With `is_service`, a tunnel whose target or reverse port is not
    available yet waits for it instead of failing, and a tunnel runs even if the state folder cannot be used.
    """
    raise_descriptor_limit()
    engines = [Engine(plan, on_prompt=on_prompt, patient=is_service) for plan in plans]
    stopper = Stopper(engines)
    codes: list[int] = []
    losses: list[int] = []
    starting = set(engines)
    running: set[Engine] = set()

    def note_progress(engine: Engine, is_running: bool) -> None:
        """Tell systemd that the service is ready once no tunnel is still starting, and some tunnel runs."""
        was_starting = engine in starting
        starting.discard(engine)
        (running.add if is_running else running.discard)(engine)
        if was_starting and running and not starting:
            systemd.notify("READY=1")

    async def run(engine: Engine) -> None:
        logs.current_tunnel.set(engine.plan.name)

        def is_ready(status: Status) -> None:
            on_ready(status)
            note_progress(engine, is_running=True)

        try:
            if status := await _keep(engine, is_ready, is_service):
                codes.append(status)
        except TunnelError as error:
            engine.fail(error)
            is_loss = isinstance(error, UndeliveredError)
            # Report a lost upload, or a failure with no stop signal. Any other error comes from closing the tunnel on
            # purpose, for example before it was ready.
            if is_loss or (stopper.signal is None and engine.lifecycle.failure is not None):
                (losses if is_loss else codes).append(error.exit_code)
                log.error("%s", error, exc_info=log.isEnabledFor(logs.TRACE))
        finally:
            note_progress(engine, is_running=False)
            await engine.close()

    async with contextlib.AsyncExitStack() as stack:
        stack.enter_context(signals.handling(signals.STOP_SIGNALS, stopper))
        if health is not None:
            from tunnelkit.health.server import health_server  # prometheus_client would slow every other start.

            serving = health_server(
                health, lambda: [engine.status(public=True) for engine in engines], partial(_crash_all, engines)
            )
            await stack.enter_async_context(serving)
        try:
            async with anyio.create_task_group() as group:
                for engine in engines:
                    group.start_soon(run, engine)
        except ExceptionGroup as errors:
            # Unwrap the group, so that the caller can catch errors by type, such as that of a closed stdout.
            raise errors.exceptions[0] from None
    if stopper.signal is not None:
        codes = [signals.exit_code(signal.SIGINT)] if stopper.signal == signal.SIGINT else []
    return [*losses, *codes, 0][0]


def _crash_all(engines: Sequence[Engine], error: Exception) -> None:
    for engine in engines:
        engine.crash(error)


async def _close(engine: Engine, drain: bool) -> None:
    # The task that waits for the tunnel gets the same error, and reports it.
    with contextlib.suppress(UndeliveredError):
        await engine.close(drain=drain)


async def _keep(engine: Engine, on_ready: Callable[[Status], None], is_service: bool) -> int:
    """Run a tunnel to its end, under its name if it can have one, and return its exit status."""
    as_ssh = engine.plan.as_ssh
    is_listed = is_service or bool(as_ssh and as_ssh.control_path and not as_ssh.command and not engine.plan.name)
    try:
        if (claim := await _claim(engine, is_listed)) is not None:
            return await keep_named(engine, claim, on_ready)
    except NoStateFolder as error:  # The folder cannot be made, is full, or can hold no socket.
        if not is_listed or engine.lifecycle.phase is not Phase.NEW:
            raise
        # An unnamed service usually runs in a container, which seldom has a state folder or needs one.
        level = logging.INFO if engine.plan.name else logging.DEBUG
        log.log(level, "%s Until then, `ls` and `close` do not see this tunnel.", error)
    return await keep(engine, PortMemory(), on_ready)


async def _claim(engine: Engine, is_listed: bool) -> Claim | None:
    """Lock the tunnel's name and return the claim, or return None if the tunnel is to run without a name.

    An unnamed tunnel that `is_listed` takes the name that `--detach` would derive for it, if that is free. So `ls` and
    `close` find a service that TUNNELKIT_* variables configure, and `ssh -O` finds an ssh line with a control path.
    """
    if engine.plan.name is not None:
        return await claim_name(Identity.of(engine.plan.name, engine.plan.project))
    if not is_listed or not has_place():
        return None
    await engine.resolve()
    return StateFiles(derived_identities(engine.plan)[0]).claim()
