"""Connecting the subcommands of `tunnelkit consul` to Consul."""

from collections.abc import Awaitable, Callable
from typing import TypeVar

import typer

from tunnelkit.config.environment import variable
from tunnelkit.consul import Consul
from tunnelkit.errors import SettingsError
from tunnelkit_cli.adapters import through_tunnel
from tunnelkit_cli.consul.group import ConsulOptions

T = TypeVar("T")


def with_consul(context: typer.Context, work: Callable[[Consul], Awaitable[T]]) -> T:
    """Run `work` with a client for the gateway and the agent that the options name, and return its result."""
    options: ConsulOptions = context.obj
    gateway = options.gateway or variable("gateway")
    if not gateway:
        raise SettingsError("Which gateway? Name it with --via, or in TUNNELKIT_GATEWAY.")
    return through_tunnel(options.flags.request(gateway), lambda tunnel: Consul(tunnel, **options.arguments), work)
