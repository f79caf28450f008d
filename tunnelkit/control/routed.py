"""The tunnel's side of the connections that a command makes under `run --route`."""

import socket
from collections.abc import Callable
from functools import partial

from tunnelkit.control.loans import PassedSockets
from tunnelkit.engine.engine import Engine
from tunnelkit.errors import TunnelError, tunnel_closed
from tunnelkit.forward.base import BaseForward
from tunnelkit.model.addresses import Endpoint
from tunnelkit.relay.upstream import Upstream
from tunnelkit.runtime import sockets

_NO_DESCRIPTOR = "A routed connection was refused, as tunnelkit is running out of descriptors. Raise `ulimit -n`."


class RoutedSockets(PassedSockets):
    """A forward whose clients are one command's routed connections, each of which comes with its own target."""

    def __init__(self, engine: Engine, lent: set[BaseForward]) -> None:
        """`lent` is the set of forwards that a handle removes when it is released.

        This forward adds itself to that set, and to the engine, only when it gets its first client.
        """
        super().__init__(engine)
        self.counters.name = "routes"
        self._engine = engine
        self._lent = lent

    def carry(self, sock: socket.socket, target: Endpoint, tell: Callable[[TunnelError | None], None] | None) -> None:
        """Take over a connected socket, and relay it to `target`. A failure closes the socket, and is not raised.

        If `tell` is given, it is called with None once the target is reached, or else with the error.
        """
        admission = self._resources.admission
        if refusal := self._refusal(sock):
            sock.close()
            return tell(refusal) if tell else None

        async def open_upstream(_: socket.socket) -> Upstream:
            failure = None
            try:
                await turn.wait()
                has_left = partial(sockets.was_reset, sock)
                return await self._resources.opener.open(target, self.counters, has_left, eager=not tell)
            except BaseException as error:
                failure = error if isinstance(error, TunnelError) else tunnel_closed()
                raise
            finally:
                admission.leave_line(turn)
                if tell:
                    tell(failure)

        if self not in self._lent:
            self._engine.forwards.admit(self)
            self._lent.add(self)
        sock.setblocking(False)
        turn = admission.take_in_line()
        self._serve(sock, open_upstream)

    def _refusal(self, sock: socket.socket) -> TunnelError | None:
        admission = self._resources.admission
        admission.note_descriptor(sock.fileno())
        if self._engine.lifecycle.is_ending:
            return tunnel_closed()
        # Refuse the client instead of queueing it, because its socket would use up a descriptor while it waited.
        if admission.taken and not admission.has_spare_descriptor():
            self.counters.failed("descriptors", _NO_DESCRIPTOR)
            return TunnelError(_NO_DESCRIPTOR)
        return None
