"""The names of tunnels and of the log of notices, and help with a name that was mistyped."""

import re
from collections.abc import Iterable

from tunnelkit.errors import SettingsError
from tunnelkit.model.secrets import shown

TUNNEL_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,47}")
NOTICE_LOGGER = "tunnelkit.notice"
"""The logger of what a server tells the person who logs in. The command shows its INFO lines unless it is --quiet."""
UPGRADE_LOGGER = "tunnelkit.upgrade"
"""The logger of a change to stored state that is made, and told, only once. The command shows it even if --quiet."""

_MAX_COMPARED = 100
_LEAST_LIKENESS = 0.5
_ELSEWHERE_CALLED = {
    "key": "ssh_pkey pkey ssh_private_key private_key key_filename client_keys identity_file identityfile key_file",
    "key_passphrase": "ssh_private_key_password private_key_password passphrase key_password",
    "connect_timeout": "timeout connecttimeout banner_timeout",
    "login_timeout": "auth_timeout",
    "user": "ssh_username username",
    "keepalive": "set_keepalive keepalive_interval server_alive_interval",
    "ssh_config": "ssh_config_file config",
    "jump": "proxy_jump proxyjump jump_host gateway",
    "host_key_policy": "strict_host_key_checking missing_host_key_policy",
    "forward_agent": "agent_forwarding",
}
"""What ssh, sshtunnel, paramiko and asyncssh call our settings. Likeness of spelling would suggest the wrong ones."""


def check_tunnel_name(name: str) -> str:
    """Return the name, or raise SettingsError unless it is plain enough to become a file name."""
    if not TUNNEL_NAME.fullmatch(name):
        raise SettingsError(
            f"Bad tunnel name {shown(name)}: start with a letter or digit, "
            "and go on with up to 47 letters, digits, '_', '.' or '-'."
        )
    return name


def suggestion(name: str, known: Iterable[str]) -> str:
    """Return a sentence that names the nearest of `known`, with a space before it, or "" if none is near."""
    import difflib

    names = list(known)
    nearest = [ours for ours, theirs in _ELSEWHERE_CALLED.items() if ours in names and name.lower() in theirs.split()]
    nearest = nearest or difflib.get_close_matches(name[:_MAX_COMPARED], names, 1, _LEAST_LIKENESS)
    return f" Did you mean {nearest[0]}?" if nearest else ""
