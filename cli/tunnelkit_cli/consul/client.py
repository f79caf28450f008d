"""What `tunnelkit consul`'s own options leave for its subcommands."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

import typer

from tunnelkit.config.environment import variable
from tunnelkit.errors import SettingsError
from tunnelkit_cli.adapters import through_tunnel
from tunnelkit_cli.options import Flags

if TYPE_CHECKING:
    from tunnelkit.consul import Consul

T = TypeVar("T")


@dataclass(frozen=True)
class ConsulOptions:
    """The shared flags, the gateway, and the arguments for Consul."""

    flags: Flags
    gateway: str | None
    arguments: dict[str, Any]


def with_consul(context: typer.Context, work: Callable[["Consul"], Awaitable[T]]) -> T:
    from tunnelkit.consul import Consul

    options: ConsulOptions = context.obj
    gateway = options.gateway or variable("gateway")
    if not gateway:
        raise SettingsError("Which gateway? Name it with --via, or in TUNNELKIT_GATEWAY.")
    return through_tunnel(options.flags.choice(gateway), lambda tunnel: Consul(tunnel, **options.arguments), work)
