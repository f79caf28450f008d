"""Noting where a plan really leads, once ssh_config has had its say. A borrower imports this without the engine."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import replace

from tunnelkit.config.plan import Plan, Resolved
from tunnelkit.ssh.chain import Hop
from tunnelkit.ssh.config_forwards import forwards_of


def with_destination(plan: Plan, chains: Sequence[Sequence[Hop]]) -> Plan:
    """Return the plan with its `resolved` digests, given the hops to each of its gateways.

    A named tunnel's record stores a digest of these, so what goes into them must be the same in every release.
    """
    hops = [
        [(hop.config.user, hop.config.hostname.lower(), hop.config.port, hop.config.proxy_command) for hop in chain]
        for chain in chains
    ]
    specs = forwards_of(plan, chains[0][-1].config)
    forwards = sorted((spec.kind, str(spec.listen), str(spec.target)) for spec in specs)
    return replace(plan, resolved=Resolved(digest(hops), digest(forwards)))


def digest(value: object) -> str:
    """Return the SHA-256 of a value that JSON can carry, in hexadecimal."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
