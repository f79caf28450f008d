"""Which forward inherits a port that an earlier forward had, at a start, an `add` or a `reload`.

A forward that the user named keeps its port by that name, wherever it leads. The port of any other follows its target,
because a generated name depends on the order of the forwards, and may next be given to another host.
"""

import hashlib
import os
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Self

from tunnelkit.model.addresses import ForwardSpec

_DIGEST_LENGTH = 16


class KnownPort(NamedTuple):
    """A port on this machine, and the forward that has or had it."""

    port: int
    name: str
    target: str | None = None
    """A digest, as a target may come from a secret variable. It is None if a version 1 record has not stored it."""
    name_given: bool = True

    @classmethod
    def of(cls, spec: ForwardSpec, port: int = 0) -> Self:
        """Describe a forward's port. Records store the digest, so it must be the same in every release."""
        target = hashlib.sha256(os.fsencode(str(spec.target or ""))).hexdigest()[:_DIGEST_LENGTH]
        return cls(port, spec.name, target, spec.name_given)


def inherited(specs: Sequence[ForwardSpec], known: Iterable[KnownPort]) -> dict[str, KnownPort]:
    """Return the port that each forward inherits, by its name. It is the first that fits and has no other heir."""
    by_port: dict[int, KnownPort] = {}
    for old in (each for each in known if each.port):  # A unix socket has no port to hand on.
        by_port.setdefault(old.port, old)
    wanted = [
        KnownPort.of(spec) for spec in specs if spec.kind != "reverse" and not (spec.listen.port or spec.listen.path)
    ]
    heirs: dict[str, KnownPort] = {}
    for is_heir in (_by_name, _by_target):
        for new in wanted:
            if new.name not in heirs and (port := next((p for p, old in by_port.items() if is_heir(new, old)), 0)):
                heirs[new.name] = by_port.pop(port)
    return heirs


def _by_name(new: KnownPort, old: KnownPort) -> bool:
    return new.name == old.name and (old.target in (None, new.target) or (new.name_given and old.name_given))


def _by_target(new: KnownPort, old: KnownPort) -> bool:
    return new.target == old.target and not new.name_given and not old.name_given
