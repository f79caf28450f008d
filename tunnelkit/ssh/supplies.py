"""Keys and a connection that a program holds as Python objects, and so cannot give as settings.

Only the sshtunnel drop-in supplies any: sshtunnel's arguments take paramiko's key objects and open sockets.
"""

import socket
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import cast

import asyncssh

from tunnelkit.runtime.threads import in_thread
from tunnelkit.ssh.trust.known_hosts import wire_type

RSA_ALGORITHMS = {2: "rsa-sha2-256", 4: "rsa-sha2-512"}
"""RSA's signature algorithms, by the flags with which the agent protocol asks for them."""


@dataclass(frozen=True)
class Signer:
    """A key whose private half cannot be had, but which can be asked to sign."""

    public: bytes
    """The public key or its certificate, in wire format."""
    make_signature: Callable[[bytes, str | None], bytes] = field(repr=False)
    """A function that signs data, with the named algorithm for an RSA key. It runs in a thread, and may block."""

    def as_pair(self) -> asyncssh.SSHKeyPair:
        """Return the key in the form of an agent's key, with this object standing in for the agent."""
        return asyncssh.SSHAgentKeyPair(cast(asyncssh.SSHAgentClient, self), wire_type(self.public), self.public, b"")

    async def sign(self, key_blob: bytes, data: bytes, flags: int = 0) -> bytes:
        """Sign as an agent does. Raises ValueError, upon which asyncssh goes on to the next key."""
        try:
            return await in_thread(self.make_signature, data, RSA_ALGORITHMS.get(flags))
        except Exception as error:  # The function is the program's, and may raise anything.
            raise ValueError("The key object did not sign.") from error


SuppliedKey = Signer | bytes
"""A signer, the text of a private key, or the text of a public key whose private half is in the agent."""


@dataclass(frozen=True)
class Supplies:
    """What a program supplies for all of a tunnel's dials. A key that cannot be used is passed over."""

    first_keys: Sequence[SuppliedKey] = field(default=(), repr=False)
    """The keys to offer before those of the settings, ssh_config and the agent."""
    last_keys: Sequence[SuppliedKey] = field(default=(), repr=False)
    """The keys to offer after those of the settings, ssh_config and the agent."""
    tries_every_key: bool = False
    """Whether to offer the remaining keys on another connection, if the gateway will look at no more on one."""
    connection: socket.socket | None = None
    """A socket that is connected to the gateway. The first dial takes it over, and later dials fail."""
