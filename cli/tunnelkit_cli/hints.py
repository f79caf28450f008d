"""What can be added to an error by looking around, once a command has failed. Nothing is loaded before that."""

import itertools
import logging
from collections.abc import Sequence

from tunnelkit.errors import AddressInUse, TunnelError

log = logging.getLogger("tunnelkit.cli")


def with_holder(error: TunnelError) -> TunnelError:
    if not isinstance(error, AddressInUse):
        return error
    from tunnelkit.runtime import loops
    from tunnelkit.service import holders

    return loops.run(holders.with_holder(error))


def entry_for_gateway(arguments: Sequence[str]) -> None:
    """A gateway could not be reached. Say so if it was the name of an entry, without its @."""
    from tunnelkit.config.file import entry_names

    if {"up", "reload", "add"}.intersection(arguments):  # These take names, and no gateway.
        return
    words = [word.rpartition("=")[2] for before, word in itertools.pairwise(arguments) if before != "--name"]
    for name in set(entry_names()).intersection(words):
        log.error("%s was taken for a host. For the tunnel in tunnelkit.toml, write @%s.", name, name)
