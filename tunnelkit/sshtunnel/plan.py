"""Turning an SSHTunnelForwarder's attributes into a `Plan`, which holds the settings of a tunnelkit tunnel.

An argument that the program gave wins over ssh_config, as in sshtunnel. A default of this package's applies only where
ssh_config is silent, so that it never weakens what the user has set there.
"""

import math
import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from tunnelkit import sshtunnel
from tunnelkit.config.plan import Plan
from tunnelkit.config.sources import make_plan
from tunnelkit.ssh.chain import Hop, plan_chain
from tunnelkit.ssh.ssh_config import system
from tunnelkit.ssh.ssh_config.host_config import HostConfig
from tunnelkit.ssh.ssh_config.resolver import resolve
from tunnelkit.ssh.supplies import Supplies
from tunnelkit.sshtunnel import keys
from tunnelkit.sshtunnel.addresses import SSH_PORT, bracketed
from tunnelkit.sshtunnel.credentials import Credentials
from tunnelkit.sshtunnel.nesting import real_address
from tunnelkit.sshtunnel.proxy import Detour

if TYPE_CHECKING:
    from tunnelkit.sshtunnel.forwarder import SSHTunnelForwarder

_LOGIN_PATIENCE = 60.0
"""Seconds to connect and log in: paramiko allows 15 for the banner, 15 for the handshake and 30 for the login."""

_UNLIMITED_TARGET_TIMEOUT = 3600.0
"""The seconds that paramiko waits if TUNNEL_TIMEOUT is None."""

_SERVER_ALIVE_INTERVAL = 10.0
_SERVER_ALIVE_COUNT = 3
"""A link counts as dead after the product of these two, in seconds, unless ssh_config sets either. sshtunnel's
keepalives never end a link, so programs set very short intervals, and `set_keepalive` must not shorten that time."""

_IGNORED_BY_SSHTUNNEL = (
    "IgnoreUnknown=*",
    "ClearAllForwardings=yes",
    "ForwardAgent=no",
    "NoHostAuthenticationForLocalhost=no",
    "PKCS11Provider=none",
)
"""Options that switch off parts of ssh_config that sshtunnel ignores. Switching these off is never less safe."""


def plan_for(
    forwarder: "SSHTunnelForwarder", credentials: Credentials, detour: Detour, given: Mapping[str, object]
) -> tuple[Plan, Supplies]:
    """Return a plan with no forwards yet, and the keys and socket for its dials. Raises TunnelError or ValueError.

    `given` holds the settings that come straight from the forwarder's arguments, such as the port and the user.
    """
    keepalive = float(forwarder.set_keepalive or 0)
    options = [*_IGNORED_BY_SSHTUNNEL]
    if detour != Detour():
        options.append(f"ProxyCommand={detour.command or 'none'}")
    if forwarder.compression is not None:
        options.append(f"Compression={'yes' if forwarder.compression else 'no'}")
    settings = {
        **given,
        "ssh_config": credentials.config,
        "ssh_option": options,
        "key_passphrase": keys.secret_text(credentials.passphrase) or None,
        "password": keys.secret_text(forwarder.ssh_password) or None,
        "host_key": keys.pin(forwarder.ssh_host_key),
        "target_timeout": sshtunnel.TUNNEL_TIMEOUT or _UNLIMITED_TARGET_TIMEOUT,
        "keepalive": keepalive,
        "reverse": [],
        "socks": [],
    }
    # This first plan only serves to read ssh_config, on which the remaining options depend.
    plan = make_plan(bracketed(forwarder.ssh_host), (), settings)
    chain = plan_chain(plan, plan.gateways[0])
    config = chain[-1].config

    # A program that has changed `ssh_pkeys` has named every key to offer.
    is_as_found = list(map(id, forwarder.ssh_pkeys)) == list(map(id, credentials.keys))
    first = credentials.given if is_as_found else forwarder.ssh_pkeys
    takes_folders = is_as_found and (
        credentials.were_folders_named or not (config.identities_only and config.identity_files)
    )
    last = credentials.in_folders if takes_folders else []
    has_named_keys = bool(first or (last and credentials.were_folders_named))
    options += _methods(config, has_named_keys, bool(forwarder.ssh_password), bool(plan.settings.password))
    options.append("IdentityFile=none")  # ssh's default files are among the folders' keys, if they are wanted.
    if any(isinstance(key, keys.Key) and key.private is None for key in first):
        options.append("IdentityAgent=SSH_AUTH_SOCK")
    elif not credentials.allows_agent:
        options.append("IdentityAgent=none")
    if not (is_as_found and credentials.allows_agent):
        options.append("IdentitiesOnly=yes")

    if keepalive > 0:
        silence = (config.server_alive_interval or _SERVER_ALIVE_INTERVAL) * (
            config.server_alive_count_max or _SERVER_ALIVE_COUNT
        )
        options.append(f"ServerAliveCountMax={max(_SERVER_ALIVE_COUNT, math.ceil(silence / keepalive))}")
    if not config.connect_timeout:
        settings["connect_timeout"] = max(sshtunnel.SSH_TIMEOUT or 0, _LOGIN_PATIENCE)
    # The host key stays on record under the gateway's own name, as a proxy's or a tunnel's address may not last.
    host, port = address = (config.hostname, config.port)
    if detour == Detour() and len(chain) == 1 and not config.proxy_command:
        host, port = real_address(host, port)
    if detour.address is not None or (host, port) != address:
        options.append(f"HostKeyAlias={config.host_key_alias or (host if port == SSH_PORT else f'[{host}]:{port}')}")
    if detour.address is not None:
        options.append(f"HostName={detour.address[0]}")
        settings["port"] = detour.address[1]
    if plan.settings.host_key_policy is None:
        checking = [_host_key_checking(hop, credentials.config) for hop in chain]
        if "yes" not in checking and "ask" not in checking:
            settings["host_key_policy"] = "accept-new"
        else:  # The setting would apply to every hop, whereas an option applies to the gateway alone.
            options.append(f"StrictHostKeyChecking={checking[-1] or 'accept-new'}")

    plan = make_plan(bracketed(forwarder.ssh_host), (), settings)
    supplies = Supplies([*map(keys.supplied, first)], [*map(keys.supplied, last)], True, detour.connection)
    return (plan.with_settings(key=None) if first else plan), supplies  # An argument wins over TUNNELKIT_KEY.


def _methods(config: HostConfig, has_named_keys: bool, has_named_password: bool, has_password: bool) -> Sequence[str]:
    """Return the options for the ways to log in. An argument can switch on a way that ssh_config rules out."""
    allowed = config.preferred_authentications
    methods = ["publickey"] if has_named_keys or "publickey" in allowed else []
    if has_password:
        methods += [name for name in ("password", "keyboard-interactive") if has_named_password or name in allowed]
    switches = [f"{name}Authentication=yes" for name in ("Pubkey", "Password", "KbdInteractive")]
    return [f"PreferredAuthentications={','.join(methods) or 'none'}", *switches]


def _host_key_checking(hop: Hop, config_file: str) -> str | None:
    """Return a hop's StrictHostKeyChecking, if it is set. The system's file counts for this, and for nothing else."""
    checking = hop.config.strict_host_key_checking
    if checking is None and config_file != "none" and os.access(system.SYSTEM_FILE, os.R_OK):
        return resolve(hop.alias, file=system.SYSTEM_FILE, options=_IGNORED_BY_SSHTUNNEL).strict_host_key_checking
    return checking
