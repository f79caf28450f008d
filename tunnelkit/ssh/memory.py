"""What a tunnel remembers of one hop, which is a gateway or a jump host, from one dial to the next."""

import math
from dataclasses import dataclass, field

from tunnelkit.ssh.chain import Hop
from tunnelkit.ssh.trust.evidence import HostMemory


@dataclass(repr=False)
class HopMemory:
    """The outcome of earlier dials to one hop. Dials may overlap, and all share it. It never holds a one-time code."""

    hop: Hop
    host: HostMemory
    """The host keys that the hop has proved."""
    has_logged_in: bool = False
    password: str | None = None
    """The password that was last accepted."""
    spent_keys: set[bytes] = field(default_factory=set)
    """The public keys that used up the server's tries on an earlier connection, and are not to be offered again."""
    needed_answers: bool = False
    """Whether the last login took a password or a code."""
    needed_approval: bool = False
    """Whether the last login seemed to wait for somebody's approval."""
    needs_person: bool = False
    """Whether the last login involved a person in any way, so that another would disturb them."""
    has_stalled: bool = False
    """Whether, since the last success, a login that may have asked a person has timed out or been cut."""
    patience: float = math.inf
    """The seconds that the server gets to accept a key. It is finite once it has done so without asking a person."""
    told: set[object] = field(default_factory=set)
    """The notices that the person has seen, so that a reconnect does not repeat them."""
