"""The parsers of keywords' values.

Each raises Invalid for a bad value, with a message that reads on from the keyword's name, as in "needs a value".
"""

import re
import socket
from collections.abc import Callable
from contextlib import suppress

from tunnelkit.ssh.ssh_config.syntax import Invalid, Line

NEEDS_VALUE = "needs a value. Add one, or remove the line."
"""The message for a keyword with nothing after it."""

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


def words(line: Line, most: int | None = None) -> list[str]:
    """Parse one word or more, none of them empty."""
    if not line.words or not all(line.words):
        raise Invalid(NEEDS_VALUE)
    if most and len(line.words) > most:
        raise Invalid("has too many values. Put quotes around one that has spaces.")
    return line.words


def word(line: Line) -> str:
    """Parse exactly one word."""
    return words(line, 1)[0]


def file_mask(line: Line) -> int:
    """Parse a umask in octal. Like ssh, this ignores whatever follows the digits."""
    digits = re.match(r"0*([0-7]{1,3})(?![0-7])", word(line))
    if digits is None:
        raise Invalid("needs an octal mask, such as 0177.")
    return int(digits[1], 8)


def path_or_none(line: Line) -> str:
    """Parse one word, which is empty for `none`."""
    return "" if word(line).lower() == "none" else word(line)


def list_or_none(line: Line) -> list[str]:
    """Parse a list of words, which is empty for `none`."""
    if "none" not in map(str.lower, words(line)):
        return line.words
    if len(line.words) > 1:
        raise Invalid("takes `none` only on its own. Remove it, or the other values.")
    return []


def domains(line: Line) -> list[str]:
    """Parse the list of CanonicalDomains."""
    names = list_or_none(line)
    if not all(map(is_domain, names)):
        raise Invalid("needs domains like example.com, with spaces between them.")
    return [name.lower().removesuffix(".") for name in names]


def is_domain(name: str) -> bool:
    """Return whether `name` has only the characters of a domain name, and no empty label."""
    return bool(_DOMAIN.fullmatch(name))


def cname_rules(line: Line) -> list[tuple[list[str], list[str]]]:
    """Parse CanonicalizePermittedCNAMEs. A rule is patterns for a name, and patterns for what may replace it."""
    rules = []
    for text in list_or_none(line):
        sources, _, targets = ("*:*" if text == "*" else text.lower()).partition(":")
        if not targets:
            raise Invalid("needs rules like *.a.example.com:*.b.example.com, or `*`, or `none`.")
        rules.append((sources.split(","), targets.split(",")))
    return rules


def lower_ascii(name: str) -> str:
    """Lower the case of a name as ssh does, which leaves letters beyond ASCII as they are."""
    return re.sub("[A-Z]+", lambda found: found[0].lower(), name)


def command(line: Line) -> str:
    """Return the rest of the line, with its quotes and any comment. It is empty for `none`."""
    if not (text := line.rest.lstrip(" \t=")):
        raise Invalid(NEEDS_VALUE)
    return "" if text.lower() == "none" else text


def choice(*names: str, **synonyms: str) -> Callable[[Line], str]:
    """Return a parser for one of these `names`, in any case. `synonyms` maps further spellings to a name."""
    meanings = {"true": "yes", "false": "no"} | synonyms  # ssh takes these two wherever it takes `yes` and `no`.

    def parse(line: Line) -> str:
        text = word(line).lower()
        if (name := meanings.get(text, text)) not in names:
            raise Invalid(f"must be one of: {', '.join([*names, *synonyms])}.")
        return name

    return parse


def switch(*also_on: str) -> Callable[[Line], bool]:
    """Return a parser for `yes` or `no`, which takes the words `also_on` as yes too."""
    parse = choice("yes", "no", *also_on)
    return lambda line: parse(line) != "no"


flag = switch()
"""The parser of a plain `yes` or `no`."""


def flag_or_path(line: Line) -> bool | str:
    """Parse `yes` or `no`, and take any other word as a path."""
    with suppress(Invalid):
        return flag(line)
    return word(line)


def number(line: Line) -> int:
    """Parse a whole number that is not negative."""
    text = word(line)
    if not _NUMBER.fullmatch(text) or int(text) > _MAX_NUMBER:
        raise Invalid("must be a whole number, 0 or more.")
    return int(text)


def port(text: str, lowest: int = 1) -> int:
    """Parse a port, given as a number or as the name of a service."""
    if _NUMBER.fullmatch(text) and lowest <= int(text) <= _MAX_PORT:
        return int(text)
    with suppress(OSError, ValueError):
        return socket.getservbyname(text, "tcp")
    raise Invalid(f"needs a port from {lowest} to {_MAX_PORT}.")


def time(line: Line) -> float | None:
    """Parse a time such as `1h30m` into seconds, or `none` into None."""
    return _seconds(word(line))


def _seconds(text: str) -> float | None:
    """Parse a time into seconds. `none` gives None, because in ssh it leaves the keyword open to a later line."""
    if text == "none":
        return None
    if re.fullmatch(f"(?:{_TIME})++", text.lower()):
        total = sum(float(amount) * _SECONDS[unit] for amount, unit in re.findall(_TIME, text.lower()))
        if total <= _MAX_NUMBER:
            return total
    raise Invalid("needs a time such as 30, 90s or 1h30m.")


def rekey_limit(line: Line) -> tuple[int, float | None]:
    """Parse RekeyLimit into bytes and seconds. A size of 0 is the cipher's own limit, and None is no time given."""
    size, *interval = words(line, 2)
    return _rekey_size(size), _seconds(interval[0]) if interval else None


def _rekey_size(text: str) -> int:
    if text == "default":
        return 0
    if found := _SIZE.fullmatch(text.lower()):
        size = int(float(found[1]) * 1024 ** _SIZE_UNITS.index(found[2]))
        if size == 0 or size >= _MIN_REKEY_BYTES:
            return size
    raise Invalid(f"needs `default`, or a size of {_MIN_REKEY_BYTES} bytes or more, such as 500M.")


def hops(line: Line) -> list[str]:
    """Split a ProxyJump line into jump hosts, which `hop` checks later. The list is empty for `none`."""
    text = (command(line) or "none").partition("#")[0].strip(" \t\"'")
    if text.lower() == "none":
        return []
    *earlier, last = (part.strip() for part in text.split(","))
    # ssh drops any words after the last host.
    user, at, address = last.rpartition("@")
    return [*earlier, user + at + re.split(r"\s", address)[0]]


def hop(text: str) -> str:
    """Check one jump host whose tokens have been expanded, and return it with a numeric port."""
    found = _HOP.fullmatch(text)
    if not found or not text.isprintable():
        raise Invalid("needs hops like [user@]host[:port], with commas between them and IPv6 in brackets.")
    if found["port"]:
        return text[: found.start("port")] + str(port(found["port"]))
    return text.removesuffix("/").removesuffix(":")
