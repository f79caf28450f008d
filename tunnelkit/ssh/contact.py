"""What `pace`, which spaces out the dials to each host, needs to know about one dial.

A `Stop` identifies each hop that the dial will log in to, and a `Contact` records how far it got with that hop.
"""

import contextlib
import hashlib
import os
import socket
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from time import monotonic

from tunnelkit.runtime import network
from tunnelkit.ssh.chain import Hop

_SALT = os.urandom(16)


class Reach(Enum):
    """How far a dial to one host got."""

    NOTHING_SENT = auto()
    """The dial failed on this machine, for want of a route, a DNS answer or a key. The host cannot have counted it."""
    UNANSWERED = auto()
    """The connection was refused or timed out, or the host never spoke."""
    DROPPED = auto()
    """The host took the connection, and hung up before its greeting."""
    GREETED = auto()


@dataclass
class Contact:
    """What a dial has sent to one host, and what came of it. The dial fills it in as it goes."""

    reach: Reach = Reach.NOTHING_SENT
    began_at: float = 0.0
    addresses: Sequence[network.Address] = ()
    was_answered_by_person: bool = False
    """Whether the host was sent a password or a code that a person typed for this dial."""

    def begin(self) -> None:
        """Note that a connection is about to be made."""
        self.reach = Reach.UNANSWERED
        self.began_at = monotonic()

    def sources(self) -> list[str]:
        """Return the local address that leads to each of the host's addresses to which there is a route."""
        found = []
        for address in self.addresses:
            # Connecting a datagram socket only asks the routing table. It sends nothing.
            with contextlib.suppress(OSError), socket.socket(address.family, socket.SOCK_DGRAM) as probe:
                probe.connect(address.place)
                found.append(probe.getsockname()[0])
        return found


@dataclass(frozen=True)
class Stop:
    """The identity of one hop of a dial, as digests. Dials with equal digests can be expected to fail alike."""

    host: str
    """A digest of the hop's address and port, and of the way to it."""
    login: str
    """A digest of the host keys that are trusted and the credentials that are offered, here and at earlier hops."""
    manner: str
    """A digest of whether the dial can prompt a person, and of what it remembers from earlier logins."""
    connect_timeout: float
    label: str
    """The hop as a message names it."""


def stops(chain: Sequence[Hop], manner: str = "", way_in: object = None, keys: object = None) -> list[Stop]:
    """Return the stop for each hop of a chain. Each depends on the hops before it.

    `way_in` and `keys` identify any socket and keys that a program has supplied as objects, outside its settings.
    """
    found = []
    host, login = digest(socket.gethostname(), sealed(way_in)), digest(keys)  # Machines may share a state folder.
    for hop in chain:
        config = hop.config
        way = (config.proxy_command, config.bind_address, config.bind_interface, config.address_family)
        host = digest(host, hop.address, way)
        trust = (hop.policy, hop.pins, hop.settings.known_hosts)
        login = digest(login, config, trust, hop.keys, sealed(hop.key_passphrase), sealed(hop.password))
        found.append(Stop(host, login, manner, hop.connect_timeout, str(hop)))
    return found


def sealed(secret: object) -> str | None:
    """Return a stand-in for a secret that holds only in this process, so that no digest of it can confirm a guess."""
    return digest(_SALT, secret) if secret else None


def digest(*parts: object) -> str:
    """Return a value that is equal for equal parts. It may be written to a file, so passwords are `sealed` first."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()
