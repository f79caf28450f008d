"""Who this process runs as. Containers often run a uid with no passwd entry and no HOME, so nothing here raises."""

import os
import re
import sys

if sys.platform != "win32":
    import pwd


def local_user() -> str | None:
    """Return the login name, from the passwd entry or else from USER or LOGNAME."""
    name, _ = _passwd()
    return name or os.environ.get("USER") or os.environ.get("LOGNAME") or _on_windows("USERNAME")


def home() -> str | None:
    """Return the home directory, from HOME or else from the passwd entry."""
    return os.environ.get("HOME") or _passwd()[1] or _on_windows("USERPROFILE")


def expand_home(path: str) -> str:
    """Replace a leading `~` or `~user`. The path comes back unchanged if there is no such home."""
    found = re.match(r"~([^/\\]*)", path)
    if not found:
        return path
    directory = _passwd(found[1])[1] if found[1] else home()
    if not directory:
        return path
    return directory.rstrip("/") + path[found.end() :] or "/"


def _passwd(name: str | None = None) -> tuple[str, str]:
    if sys.platform == "win32":
        return "", ""
    try:
        entry = pwd.getpwnam(name) if name else pwd.getpwuid(os.getuid())
    except (KeyError, ValueError):
        return "", ""
    return entry.pw_name, entry.pw_dir


def _on_windows(variable: str) -> str | None:
    return (os.environ.get(variable) or None) if sys.platform == "win32" else None
