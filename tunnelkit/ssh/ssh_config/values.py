"""Parsers for a keyword's arguments. The message of an `Invalid` reads on from the keyword's name."""

import re
import socket
from collections.abc import Callable, Mapping
from contextlib import suppress
from enum import Enum, auto
from typing import Literal, NamedTuple, TypeVar

from tunnelkit.ssh.ssh_config.syntax import Invalid, Line

T = TypeVar("T")

AddressFamily = Literal["any", "inet", "inet6"]
HostKeyChecking = Literal["ask", "yes", "accept-new", "no"]
SessionType = Literal["default", "none", "subsystem"]
RequestTTY = Literal["auto", "no", "yes", "force"]

NEEDS_VALUE = "needs a value. Add one, or remove the line."

_MAX_NUMBER = 2**31 - 1  # ssh keeps numbers and times in a C int.
_MAX_PORT = 65535
_MIN_REKEY_BYTES = 16  # ssh refuses less, which would be under one block of a cipher.

# The patterns cap their digits, so that int() and float() never see a number that is too long for them.
_NUMBER = re.compile(r"\s*(?:\+?[0-9]{1,20}|-0)", re.ASCII)
_TIME = r"([0-9]{1,10}+(?:\.[0-9]{1,10}+)?+)([smhdw]?+)"
_SIZE = re.compile(r"([0-9]{1,18}(?:\.[0-9]{1,18})?)([bkmgtpe]?)")
_DOMAIN = re.compile(r"(?!.*\.\.)[A-Za-z0-9][\w.-]*", re.ASCII)
_HOP = re.compile(
    r"""
    (?:ssh://)?+
    (?:[^\s-].*@)?                                      # The user name runs to the last @.
    (?:\[[^\s@\]-][^\s@\]]*\] | [^\s:@/\[-][^\s:@/]*)   # The host may be in brackets.
    (?::(?P<port>[\w+-]*))?
    /?
    """,
    re.VERBOSE,
)

_SECONDS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}
_SIZE_UNITS = "bkmgtpe"  # Each unit is 1024 times the one before.
_FLAGS = {"yes": True, "no": False, "true": True, "false": False}
_FAMILIES: dict[str, AddressFamily] = {"any": "any", "inet": "inet", "inet6": "inet6"}
_CHECKING: dict[str, HostKeyChecking] = {
    "ask": "ask",
    "yes": "yes",
    "true": "yes",
    "accept-new": "accept-new",
    "no": "no",
    "off": "no",
    "false": "no",
}
_SESSION_TYPES: dict[str, SessionType] = {"default": "default", "none": "none", "subsystem": "subsystem"}
_TTY_REQUESTS: dict[str, RequestTTY] = {
    "auto": "auto",
    "no": "no",
    "false": "no",
    "yes": "yes",
    "true": "yes",
    "force": "force",
}


class Canonicalize(Enum):
    """Which connections CanonicalizeHostname applies to."""

    NO = auto()
    DIRECT = auto()
    ALWAYS = auto()


class CnameRule(NamedTuple):
    """One rule of CanonicalizePermittedCNAMEs: patterns for a name, and for the names that may replace it."""

    sources: list[str]
    targets: list[str]


class RekeyLimit(NamedTuple):
    """The two values of a RekeyLimit line. A size of 0 is the cipher's own limit, and None is no time given."""

    size: int
    seconds: float | None


def words(line: Line, most: int | None = None) -> list[str]:
    """One word or more, none of them empty."""
    if not line.words or not all(line.words):
        raise Invalid(NEEDS_VALUE)
    if most and len(line.words) > most:
        raise Invalid("has too many values. Put quotes around one that has spaces.")
    return line.words


def word(line: Line) -> str:
    return words(line, 1)[0]


def host_patterns(line: Line) -> list[str]:
    """The patterns of a Host line. ssh allows a line with only a comment, which matches no host."""
    return words(line) if line.words else []


def list_or_none(line: Line) -> list[str]:
    """A list, which is empty for `none`."""
    if "none" not in map(str.lower, words(line)):
        return line.words
    if len(line.words) > 1:
        raise Invalid("takes `none` only on its own. Remove it, or the other values.")
    return []


def domains(line: Line) -> list[str]:
    names = list_or_none(line)
    if not all(map(is_domain, names)):
        raise Invalid("needs domains like example.com, with spaces between them.")
    return [name.lower().removesuffix(".") for name in names]


def is_domain(name: str) -> bool:
    return bool(_DOMAIN.fullmatch(name))


def cname_rules(line: Line) -> list[CnameRule]:
    rules = []
    for text in list_or_none(line):
        sources, _, targets = ("*:*" if text == "*" else text.lower()).partition(":")
        if not targets:
            raise Invalid("needs rules like *.a.example.com:*.b.example.com, or `*`, or `none`.")
        rules.append(CnameRule(sources.split(","), targets.split(",")))
    return rules


def lower_ascii(name: str) -> str:
    """Lower the case of a name as ssh does, which leaves letters beyond ASCII as they are."""
    return re.sub("[A-Z]+", lambda found: found[0].lower(), name)


def command(line: Line) -> str:
    """The rest of the line, with its quotes and any comment."""
    return line.rest.lstrip(" \t=")


def choice(choices: Mapping[str, T]) -> Callable[[Line], T]:
    """A parser for one of these words, in any case."""

    def parse(line: Line) -> T:
        try:
            return choices[word(line).lower()]
        except KeyError:
            names = [name for name in choices if name not in ("true", "false")]
            raise Invalid(f"must be one of: {', '.join(names)}.") from None

    return parse


flag = choice(_FLAGS)
address_family = choice(_FAMILIES)
host_key_checking = choice(_CHECKING)
session_type = choice(_SESSION_TYPES)
request_tty = choice(_TTY_REQUESTS)
canonicalize = choice(
    {name: Canonicalize.DIRECT if is_on else Canonicalize.NO for name, is_on in _FLAGS.items()}
    | {"always": Canonicalize.ALWAYS}
)


def switch(*also_on: str) -> Callable[[Line], bool]:
    """A parser for a flag that has more ways to say yes."""
    return choice(_FLAGS | dict.fromkeys(also_on, True))


def flag_or_path(line: Line) -> bool | str:
    return _FLAGS.get(word(line).lower(), word(line))


def number(line: Line) -> int:
    text = word(line)
    if not _NUMBER.fullmatch(text) or int(text) > _MAX_NUMBER:
        raise Invalid("must be a whole number, 0 or more.")
    return int(text)


def port(text: str, lowest: int = 1) -> int:
    """A port, given as a number or as the name of a service."""
    if _NUMBER.fullmatch(text) and lowest <= int(text) <= _MAX_PORT:
        return int(text)
    with suppress(OSError, ValueError):
        return socket.getservbyname(text, "tcp")
    raise Invalid(f"needs a port from {lowest} to {_MAX_PORT}.")


def time(line: Line) -> float | None:
    return _seconds(word(line))


def _seconds(text: str) -> float | None:
    """A time in seconds. `none` gives None, because in ssh it leaves the keyword open to a later line."""
    if text == "none":
        return None
    if re.fullmatch(f"(?:{_TIME})++", text.lower()):
        total = sum(float(amount) * _SECONDS[unit] for amount, unit in re.findall(_TIME, text.lower()))
        if total <= _MAX_NUMBER:
            return total
    raise Invalid("needs a time such as 30, 90s or 1h30m.")


def rekey_limit(line: Line) -> RekeyLimit:
    size, *interval = words(line, 2)
    return RekeyLimit(_rekey_size(size), _seconds(interval[0]) if interval else None)


def _rekey_size(text: str) -> int:
    if text == "default":
        return 0
    if found := _SIZE.fullmatch(text.lower()):
        size = int(float(found[1]) * 1024 ** _SIZE_UNITS.index(found[2]))
        if size == 0 or size >= _MIN_REKEY_BYTES:
            return size
    raise Invalid(f"needs `default`, or a size of {_MIN_REKEY_BYTES} bytes or more, such as 500M.")


def hops(line: Line) -> list[str]:
    """The jump hosts of a ProxyJump line, not yet checked. The list is empty for `none`."""
    text = command(line).partition("#")[0].strip(" \t\"'")
    if text.lower() == "none":
        return []
    *earlier, last = (part.strip() for part in text.split(","))
    # ssh drops any words after the last host.
    user, at, address = last.rpartition("@")
    return [*earlier, user + at + re.split(r"\s", address)[0]]


def hop(text: str) -> str:
    """Check one jump host, after its tokens are expanded."""
    found = _HOP.fullmatch(text)
    if not found or not text.isprintable():
        raise Invalid("needs hops like [user@]host[:port], with commas between them and IPv6 in brackets.")
    if found["port"]:
        return text[: found.start("port")] + str(port(found["port"]))
    return text.removesuffix("/").removesuffix(":")
