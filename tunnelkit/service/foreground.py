"""Tunnels that run in this process until they end or a signal stops them: `open`, `up` and the sidecar."""

import contextlib
import logging
import signal
from collections.abc import Callable, Sequence
from functools import partial

import anyio

from tunnelkit.config.plan import Plan
from tunnelkit.engine.engine import Engine
from tunnelkit.engine.lifecycle import Phase
from tunnelkit.errors import TunnelError
from tunnelkit.model.addresses import Endpoint
from tunnelkit.model.events import PromptHandler
from tunnelkit.model.status import Status
from tunnelkit.runtime.limits import raise_descriptor_limit
from tunnelkit.runtime.tasks import TaskScope
from tunnelkit.service import logs, signals, systemd
from tunnelkit.service.holders import with_holder
from tunnelkit.service.session import wait_for_end
from tunnelkit.service.state import Claim, NoStateFolder, StateFiles, has_place

log = logging.getLogger(__name__)


class Stopper:
    """A signal handler. The first signal closes the tunnels, draining them unless it is Ctrl-C. A second ends them."""

    def __init__(self, engines: Sequence[Engine]) -> None:
        self._engines = engines
        self._closing = TaskScope()
        self.signal: int | None = None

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
            self._closing.spawn(partial(engine.close, drain=drain))


async def serve(
    plans: Sequence[Plan],
    on_ready: Callable[[Status], None],
    on_prompt: PromptHandler | None,
    health: Endpoint | None = None,
    is_service: bool = False,
) -> int:
    """Run tunnels until all have ended, and return the exit code: that of the first failure, if not stopped.

    A service waits unready for a target or a reverse port that is not there yet, and does without a state folder.
    """
    raise_descriptor_limit()
    engines = [Engine(plan, on_prompt=on_prompt, patient=is_service) for plan in plans]
    stopper = Stopper(engines)
    codes: list[int] = []
    starting = set(engines)
    running: set[Engine] = set()

    def settle(engine: Engine, is_running: bool) -> None:
        """The service is ready once no tunnel is still starting, and some tunnel runs."""
        was_starting = engine in starting
        starting.discard(engine)
        (running.add if is_running else running.discard)(engine)
        if was_starting and running and not starting:
            systemd.notify("READY=1")

    async def keep(engine: Engine) -> None:
        logs.current_tunnel.set(engine.plan.name)

        def is_ready(status: Status) -> None:
            on_ready(status)
            settle(engine, is_running=True)

        try:
            if status := await _keep(engine, is_ready, is_service):
                codes.append(status)
        except TunnelError as error:
            engine.fail(error)
            if stopper.signal is None and engine.lifecycle.failure is not None:  # Otherwise it was closed on purpose.
                codes.append(error.exit_code)
                log.error("%s", await with_holder(error), exc_info=log.isEnabledFor(logs.TRACE))
        finally:
            settle(engine, is_running=False)
            await engine.close()

    async with contextlib.AsyncExitStack() as stack:
        stack.enter_context(signals.handling(signals.STOP_SIGNALS, stopper))
        if health is not None:
            from tunnelkit.service.health import health_server

            serving = health_server(health, lambda: [engine.status(public=True) for engine in engines])
            await stack.enter_async_context(serving)
        try:
            async with anyio.create_task_group() as group:
                for engine in engines:
                    group.start_soon(keep, engine)
        except ExceptionGroup as errors:  # The command knows some of them, such as a closed stdout.
            raise errors.exceptions[0] from None
    if stopper.signal is not None:
        return signals.exit_code(signal.SIGINT) if stopper.signal == signal.SIGINT else 0
    return codes[0] if codes else 0


async def _keep(engine: Engine, on_ready: Callable[[Status], None], is_service: bool) -> int:
    if engine.plan.name is not None or is_service:
        from tunnelkit.service.named import keep_named

        if (claim := await _claim(engine.plan, is_service)) is not None:
            try:
                return await keep_named(engine, claim, on_ready)
            except NoStateFolder as error:  # The folder is full, or can hold no socket.
                if not is_service or engine.lifecycle.phase is not Phase.NEW:
                    raise
                log.info("%s Until then, `ls` and `close` do not see this tunnel.", error)
    await engine.start()
    on_ready(engine.status())
    return await wait_for_end(engine)


async def _claim(plan: Plan, is_service: bool) -> Claim | None:
    from tunnelkit.service.borrowing import claim_name
    from tunnelkit.service.detach import derived_name

    try:
        if plan.name is None:  # The tunnel of the environment is listed under the name that `--detach` gives it.
            return StateFiles(derived_name(plan)).claim() if has_place() else None
        return await claim_name(plan.name)
    except NoStateFolder as error:
        if not is_service:
            raise
        level = logging.INFO if plan.name else logging.DEBUG  # A container seldom has such a folder, or needs one.
        log.log(level, "%s Until then, `ls` and `close` do not see this tunnel.", error)
        return None
