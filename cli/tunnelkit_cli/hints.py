"""What can be added to an error by looking around, once a command has failed."""

import itertools
import logging
from collections.abc import Sequence

from tunnelkit.config.document import entry_names
from tunnelkit.errors import AddressInUse, TunnelError

log = logging.getLogger("tunnelkit.cli")


def with_holder(error: TunnelError) -> TunnelError:
    """Return the error, naming the running tunnel that has its address if one does."""
    from tunnelkit.named import holders
    from tunnelkit.runtime import loops

    return loops.run(holders.with_holder(error)) if isinstance(error, AddressInUse) else error


def entry_for_gateway(arguments: Sequence[str]) -> None:
    """A gateway could not be reached. Say so if it was the name of an entry, without its @."""
    if {"up", "reload", "restart", "add", "wait"}.intersection(arguments):  # These take names, and no gateway.
        return
    words = [word.rpartition("=")[2] for before, word in itertools.pairwise(arguments) if before != "--name"]
    for name in set(entry_names()).intersection(words):
        log.error("%s was taken for a host. For the tunnel in tunnelkit.toml, write @%s.", name, name)
