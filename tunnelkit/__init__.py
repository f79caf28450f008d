"""SSH tunnels that keep their port through any outage.

    with tunnelkit.open("jumpbox:22", "consul:8500") as tunnel:
        urlopen(f"{tunnel.url}/v1/status/leader")

The names here are public, as are those that tunnelkit.testing, .sshtunnel, .http, .consul and .fleet list in
`__all__`. They are loaded on first use.
"""

import importlib
import logging
from typing import TYPE_CHECKING

from tunnelkit.errors import (
    APIError,
    AuthError,
    ChangedHostKeyError,
    ConsulError,
    FleetError,
    GatewayError,
    HostKeyError,
    ListenError,
    RevokedHostKeyError,
    SettingsError,
    TargetError,
    TunnelError,
    UndeliveredError,
    UnknownHostKeyError,
)

__version__ = "0.3.0"

if TYPE_CHECKING:
    from tunnelkit.api.blocking import BlockingForward, BlockingTunnel
    from tunnelkit.api.entrance import attach, open, start
    from tunnelkit.api.tunnel import Forward, Tunnel
    from tunnelkit.config.settings import TunnelSettings
    from tunnelkit.model.events import Event, Prompt
    from tunnelkit.model.status import ForwardStatus, LinkStatus, RemoteResult, Status
    from tunnelkit.relay.remote import RemoteStream
    from tunnelkit.relay.stream import Stream
else:
    _HOMES = {
        "api.blocking": ("BlockingForward", "BlockingTunnel"),
        "api.entrance": ("attach", "open", "start"),
        "api.tunnel": ("Forward", "Tunnel"),
        "config.settings": ("TunnelSettings",),
        "model.events": ("Event", "Prompt"),
        "model.status": ("ForwardStatus", "LinkStatus", "RemoteResult", "Status"),
        "relay.remote": ("RemoteStream",),
        "relay.stream": ("Stream",),
    }

    def __getattr__(name: str) -> object:
        if name in ("testing", "sshtunnel", "http", "consul", "fleet"):
            return importlib.import_module(f"tunnelkit.{name}")
        for module, names in _HOMES.items():
            if name in names:
                return getattr(importlib.import_module(f"tunnelkit.{module}"), name)
        raise AttributeError(f"module 'tunnelkit' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]


__all__ = [
    "APIError",
    "AuthError",
    "BlockingForward",
    "BlockingTunnel",
    "ChangedHostKeyError",
    "ConsulError",
    "Event",
    "FleetError",
    "Forward",
    "ForwardStatus",
    "GatewayError",
    "HostKeyError",
    "LinkStatus",
    "ListenError",
    "Prompt",
    "RemoteResult",
    "RemoteStream",
    "RevokedHostKeyError",
    "SettingsError",
    "Status",
    "Stream",
    "TargetError",
    "Tunnel",
    "TunnelError",
    "TunnelSettings",
    "UndeliveredError",
    "UnknownHostKeyError",
    "attach",
    "open",
    "start",
]

logging.getLogger(__name__).addHandler(logging.NullHandler())
