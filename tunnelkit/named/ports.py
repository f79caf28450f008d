"""The free ports that named tunnels remember, so that an address which a user has saved keeps leading to one place."""

import contextlib
import logging
from collections.abc import Mapping

from tunnelkit.control.local import PortMemory
from tunnelkit.engine.engine import Engine
from tunnelkit.errors import SettingsError, TunnelError
from tunnelkit.named.derived import destination_of
from tunnelkit.named.state import Claim, StateFiles, known_identities

log = logging.getLogger(__name__)


class RecordedPorts(PortMemory):
    """A tunnel's free ports, kept in the record that `claim` may change."""

    def __init__(self, engine: Engine, claim: Claim) -> None:
        self._engine = engine
        self._claim = claim

    def recall(self) -> Mapping[str, int]:
        return self._claim.files.read().ports

    def note(self) -> None:
        forwards = [each for each in self._engine.forwards if each.spec.kind != "reverse" and not each.is_lent]
        free = {each.name: each.listening_on.port for each in forwards if not each.spec.listen.port}
        try:
            with self._claim.changing() as record:
                record.gateway = self._engine.plan.shown_gateway
                record.destination = destination_of(self._engine.plan)
                record.ports |= {name: port for name, port in free.items() if port}
        except TunnelError as error:
            log.warning("%s Until then, new ports are not remembered.", error)


def remembered_ports() -> set[int]:
    """Return the ports of every record. No tunnel takes one as a new free port: its users would reach that instead."""
    ports: set[int] = set()
    for identity in known_identities():
        with contextlib.suppress(SettingsError):  # A later release's record is not ours to read.
            ports.update(StateFiles(identity).read().ports.values())
    return ports
