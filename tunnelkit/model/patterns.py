"""OpenSSH's pattern lists, as used in ssh_config and known_hosts."""

from collections.abc import Iterable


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
    """Done by hand, because compiling each pattern takes ten seconds for a known_hosts file of 100,000 lines."""
    if "*" not in pattern:
        return len(name) == len(pattern) and _fits(name, 0, pattern)
    first, *middle, last = pattern.split("*")
    start = len(first)
    end = len(name) - len(last)
    if start > end or not _fits(name, 0, first) or not _fits(name, end, last):
        return False
    for piece in middle:  # The earliest place for each piece leaves the most room, so there is no backtracking.
        while start + len(piece) <= end and not _fits(name, start, piece):
            start += 1
        start += len(piece)
    return start <= end


def _fits(name: str, start: int, piece: str) -> bool:
    if "?" not in piece:
        return name.startswith(piece, start)
    return all(wanted in ("?", found) for wanted, found in zip(piece, name[start:], strict=False))
