"""Parsers for a keyword's arguments. The message of an `Invalid` reads on from the keyword's name."""

import re
import socket
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import TypeVar

from tunnelkit.ssh.ssh_config.syntax import Invalid, Line

T = TypeVar("T")

_INT_MAX = 2**31 - 1
_SECONDS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}
_TIME = r"([0-9]{1,10}+(?:\.[0-9]{1,10}+)?+)([smhdw]?+)"
_HOST = r"\[[^\]]+\]|[^:/\[]*"
_PATH = r"[^:/]*/[^:]*"
_FORWARD = re.compile(
    rf"(?:(?P<path>{_PATH})|(?:(?P<host>{_HOST}):)?(?P<port>[\w-]+))"
    rf"(?::(?:(?P<to_path>{_PATH})|(?P<to_host>{_HOST}):(?P<to_port>[\w-]+)))?"
)
_HOP = re.compile(r"(?:ssh://)?+(?:[^\s-].*@)?(?:\[[^\s@\]-][^\s@\]]*\]|[^\s:@/\[-][^\s:@/]*)(?::([\w-]+))?/?")

FLAGS = {"yes": True, "no": False, "true": True, "false": False}


def words(line: Line, most: int | None = None) -> list[str]:
    if not line.words or not all(line.words):
        raise Invalid("needs a value. Add one, or remove the line.")
    if most and len(line.words) > most:
        raise Invalid("has too many values. Put quotes around one that has spaces.")
    return line.words


def word(line: Line) -> str:
    return words(line, 1)[0]


def pair(line: Line) -> str:
    return ":".join(words(line, 2))


def files(line: Line) -> list[str]:
    if "none" not in map(str.lower, words(line)):
        return line.words
    if len(line.words) > 1:
        raise Invalid("takes either files or `none`. Remove one or the other.")
    return []


def command(line: Line) -> str:
    return line.rest.lstrip(" \t=")


def choice(choices: Mapping[str, T]) -> Callable[[Line], T]:
    def parse(line: Line) -> T:
        try:
            return choices[word(line).lower()]
        except KeyError:
            names = [name for name in choices if name not in ("true", "false")]
            raise Invalid(f"must be one of: {', '.join(names)}.") from None

    return parse


flag = choice(FLAGS)


def flag_or_path(line: Line) -> bool | str:
    return FLAGS.get(word(line).lower(), word(line))


def number(line: Line) -> int:
    if not re.fullmatch(r"\+?[0-9]{1,10}", word(line)) or int(word(line)) > _INT_MAX:
        raise Invalid("must be a whole number, 0 or more.")
    return int(word(line))


def port(text: str, lowest: int = 1) -> int:
    if re.fullmatch(r"\+?[0-9]{1,10}", text) and lowest <= int(text) <= 65535:
        return int(text)
    with suppress(OSError, ValueError):
        return socket.getservbyname(text, "tcp")
    raise Invalid(f"needs a port from {lowest} to 65535.")


def seconds(text: str) -> float | None:
    """None for `none`, which in ssh leaves the keyword open to a later line."""
    if text == "none":
        return None
    if re.fullmatch(f"(?:{_TIME})++", text.lower()):
        total = sum(float(amount) * _SECONDS[unit] for amount, unit in re.findall(_TIME, text.lower()))
        if total <= _INT_MAX:
            return total
    raise Invalid("needs a time such as 30, 90s or 1h30m.")


def rekey_limit(line: Line) -> tuple[int, float | None]:
    size, *time = words(line, 2)
    found = re.fullmatch(r"([0-9]{1,18}(?:\.[0-9]{1,18})?)([bkmgtpe]?)", "0" if size == "default" else size.lower())
    count = int(float(found[1]) * 1024 ** "bkmgtpe".index(found[2])) if found else -1
    if count != 0 and count < 16:
        raise Invalid("needs `default`, or a size of 16 bytes or more, such as 500M.")
    return count, seconds(time[0]) if time else None


def hops(line: Line) -> list[str]:
    text = command(line).partition("#")[0].strip(" \t\"'")
    return [] if text.lower() == "none" else [part.strip() for part in text.split(",")]


def hop(text: str) -> str:
    """Check one jump host, after its tokens are expanded."""
    found = _HOP.fullmatch(text)
    if not found or not text.isprintable():
        raise Invalid("needs hops like [user@]host[:port], with commas between them and IPv6 in brackets.")
    if found[1]:
        return f"{text[: found.start(1)]}{port(found[1])}"
    return text.removesuffix("/")


def has_target(text: str) -> bool:
    found = _FORWARD.fullmatch(text)
    return bool(found and (found["to_path"] or found["to_port"]))


def forward(text: str, expand_path: Callable[[str], str], *, target: bool | None) -> str:
    """Check a forward and give it in the command line's spelling. `target`: whether it must have one; None for may."""
    found = _FORWARD.fullmatch(text)
    if not found or found["to_host"] == "" or target not in (None, has_target(text)):
        example = "1080 or 127.0.0.1:1080" if target is False else "8080 web:80, with IPv6 in brackets"
        raise Invalid(f"needs a value like {example}.")
    fields = []
    for name, value in found.groupdict().items():
        if value is None:
            continue
        if name.endswith("path"):
            value = expand_path(value)
        elif name.endswith("port"):
            value = str(port(value, 0 if name == "port" else 1))
        elif ":" not in value:
            value = value.strip("[]")
        fields.append(value)
    return ":".join(fields)
