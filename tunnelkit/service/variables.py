"""The variables that tell a command about a tunnel: for `run`, and for `env` to print."""

import os
import secrets
from dataclasses import replace

from tunnelkit.config.file import entry_names, read_env
from tunnelkit.config.finding import find_file
from tunnelkit.control.commands import Description
from tunnelkit.model.addresses import Endpoint, ForwardSpec, PrivateProxy
from tunnelkit.model.status import Status
from tunnelkit.service.placeholders import fill_in, variables

_OWN_PROXY = "run_proxy_"
"""How the name of the proxy that `run --proxy` adds begins. It goes with that command, so no other may use it."""


def entry_table(name: str | None, file: str | None, description: Description | None) -> dict[str, str]:
    """The `env` table of this project's entry `name` or, without one, of the entry that the tunnel came from."""
    if name is not None and (path := find_file(file)) and name in entry_names(path):
        return read_env(path, name)
    if not description or not (path := description["file"]) or not (entry := description.get("entry")):
        return {}
    # A file that is broken or gone matters only if the command would go without its variables.
    return read_env(path, entry) if description.get("has_env") or entry in entry_names(path) else {}


def tunnel_variables(status: Status, table: dict[str, str]) -> dict[str, str]:
    """TUNNEL_<NAME>_PORT and its kin, and the table with its fields filled in."""
    return variables(status) | {key: fill_in(value, status, doubts_any=True) for key, value in table.items()}


def without_own_proxies(status: Status) -> Status:
    return replace(status, forwards=[each for each in status.forwards if not each.name.startswith(_OWN_PROXY)])


def own_proxy(password: str) -> ForwardSpec:
    """Return the port that `run --proxy` adds. It is on loopback whatever `bind` says, as it serves one command."""
    name = _OWN_PROXY + secrets.token_hex(3)
    return ForwardSpec("socks", Endpoint("127.0.0.1"), None, name, private=PrivateProxy(password))


def proxy_variables(url: str, status: Status) -> dict[str, str]:
    """Return the variables that send a command's requests to the HTTP proxy at `url`.

    ALL_PROXY is that URL too, because several clients fail at the mere sight of a SOCKS one.
    """
    values = dict.fromkeys(("http_proxy", "https_proxy", "all_proxy"), url)
    # The proxy keeps all of loopback on this machine, so naming the usual spellings only saves them a detour. But a
    # forward on another address must be named. IPv6 addresses are left out, because some clients fail on them here.
    ours = [each.address for each in status.forwards if each.kind == "local" and each.host and ":" not in each.host]
    inherited = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
    values["no_proxy"] = ",".join(filter(None, [inherited, "localhost", "127.0.0.1", *ours]))
    return values | {name.upper(): value for name, value in values.items()}
