"""Remembering the ports that were chosen for a named tunnel, so that an address a user has saved keeps its meaning.

This concerns only free ports: those of forwards for which the user gave no port number.
"""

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
    """Keeps a tunnel's free ports in its record, the JSON file that `claim` gives the right to change.

    If a remembered port is taken, the forward gets another, which normally replaces it in the record. The exception
    involves a passing tunnel, which is one that a command such as `tunnelkit run` opens only for its own duration. If
    this tunnel `is_passing`, or a passing tunnel of the same name is open and so probably has the port, the new port is
    a stand-in: it is used for now, and the record keeps the old one.
    """

    def __init__(self, engine: Engine, claim: Claim, *, is_passing: bool = False) -> None:
        self._engine = engine
        self._claim = claim
        self._is_passing = is_passing
        self._may_replace = False
        self._stand_ins: set[int] = set()

    def recall(self) -> list[KnownPort]:
        # Look for a passing tunnel now, before the ports are bound. By the end of the login, when `note` is called, the
        # one that had our port may have gone.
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
        """Return which port to record for a forward, given the one that it has now and the one that was recorded."""
        if old and old.port != new.port and (new.port in self._stand_ins or not self._may_replace):
            self._stand_ins.add(new.port)
            return old
        if old and old.port == new.port and old.target not in (None, new.target):
            forward = self._engine.forwards.get(new.name)
            target = (forward and forward.spec.target) or "SOCKS"
            log.warning("Port %d of %s now leads to another target than last time: %s.", new.port, new.name, target)
        return new
