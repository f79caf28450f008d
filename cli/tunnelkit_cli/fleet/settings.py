"""fleetctl's SSH settings, turned into a tunnelkit plan.

tunnelkit's own flags come first, then fleetctl's, then FLEETCTL_* variables, then tunnelkit's other sources.
"""

import contextlib
import os
import socket
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, TypeVar

import typer
import webencodings

from tunnelkit.config import values
from tunnelkit.config.environment import variable
from tunnelkit.config.plan import Plan
from tunnelkit.errors import HostKeyError, SettingsError
from tunnelkit.model.addresses import is_ip_address, local_path, parse_gateway, parse_gateways
from tunnelkit.model.patterns import matches
from tunnelkit.model.secrets import shown
from tunnelkit_cli.adapters import through_tunnel
from tunnelkit_cli.inputs import read_bytes
from tunnelkit_cli.options import Flags, flag_of

if TYPE_CHECKING:
    from tunnelkit.fleet import Fleet
    from tunnelkit.ssh.chain import Hop

T = TypeVar("T")

DEFAULT_USER = "core"
DEFAULT_KNOWN_HOSTS = "~/.fleetctl/known_hosts"


@dataclass(frozen=True)
class FleetOptions:
    """The options of `tunnelkit fleet` itself, which its subcommands go by."""

    flags: Flags
    fleetctl: dict[str, str | None]
    """fleetctl's SSH flags as they were given."""
    arguments: dict[str, Any]

    def get(self, name: str, parse: Callable[[object], Any] = values.word) -> Any:
        flag = self.fleetctl[name]
        full_name = f"FLEETCTL_{name.upper()}"
        given = flag or os.environ.get(full_name, "").strip()
        try:
            return parse(given) if given else None
        except ValueError as problem:
            origin = flag_of(name) if flag else full_name
            raise SettingsError(f"Bad value {shown(given)} for {origin}: {problem}.") from None


def with_fleet(context: typer.Context, work: Callable[["Fleet"], Awaitable[T]]) -> T:
    from tunnelkit.fleet import Fleet

    options: FleetOptions = context.obj
    gateway, flags = _gateway_and_flags(options)
    translated = None

    def own_plan() -> Plan:
        nonlocal translated
        plan, translated = _as_fleetctl(flags.plan(gateway), options.get("known_hosts_file"))
        return plan

    choice = replace(flags.choice(gateway), plan=own_plan)
    try:
        return through_tunnel(choice, lambda tunnel: Fleet(tunnel, **options.arguments), work)
    except HostKeyError as error:
        if translated:
            error.args = (f"{error}\nThe line that fleetctl wrote for this host is {translated}.",)
        raise


def _gateway_and_flags(options: FleetOptions) -> tuple[str, Flags]:
    gateway = options.get("tunnel") or variable("gateway")
    if not gateway:
        raise SettingsError("Which gateway? Name it with --tunnel, or in FLEETCTL_TUNNEL.")
    strict = options.get("strict_host_key_checking", values.boolean)
    file = options.get("known_hosts_file")
    names_user = not gateway.startswith("@") and any(parse_gateway(each).user for each in parse_gateways(gateway))
    given = {
        "user": None if names_user else options.get("ssh_username"),
        "connect_timeout": options.get("ssh_timeout", values.timeout),
        "host_key_policy": None if strict is None else "ask" if strict else "insecure",
        "known_hosts": file and [file],
    }
    chosen = {name: value for name, value in given.items() if value} | options.flags.settings
    return gateway, replace(options.flags, settings=chosen)


def _as_fleetctl(plan: Plan, file: str | None) -> tuple[Plan, str | None]:
    """The plan with fleetctl's user and known hosts, and where fleetctl has noted the gateway's key."""
    from tunnelkit.ssh.chain import plan_chains

    settings = plan.settings
    hops = [chain[-1] for chain in plan_chains(plan)]
    hop = hops[0]
    if settings.user is None and "user" not in hop.config.origins:
        plan = plan.with_settings(user=DEFAULT_USER)
    lines = {}
    if file or settings.known_hosts is None:  # naming other known hosts narrows trust, so the default is left out then
        file = local_path(file or DEFAULT_KNOWN_HOSTS)
        text = webencodings.decode(read_bytes(file), "utf-8")[0] if os.path.exists(file) else ""
        lines = {number: line for each in hops for number, line in lines_for(each, text).items()}
    if lines:
        others = settings.known_hosts or (*hop.config.user_known_hosts_files, *hop.config.global_known_hosts_files)
        plan = plan.with_settings(known_hosts=(*others, "\n".join(lines.values())))
    return plan, f"{file}:{min(lines)}" if lines else None


def lines_for(hop: "Hop", text: str) -> dict[int, str]:
    """The gateway's lines by number, under the name that ssh would look up. fleetctl writes the resolved address."""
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
