"""OpenSSH's pattern lists, as used in ssh_config and known_hosts."""

from collections.abc import Iterable
from fnmatch import fnmatchcase


def matches(name: str, patterns: Iterable[str]) -> bool:
    """Whether `name` matches some pattern, and none that starts with `!`.

    `*` and `?` are the only wildcards, so `[host]:22` is literal. Case counts.
    """
    found = False
    for pattern in patterns:
        if pattern.startswith("!"):
            if _match(name, pattern[1:]):
                return False
        elif not found:
            found = _match(name, pattern)
    return found


def _match(name: str, pattern: str) -> bool:
    if "*" not in pattern and "?" not in pattern:
        return name == pattern
    # fnmatch makes each `*` an atomic group, so a row of them cannot backtrack exponentially.
    return fnmatchcase(name, pattern.replace("[", "[[]"))
