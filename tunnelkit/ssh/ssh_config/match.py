"""The criteria of a `Match` line, parsed. `reader` tests them against a host."""

import re
from contextlib import suppress
from enum import StrEnum, auto
from ipaddress import IPv4Network, IPv6Network, ip_network
from typing import NamedTuple

from tunnelkit.ssh.ssh_config.syntax import Invalid


class Criterion(StrEnum):
    """What a `Match` line can ask about. Each value is the word in the file."""

    ALL = auto()
    CANONICAL = auto()
    FINAL = auto()
    HOST = auto()
    ORIGINALHOST = auto()
    USER = auto()
    LOCALUSER = auto()
    TAGGED = auto()
    EXEC = auto()
    COMMAND = auto()
    SESSIONTYPE = auto()
    VERSION = auto()
    LOCALNETWORK = auto()


class Condition(NamedTuple):
    """One criterion of a line with its argument, which is empty if the criterion takes none."""

    criterion: Criterion
    negated: bool
    argument: str


_WITHOUT_ARGUMENT = (Criterion.ALL, Criterion.CANONICAL, Criterion.FINAL)
_MAY_BE_EMPTY = (*_WITHOUT_ARGUMENT, Criterion.COMMAND, Criterion.TAGGED)


def parse_conditions(words: list[str]) -> list[Condition]:
    """The conditions in the words after `Match`. An argument is the next word, or follows an `=`."""
    conditions = []
    remaining = iter(words)
    for word in remaining:
        name, equals, inline = word.removeprefix("!").partition("=")
        criterion = next((known for known in Criterion if known == name.lower()), None)
        if criterion is None or (equals and criterion in _WITHOUT_ARGUMENT):
            raise Invalid(f"has an unknown criterion. Use: {', '.join(Criterion)}.")
        argument = inline if equals or criterion in _WITHOUT_ARGUMENT else next(remaining, None)
        if argument is None or (not argument and criterion not in _MAY_BE_EMPTY):
            raise Invalid(f"{criterion} needs a value. Add one.")
        if criterion is Criterion.LOCALNETWORK:
            parse_networks(argument)  # As in ssh, a bad list is an error even where it is not tested.
        conditions.append(Condition(criterion, word.startswith("!"), argument))
    if not conditions:
        raise Invalid("needs a criterion. Use `Match all` for every host.")

    # ssh takes `all` only as the last word, and after at most one other criterion, as in `Match final all`.
    *others, last = (condition.criterion for condition in conditions)
    if Criterion.ALL in others or (last is Criterion.ALL and len(others) > 1):
        raise Invalid("all cannot be combined with other criteria. Remove it.")
    return conditions


def parse_networks(argument: str) -> list[IPv4Network | IPv6Network]:
    """The networks of `Match localnetwork`. ssh takes no patterns, negations or netmasks here."""
    entries = argument.split(",")
    if all(re.fullmatch(r"[0-9A-Fa-f.:]+(?:/[0-9]+)?", entry) for entry in entries):
        with suppress(ValueError):
            return [ip_network(entry) for entry in entries]
    raise Invalid("localnetwork needs networks like 192.0.2.0/24,2001:db8::/32, with no bits set after the prefix.")
