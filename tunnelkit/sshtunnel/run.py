"""The tunnel behind an SSHTunnelForwarder from `start()` to `stop()`, with blocking methods for it to call."""

import contextlib
import logging
import math
import os
import socket

from tunnelkit.config.plan import Plan
from tunnelkit.engine.engine import Engine
from tunnelkit.errors import TunnelError
from tunnelkit.model.addresses import Endpoint, parse_forward
from tunnelkit.model.events import Event
from tunnelkit.runtime.fork import Owner
from tunnelkit.runtime.loops import LoopStopped, LoopThread
from tunnelkit.ssh.supplies import Supplies
from tunnelkit.sshtunnel.addresses import Binding, bracketed
from tunnelkit.sshtunnel.nesting import leading

_EVENT_LEVELS = {"target_error": logging.ERROR, "failed": logging.ERROR, "reconnecting": logging.WARNING}


class ForwarderRun:
    """Owns a tunnel, the thread that it runs in, and whatever is in `owned`."""

    def __init__(self, plan: Plan, supplies: Supplies, logger: logging.Logger, owned: contextlib.ExitStack) -> None:
        """Connect and log in, with no listener yet. Raises TunnelError, having released everything."""
        self.bindings: list[Binding] = []
        """The tunnels that are listening, with their real addresses."""
        self._logger = logger
        self._owner = Owner()
        self._has_started = False
        with owned:
            self._thread = LoopThread()
            owned.callback(self._thread.stop)
            self._thread.run(lambda: self._start(plan, supplies))
            self._owned = owned.pop_all()

    @property
    def is_connected(self) -> bool:
        """Whether the link to the gateway is up at this moment."""
        return self._engine.state == "up"

    def listen(self, wanted: Binding) -> None:
        """Add a listener. Raises TunnelError or OSError."""
        local = wanted.local
        if isinstance(local, str):
            place = os.path.abspath(local)
        else:  # sshtunnel listens on a name's IPv4 address, and reports that address.
            local = (local[0] if ":" in local[0] else socket.gethostbyname(local[0]), local[1])
            place = f"{bracketed(local[0])}:{local[1]:d}"
        spec = parse_forward(f"{place}:{bracketed(wanted.remote[0])}:{wanted.remote[1]:d}")
        [forward] = self._thread.run(lambda: self._engine.add(spec))
        port = forward.status().port or 0
        self.bindings.append(Binding(local if isinstance(local, str) else (local[0], port), wanted.remote))
        if not isinstance(local, str):
            self._owned.enter_context(leading((local[0], port), self._gateway, wanted.remote))
        self._logger.info("Listening: %s.", self.bindings[-1])

    def probe(self, binding: Binding) -> bool:
        """Return whether the gateway reaches this tunnel's target. This connects there, and sends nothing."""
        if not self.is_connected:
            return False
        try:
            self._thread.run(lambda: self._engine.probe(Endpoint(*binding.remote)))
        except (TunnelError, LoopStopped) as error:
            self._logger.error("The tunnel %s is down. %s", binding, error)
            return False
        return True

    def close(self, drain: bool) -> None:
        """Close the tunnel; with `drain`, once open connections have finished. Raises UndeliveredError."""
        if not self._owner.was_forked:  # A forked child must leave its parent's tunnel alone.
            if drain:
                self._engine.plan = self._engine.plan.with_settings(drain=math.inf)
            with self._owned:
                self._thread.run(lambda: self._engine.close(drain=drain))

    async def _start(self, plan: Plan, supplies: Supplies) -> None:
        self._engine = Engine(plan, self._log_event)
        self._engine.gateways.supplies = supplies
        await self._engine.start()
        config = (await self._engine.resolve())[0][-1].config
        self._gateway = (config.hostname, config.port)
        self._has_started = True

    def _log_event(self, event: Event) -> None:
        # A failure to start is logged by the forwarder, which raises it.
        level = _EVENT_LEVELS.get(event.kind, logging.INFO) if self._has_started else logging.DEBUG
        self._logger.log(level, "%s", event.message)
