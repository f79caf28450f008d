"""Connecting the subcommands of `tunnelkit fleet` to fleet, with fleetctl's SSH settings and known hosts.

tunnelkit's own flags win over fleetctl's, those over the FLEETCTL_* variables, and those over any other source.
"""

import contextlib
import os
import socket
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import Any, TypeVar

import typer
import webencodings

from tunnelkit.config import values
from tunnelkit.config.environment import variable
from tunnelkit.config.plan import Plan
from tunnelkit.errors import HostKeyError, SettingsError
from tunnelkit.fleet import Fleet
from tunnelkit.model.addresses import is_ip_address, local_path, parse_gateway, parse_gateways
from tunnelkit.model.patterns import matches
from tunnelkit.model.secrets import shown
from tunnelkit.ssh.chain import Hop, plan_chains
from tunnelkit_cli.adapters import through_tunnel
from tunnelkit_cli.fleet.group import FleetOptions
from tunnelkit_cli.inputs import read_bytes
from tunnelkit_cli.options import Flags, flag_of

T = TypeVar("T")

DEFAULT_USER = "core"
"""fleetctl's login name, which is used only if nothing else, including ssh_config, names one."""
DEFAULT_KNOWN_HOSTS = "~/.fleetctl/known_hosts"
"""The file in which fleetctl records host keys."""


def with_fleet(context: typer.Context, work: Callable[[Fleet], Awaitable[T]]) -> T:
    """Run `work` with a client for the gateway and the endpoint that the options name, and return its result."""
    options: FleetOptions = context.obj
    gateway, flags = _gateway_and_flags(options)
    fleetctl_line = None

    def for_login(plan: Plan) -> Plan:
        nonlocal fleetctl_line
        plan, fleetctl_line = _as_fleetctl(plan, _setting(options, "known_hosts_file"))
        return plan

    request = replace(flags.request(gateway), for_login=for_login)
    try:
        return through_tunnel(request, lambda tunnel: Fleet(tunnel, **options.arguments), work)
    except HostKeyError as error:
        if fleetctl_line:
            error.args = (f"{error}\nThe line that fleetctl wrote for this host is {fleetctl_line}.",)
        raise


def _setting(options: FleetOptions, name: str, parse: Callable[[object], Any] = values.word) -> Any:
    """Return one of fleetctl's settings from its flag or its variable, or None. Raises SettingsError for a bad one."""
    flag = options.fleetctl[name]
    variable_name = f"FLEETCTL_{name.upper()}"
    given = flag or os.environ.get(variable_name, "").strip()
    try:
        return parse(given) if given else None
    except ValueError as problem:
        origin = flag_of(name) if flag else variable_name
        raise SettingsError(f"Bad value {shown(given)} for {origin}: {problem}.") from None


def _gateway_and_flags(options: FleetOptions) -> tuple[str, Flags]:
    """Return the gateway, and tunnelkit's flags with fleetctl's settings added to them."""
    gateway = _setting(options, "tunnel") or variable("gateway")
    if not gateway:
        raise SettingsError("Which gateway? Name it with --tunnel, or in FLEETCTL_TUNNEL.")
    strict = _setting(options, "strict_host_key_checking", values.boolean)
    file = _setting(options, "known_hosts_file")
    names_user = not gateway.startswith("@") and any(parse_gateway(each).user for each in parse_gateways(gateway))
    given = {
        "user": None if names_user else _setting(options, "ssh_username"),
        "connect_timeout": _setting(options, "ssh_timeout", values.timeout),
        "host_key_policy": None if strict is None else "ask" if strict else "insecure",
        "known_hosts": file and [file],
    }
    chosen = {name: value for name, value in given.items() if value} | options.flags.settings
    return gateway, replace(options.flags, settings=chosen)


def _as_fleetctl(plan: Plan, file: str | None) -> tuple[Plan, str | None]:
    """Return the plan with fleetctl's user and known hosts, and the `file:line` of fleetctl's key for the gateway."""
    settings = plan.settings
    hops = [chain[-1] for chain in plan_chains(plan)]
    hop = hops[0]
    if settings.user is None and "user" not in hop.config.origins:
        plan = plan.with_settings(user=DEFAULT_USER)
    lines = {}
    # A user who names other known hosts means to narrow the trust, so fleetctl's default file is then left out.
    if file or settings.known_hosts is None:
        file = local_path(file or DEFAULT_KNOWN_HOSTS)
        text = webencodings.decode(read_bytes(file), "utf-8")[0] if os.path.exists(file) else ""
        lines = {number: line for each in hops for number, line in lines_for(each, text).items()}
    if lines:
        others = settings.known_hosts or (*hop.config.user_known_hosts_files, *hop.config.global_known_hosts_files)
        plan = plan.with_settings(known_hosts=(*others, "\n".join(lines.values())))
    return plan, f"{file}:{min(lines)}" if lines else None


def lines_for(hop: Hop, text: str) -> dict[int, str]:
    """Return the lines of fleetctl's known hosts that are about this hop, by their numbers.

    fleetctl records a host by its resolved address, so each line is rewritten with the name that ssh would look up.
    """
    config = hop.config
    hosts = {config.hostname.lower()}
    # Behind a jump host, the name may mean another machine than it does here.
    if is_ip_address(config.hostname) or not (config.proxy_jump or config.proxy_command):
        with contextlib.suppress(OSError, UnicodeError):
            hosts |= {str(found[4][0]) for found in socket.getaddrinfo(config.hostname, None, type=socket.SOCK_STREAM)}

    def spelt(host: str) -> str:
        return host if config.port == 22 else f"[{host}]:{config.port}"

    theirs = [f"[{host}]" if ":" in host and config.port == 22 else spelt(host) for host in hosts]
    ours = config.host_key_alias or spelt(config.hostname)
    return {
        number: f"{ours} {fields[1]} {fields[2]}"
        for number, fields in enumerate(map(str.split, text.splitlines()), 1)
        if len(fields) >= 3
        and fields[2].startswith("AAAA")
        and not fields[0].startswith("#")
        and any(matches(name, fields[0].lower().split(",")) for name in theirs)
    }
