"""A drop-in for the sshtunnel package, version 0.5.1, built on tunnelkit's engine.

    from tunnelkit.sshtunnel import SSHTunnelForwarder, open_tunnel

Two defaults are safer. A listener is on loopback unless an address is given. A host key is recorded at first use and
must not change. docs/migrating.md lists the other differences.

- `forwarder` has the class, whose reporting members are in `listeners`; `factory` has `open_tunnel`.
- `arguments`, `addresses`, `credentials`, `keys` and `proxy` check and read the arguments as sshtunnel does.
- At each start, `plan` turns them into tunnelkit's settings, and `run` runs an engine with those in a thread.

Programs assign to the settings below, so the modules of this package look them up here each time they need one.
"""

import logging

from tunnelkit.sshtunnel.addresses import address_to_str, check_address, check_addresses, check_host, check_port
from tunnelkit.sshtunnel.errors import BaseSSHTunnelForwarderError, HandlerSSHTunnelForwarderError
from tunnelkit.sshtunnel.factory import open_tunnel
from tunnelkit.sshtunnel.forwarder import SSHTunnelForwarder
from tunnelkit.sshtunnel.logs import create_logger, generate_random_string

__version__ = "0.5.1"
"""The release of sshtunnel that this stands in for."""

SSH_TIMEOUT: float | None = 0.1
"""Seconds that connecting and logging in may take. It only ever lengthens the wait, which is a minute at least."""

TUNNEL_TIMEOUT: float | None = 10.0
"""Seconds for the gateway to reach a target."""

DEFAULT_LOGLEVEL: int | str = logging.ERROR
"""The level that `create_logger` gives to a logger with no handler."""

TRACE_LEVEL = 1
"""The lowest log level. It shows no more than DEBUG does, because traffic may hold secrets and is never logged."""

DEFAULT_SSH_DIRECTORY = "~/.ssh"
"""Where to look for keys if `host_pkey_directories` is not given."""

SSH_CONFIG_FILE = "~/.ssh/config"
"""The file to read if `ssh_config_file` is not given."""

__all__ = [
    "DEFAULT_LOGLEVEL",
    "DEFAULT_SSH_DIRECTORY",
    "SSH_CONFIG_FILE",
    "SSH_TIMEOUT",
    "TRACE_LEVEL",
    "TUNNEL_TIMEOUT",
    "BaseSSHTunnelForwarderError",
    "HandlerSSHTunnelForwarderError",
    "SSHTunnelForwarder",
    "address_to_str",
    "check_address",
    "check_addresses",
    "check_host",
    "check_port",
    "create_logger",
    "generate_random_string",
    "open_tunnel",
]
