"""What must hold on this machine before a command is routed, so that every name leads where its user meant."""

import os
import re
import socket
import sys
from collections.abc import Mapping

from tunnelkit.errors import SettingsError
from tunnelkit.model.routes import Routes, address_of
from tunnelkit.run.routing.call_filter import ABIS
from tunnelkit.run.routing.resolver import read_host_sources, read_resolver_config
from tunnelkit.runtime.hosts import HOSTS_FILE, read_hosts

_OLDEST_KERNEL = (5, 14)
_STANDARD_NAMES = re.compile(r"ip6-\w+|localhost[46](\.localdomain[46])?")
"""Distributions put these in every hosts file."""


class CannotRoute(SettingsError):
    """This machine cannot route a command's connections. The command has not started."""

    def __init__(self, why: str) -> None:
        super().__init__(
            f"Routes cannot be applied to a command here: {why}. "
            "Add --proxy, which works everywhere for programs that obey the proxy variables."
        )


def check_system() -> None:
    """Raise CannotRoute for a system that lacks the kernel's features. The supervisor finds out if they are allowed."""
    if sys.platform != "linux":
        raise CannotRoute("that needs Linux")
    system = os.uname()
    if system.machine not in ABIS or sys.maxsize < 2**32:
        raise CannotRoute(f"that needs a 64-bit Python on x86-64 or arm64, and this is {system.machine}")
    if tuple(map(int, re.findall(r"\d+", system.release)[:2])) < _OLDEST_KERNEL:
        raise CannotRoute(f"that needs Linux 5.14 or later, and this is {system.release}")


def check_names(routes: Routes, has_dns: bool, environment: Mapping[str, str]) -> None:
    """Raise SettingsError if the way that this machine looks names up would send one to the wrong place."""
    if not routes.names:
        return
    this_machine = socket.gethostname().lower().partition(".")[0]
    for name, text in read_hosts():
        if name.partition(".")[0] == this_machine or _STANDARD_NAMES.fullmatch(name):
            continue
        if routes.covers_name(name) and (address := address_of(text)) and not routes.covers_address(address):
            raise SettingsError(
                f"The name {name} is routed, but {HOSTS_FILE} gives it the address {text}, which is not. Programs "
                "would connect there without asking tunnelkit. Remove that line, route that address too, or narrow "
                "the route."
            )
    sources = read_host_sources()
    if "resolve" in sources and "dns" not in sources:
        raise CannotRoute(
            "the `hosts` line of /etc/nsswitch.conf asks only systemd-resolved for names, and needs `dns` at its end"
        )
    resolver = read_resolver_config(environment)
    if not has_dns and resolver.ndots > 1 and (domain := next(filter(routes.covers_domain, resolver.search), None)):
        raise SettingsError(
            f"The routes cover the search domain {domain}, and ndots is {resolver.ndots} (see /etc/resolv.conf). So "
            f"example.com would be tried as example.com.{domain} first, and be routed. Name the private network's "
            "DNS server with --dns, or narrow the route."
        )
