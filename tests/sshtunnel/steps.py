"""Steps and marks that the scenarios share."""

import pytest

from tests.lab.target import dial

ours_only = pytest.mark.parametrize("package", ["ours"], indirect=True)
"""For a difference from the real package."""


def echoes(client):
    """There is no half-close here, because the real package drops the reply after one."""
    client.sendall(b"ping")
    return client.recv(4) == b"ping"


def reaches_echo(address):
    with dial(address) as client:
        return echoes(client)


def works(forwarder):
    """Start it, use it and stop it."""
    with forwarder:
        return reaches_echo(forwarder.local_bind_port)


def write_config(home, *lines):
    (home / ".ssh").mkdir(exist_ok=True)
    path = home / ".ssh" / "config"
    path.write_text("\n".join(lines) + "\n")
    return path
