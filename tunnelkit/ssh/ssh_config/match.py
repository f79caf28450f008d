"""The parser of a `Match` line's criteria. `reader` tests them against a host."""

import re
from contextlib import suppress
from ipaddress import IPv4Network, IPv6Network, ip_network
from typing import Literal, NamedTuple, get_args

from tunnelkit.ssh.ssh_config.syntax import Invalid

Criterion = Literal[
    "all",
    "canonical",
    "final",
    "host",
    "originalhost",
    "user",
    "localuser",
    "tagged",
    "exec",
    "command",
    "sessiontype",
    "version",
    "localnetwork",
]
"""What a `Match` line can ask about."""


class Condition(NamedTuple):
    """One criterion of a line with its argument, which is empty if the criterion takes none."""

    criterion: Criterion
    negated: bool
    argument: str


_WITHOUT_ARGUMENT = ("all", "canonical", "final")
_MAY_BE_EMPTY = (*_WITHOUT_ARGUMENT, "command", "tagged")


def parse_conditions(words: list[str]) -> list[Condition]:
    """Parse the words after `Match`. An argument is the next word, or follows an `=`. Raises Invalid."""
    conditions = []
    remaining = iter(words)
    for word in remaining:
        name, equals, inline = word.removeprefix("!").partition("=")
        criterion = next((known for known in get_args(Criterion) if known == name.lower()), None)
        if criterion is None or (equals and criterion in _WITHOUT_ARGUMENT):
            raise Invalid(f"has an unknown criterion. Use: {', '.join(get_args(Criterion))}.")
        argument = inline if equals or criterion in _WITHOUT_ARGUMENT else next(remaining, None)
        if argument is None or (not argument and criterion not in _MAY_BE_EMPTY):
            raise Invalid(f"{criterion} needs a value. Add one.")
        if criterion == "localnetwork":
            parse_networks(argument)  # As in ssh, a bad list is an error even where it is not tested.
        conditions.append(Condition(criterion, word.startswith("!"), argument))
    if not conditions:
        raise Invalid("needs a criterion. Use `Match all` for every host.")

    # ssh takes `all` only as the last word, and after at most one other criterion, as in `Match final all`.
    *others, last = (condition.criterion for condition in conditions)
    if "all" in others or (last == "all" and len(others) > 1):
        raise Invalid("all cannot be combined with other criteria. Remove it.")
    return conditions


def parse_networks(argument: str) -> list[IPv4Network | IPv6Network]:
    """Parse the list of `Match localnetwork`, where ssh takes no patterns, negations or netmasks. Raises Invalid."""
    entries = argument.split(",")
    if all(re.fullmatch(r"[0-9A-Fa-f.:]+(?:/[0-9]+)?", entry) for entry in entries):
        with suppress(ValueError):
            return [ip_network(entry) for entry in entries]
    raise Invalid("localnetwork needs networks like 192.0.2.0/24,2001:db8::/32, with no bits set after the prefix.")
