"""The parser of a `Match` line's criteria. `reader` tests them against a host."""

import re
from contextlib import suppress
from ipaddress import IPv4Network, IPv6Network, ip_network

from tunnelkit.ssh.ssh_config.syntax import Invalid, Line

_WITHOUT_ARGUMENT = ("all", "canonical", "final")
_CRITERIA = (
    *_WITHOUT_ARGUMENT,
    *("host", "originalhost", "user", "localuser", "tagged", "exec"),
    *("command", "sessiontype", "version", "localnetwork"),
)


def conditions(line: Line) -> list[tuple[str, bool, str]]:
    """Return each criterion of a `Match` line, whether it is negated, and its argument. Raises Invalid.

    An argument is the next word, or follows an `=`. It is empty for a criterion that takes none.
    """
    found = []
    remaining = iter(line.words)
    for word in remaining:
        name, equals, inline = word.removeprefix("!").partition("=")
        criterion = name.lower()
        if criterion not in _CRITERIA or (equals and criterion in _WITHOUT_ARGUMENT):
            raise Invalid(f"has an unknown criterion. Use: {', '.join(_CRITERIA)}.")
        argument = inline if equals or criterion in _WITHOUT_ARGUMENT else next(remaining, None)
        if argument is None or (not argument and criterion not in (*_WITHOUT_ARGUMENT, "command", "tagged")):
            raise Invalid(f"{criterion} needs a value. Add one.")
        if criterion == "localnetwork":
            networks(argument)  # As in ssh, a bad list is an error even where it is not tested.
        found.append((criterion, word.startswith("!"), argument))
    if not found:
        raise Invalid("needs a criterion. Use `Match all` for every host.")

    # ssh takes `all` only as the last word, and after at most one other criterion, as in `Match final all`.
    *others, last = (criterion for criterion, _, _ in found)
    if "all" in others or (last == "all" and len(others) > 1):
        raise Invalid("all cannot be combined with other criteria. Remove it.")
    return found


def networks(argument: str) -> list[IPv4Network | IPv6Network]:
    """Parse the list of `Match localnetwork`, where ssh takes no patterns, negations or netmasks. Raises Invalid."""
    entries = argument.split(",")
    if all(re.fullmatch(r"[0-9A-Fa-f.:]+(?:/[0-9]+)?", entry) for entry in entries):
        with suppress(ValueError):
            return [ip_network(entry) for entry in entries]
    raise Invalid("localnetwork needs networks like 192.0.2.0/24,2001:db8::/32, with no bits set after the prefix.")
