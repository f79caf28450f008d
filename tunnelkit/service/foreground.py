"""Tunnels that run in this process until they end or a signal stops them: `open`, `up` and the sidecar."""

import asyncio
import contextlib
import logging
import signal
from collections.abc import Callable, Sequence

from tunnelkit.config.addresses import Endpoint
from tunnelkit.config.request import Request
from tunnelkit.errors import TunnelError
from tunnelkit.events import PromptHandler
from tunnelkit.service import logs, signals
from tunnelkit.status import Status
from tunnelkit.tunnel import Tunnel
from tunnelkit.worker.limits import raise_descriptor_limit

log = logging.getLogger(__name__)


class Stopper:
    """The first signal closes the tunnels, draining them unless it is Ctrl-C. A second ends them at once."""

    def __init__(self, tunnels: Sequence[Tunnel]) -> None:
        self._tunnels = tunnels
        self._closing: list[asyncio.Task[None]] = []
        self.signal: int | None = None

    def __call__(self, number: int) -> None:
        if self.signal is None:
            self.signal, drain = number, number != signal.SIGINT
            if drain and (count := sum(tunnel.status().connections for tunnel in self._tunnels)):
                log.info("Draining %d open connection(s). Another signal ends them at once.", count)
            self._closing = [asyncio.create_task(tunnel.aclose(drain=drain)) for tunnel in self._tunnels]
        else:
            for task in self._closing:  # a turn later, so that each has begun and will release what it holds
                asyncio.get_running_loop().call_soon(task.cancel)


async def serve(
    requests: Sequence[Request],
    on_ready: Callable[[Status], None],
    on_prompt: PromptHandler | None,
    health: Endpoint | None = None,
    is_service: bool = False,
) -> int:
    """Run tunnels until all have ended, and return the exit code: that of the first failure, if not stopped.

    A service waits unready for a target or a reverse port that is not there yet, and does without a state folder.
    """
    raise_descriptor_limit()
    tunnels = [Tunnel(request, on_prompt=on_prompt) for request in requests]
    stopper, codes = Stopper(tunnels), []

    async def keep(tunnel: Tunnel) -> None:
        logs.current_tunnel.set(tunnel._request.name)
        tunnel._patient = is_service
        try:
            await _keep(tunnel, on_ready, is_service)
        except TunnelError as error:
            tunnel._supervisor.fail(error)
            if stopper.signal is None and (tunnel._failure or not tunnel._closing):
                codes.append(error.exit_code)
                log.error("%s", error, exc_info=log.isEnabledFor(logs.TRACE))
        finally:
            await tunnel.aclose()

    async with contextlib.AsyncExitStack() as stack:
        stack.enter_context(signals.handling(signals.STOP_SIGNALS, stopper))
        if health is not None:
            from tunnelkit.service.health import health_server

            await stack.enter_async_context(health_server(health, lambda: [tunnel.status() for tunnel in tunnels]))
        await asyncio.gather(*map(keep, tunnels))
    if stopper.signal is not None:
        return 130 if stopper.signal == signal.SIGINT else 0
    return codes[0] if codes else 0


async def _keep(tunnel: Tunnel, on_ready: Callable[[Status], None], is_service: bool) -> None:
    if (name := tunnel._request.name) is not None:
        from tunnelkit.service.named import claim, keep_named
        from tunnelkit.service.slot import NoStateFolder, Slot

        try:
            lock = claim(slot := Slot(name))
        except NoStateFolder as error:
            if not is_service:
                raise
            log.info("%s Until then, `ls` and `close` do not see this tunnel.", error)
        else:
            return await keep_named(tunnel, slot, lock, on_ready)
    await tunnel._start()
    on_ready(tunnel.status())
    await tunnel.wait()
