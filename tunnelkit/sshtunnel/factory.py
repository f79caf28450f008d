"""`open_tunnel`, which adds a few arguments to those of SSHTunnelForwarder."""

import warnings
from typing import Any

from tunnelkit.sshtunnel.addresses import SSH_PORT
from tunnelkit.sshtunnel.arguments import take_deprecated
from tunnelkit.sshtunnel.forwarder import SSHTunnelForwarder
from tunnelkit.sshtunnel.logs import create_logger


def open_tunnel(
    *args: Any,
    debug_level: int | str | None = None,
    skip_tunnel_checkup: bool = True,
    block_on_close: bool | None = None,
    **kwargs: Any,
) -> SSHTunnelForwarder:
    """Make an SSHTunnelForwarder from the same arguments. It is not started until `with` or `start()`.

    debug_level: the level of the default logger. A `logger` that is given keeps its own.
    skip_tunnel_checkup: if false, starting also checks that the targets can be reached.
    block_on_close: deprecated, and without effect.
    """
    if block_on_close:
        warnings.warn("'block_on_close' is deprecated, and has no effect.", DeprecationWarning, stacklevel=2)
    kwargs["logger"] = kwargs.get("logger") or create_logger(loglevel=debug_level)

    gateway = kwargs.pop("ssh_address_or_host", None)
    gateway = take_deprecated(kwargs, "ssh_address", "ssh_address_or_host", gateway)
    gateway = take_deprecated(kwargs, "ssh_host", "ssh_address_or_host", gateway)
    if not args:
        args = (gateway,)
        kwargs.setdefault("ssh_port", SSH_PORT)  # As in sshtunnel, this wins over a port in ssh_config.
    if isinstance(args[0], tuple):
        kwargs.pop("ssh_port", None)  # The class refuses a second port, but here the tuple's wins.

    forwarder = SSHTunnelForwarder(*args, **kwargs)
    forwarder.skip_tunnel_checkup = skip_tunnel_checkup
    return forwarder
