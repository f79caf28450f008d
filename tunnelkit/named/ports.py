"""The free ports that named tunnels remember, so that an address which a user has saved keeps leading to one place."""

import logging

from tunnelkit.control.local import PortMemory
from tunnelkit.engine.engine import Engine
from tunnelkit.errors import TunnelError
from tunnelkit.model.ports import KnownPort, inherited
from tunnelkit.named.derived import destination_of
from tunnelkit.named.state import Claim

log = logging.getLogger(__name__)

MAX_UNUSED = 1000
"""How many ports a record keeps for forwards that its tunnel no longer has. The oldest are forgotten first."""


class RecordedPorts(PortMemory):
    """A tunnel's free ports, kept in the record that `claim` may change.

    A remembered port that is taken is replaced for good, unless the tunnel `is_passing`, as that of a `run` is, or such
    a tunnel of the same name is open and so probably has the port. Then the new port only stands in for it.
    """

    def __init__(self, engine: Engine, claim: Claim, *, is_passing: bool = False) -> None:
        self._engine = engine
        self._claim = claim
        self._is_passing = is_passing
        self._may_replace = False
        self._stand_ins: set[int] = set()

    def recall(self) -> list[KnownPort]:
        # This is asked before the ports are bound, because a passing tunnel may be gone by the end of the login.
        self._may_replace = not self._is_passing and not self._claim.has_passing_tunnel()
        return self._claim.files.read().known_ports

    def note(self) -> None:
        forwards = [each for each in self._engine.forwards if each.spec.kind != "reverse" and not each.is_lent]
        free = [each for each in forwards if not each.spec.listen.port and each.listening_on.port]
        try:
            with self._claim.changing() as record:
                record.gateway = self._engine.plan.shown_gateway
                record.destination = destination_of(self._engine.plan)
                unused = {each.port: each for each in record.known_ports}
                had = {each.name: unused.pop(port) for each in free if (port := each.listening_on.port) in unused}
                had |= inherited([each.spec for each in free if each.name not in had], unused.values())
                used = [
                    self._kept(KnownPort.of(each.spec, each.listening_on.port), had.get(each.name)) for each in free
                ]
                others = [each for each in unused.values() if each not in had.values()]
                record.known_ports = [*used, *others[:MAX_UNUSED]]
        except TunnelError as error:
            log.warning("%s Until then, new ports are not remembered.", error)

    def _kept(self, new: KnownPort, old: KnownPort | None) -> KnownPort:
        """Return what to remember of a forward, given what was remembered of it."""
        if old and old.port != new.port and (new.port in self._stand_ins or not self._may_replace):
            self._stand_ins.add(new.port)
            return old
        if old and old.port == new.port and old.target not in (None, new.target):
            forward = self._engine.forwards.get(new.name)
            target = (forward and forward.spec.target) or "SOCKS"
            log.warning("Port %d of %s now leads to another target than last time: %s.", new.port, new.name, target)
        return new
