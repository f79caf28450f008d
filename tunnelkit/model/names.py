"""The names of tunnels, and help with a name that was mistyped."""

import re
from collections.abc import Iterable

from tunnelkit.errors import SettingsError
from tunnelkit.model.secrets import shown

TUNNEL_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,47}")

_MAX_COMPARED = 100
_LEAST_LIKENESS = 0.5


def check_tunnel_name(name: str) -> str:
    """Tunnel names become file names, so they are kept plain."""
    if not TUNNEL_NAME.fullmatch(name):
        raise SettingsError(
            f"Bad tunnel name {shown(name)}: start with a letter or digit, "
            "and go on with up to 47 letters, digits, '_', '.' or '-'."
        )
    return name


def suggestion(name: str, known: Iterable[str]) -> str:
    """A sentence that names the nearest of `known`, or nothing."""
    import difflib

    nearest = difflib.get_close_matches(name[:_MAX_COMPARED], list(known), 1, _LEAST_LIKENESS)
    return f" Did you mean {nearest[0]}?" if nearest else ""
