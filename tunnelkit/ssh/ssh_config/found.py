"""The values found so far for one host, and the `%` tokens and `${VARIABLES}` that follow from them."""

import os
import re
import socket
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple, TypeVar

from tunnelkit.config.account import expand_home, home, local_user
from tunnelkit.ssh.ssh_config.syntax import Invalid, at

T = TypeVar("T")

ALL_TOKENS = "CdhijkLlnpru"
PROXY_TOKENS = "hknpr"

_NAME_TOKENS = "hjknru"
_SHELL_SAFE = re.compile(r"(?!-)[\w.:@%+,=/-]*")


class Entry(NamedTuple):
    value: Any
    origin: str


class Found:
    """Each keyword's values, in the order met. For most keywords only the first counts."""

    def __init__(self, host: str) -> None:
        self.original_host = host
        self.final_host: str | None = None  # fixed by the first pass
        self.entries: dict[str, list[Entry]] = {}

    def add(self, name: str, value: object, origin: str) -> None:
        # Of the two proxy keywords the first wins, but in ssh `ProxyJump none` does not count.
        too_late = (
            (name == "ProxyJump" and "ProxyCommand" in self.entries)
            or (name == "ProxyCommand" and self.first("ProxyJump"))
            or (name == "HostName" and self.final_host)
        )
        if value is not None and not too_late:
            self.entries.setdefault(name, []).append(Entry(value, origin))

    def first(self, name: str, default: Any = None) -> Any:
        return self.entries[name][0].value if name in self.entries else default

    def convert(self, name: str, function: Callable[[Any], T], limit: int | None = None) -> list[T]:
        """Apply `function` to the first `limit` values of a keyword, blaming their lines for its errors."""
        results = []
        for value, origin in self.entries.get(name, [])[:limit]:
            with at(origin, f"{name} "):
                results.append(function(value))
        return results

    def convert_first(self, name: str, function: Callable[[Any], T]) -> T | None:
        return next(iter(self.convert(name, function, 1)), None)

    def host(self) -> str:
        def expand(text: str) -> str:
            return check_host(_substitute(text, "h", lambda _: self.original_host, variables=False))

        return self.final_host or self.convert_first("HostName", expand) or self.original_host

    def settle_host(self) -> str:
        """Fix the host name in the form that ssh looks up in known_hosts: lower case, or an address's usual form."""
        name, percent, zone = self.host().partition("%")
        for family in (socket.AF_INET, socket.AF_INET6):
            with suppress(OSError, ValueError):
                packed = socket.inet_aton(name) if family == socket.AF_INET else socket.inet_pton(family, name)
                name = socket.inet_ntop(family, packed)
        self.final_host = name.lower() + percent + (zone if ":" in name else zone.lower())
        return self.final_host

    def user(self) -> str | None:
        if "User" not in self.entries:
            return local_user()
        literal = self.entries["User"][0].origin == "-l"
        return self.convert_first(
            "User", lambda text: _check_user(text if literal else self.expand(text, "dhijkLlnpu"))
        )

    def expand(self, text: str, tokens: str = ALL_TOKENS, *, variables: bool = True) -> str:
        return _substitute(text, tokens, self._token, variables=variables)

    def expand_path(self, text: str) -> str:
        path = self.expand(text)
        return expand_home(path) if text.startswith("~") else path

    def expand_command(self, text: str, tokens: str = ALL_TOKENS) -> str:
        """Quoting cannot make a name safe, as the command may put its own quotes around the token. So refuse."""

        def checked(letter: str) -> str:
            value = self._token(letter)
            if letter in _NAME_TOKENS and not _SHELL_SAFE.fullmatch(value):
                raise Invalid(
                    f"would pass {value!r} to a shell as %{letter}. "
                    "Use a name without shell characters, spaces or a leading `-`, or write it out in the command."
                )
            return value

        return _substitute(text, tokens, checked, variables=False)

    def _token(self, letter: str) -> str:
        value: str | None
        match letter:
            case "C":
                from hashlib import sha1

                parts = "".join(map(self._token, "lhprj"))
                value = sha1(parts.encode(errors="replace"), usedforsecurity=False).hexdigest()
            case "d":
                value = home()
            case "h":
                value = self.host()
            case "i":
                value = str(os.getuid()) if hasattr(os, "getuid") else None
            case "j":
                last = (self.first("ProxyJump") or [""])[-1].removeprefix("ssh://").rpartition("@")[2]
                value = last[1:].partition("]")[0] if last.startswith("[") else last.partition(":")[0]
            case "k":
                value = self.first("HostKeyAlias", "").lower() or self.original_host
            case "L":
                value = socket.gethostname().partition(".")[0]
            case "l":
                value = socket.gethostname()
            case "n":
                value = self.original_host
            case "p":
                value = str(self.first("Port", 22))
            case "r":
                value = self.user()
            case _:
                value = local_user()
        if value is None:
            raise Invalid(f"uses %{letter}, which this account has no value for. Set HOME and USER, or write it out.")
        return value


def check_host(name: str) -> str:
    if not name or name.startswith("-") or " " in name or not name.isprintable() or len(name) > 1024:
        raise Invalid("is not a usable name. Give one without spaces, control characters or a leading `-`.")
    return name


def _check_user(name: str) -> str:
    if not name or name.startswith("-") or not name.isprintable() or len(name) > 1024:
        raise Invalid("is not a usable name. Give one without control characters or a leading `-`.")
    return name


def expand_variables(text: str) -> str:
    return re.sub(r"\$\{[^}]*\}?", lambda found: _variable(found[0]), text)


def _variable(reference: str) -> str:
    if not re.fullmatch(r"\$\{\w+\}", reference, re.ASCII):
        raise Invalid("has a malformed variable. Write it as ${NAME}.")
    if (value := os.environ.get(reference[2:-1])) is None:
        raise Invalid(f"uses {reference}, which is not set. Set it, or write the value out.")
    return value


def _substitute(text: str, tokens: str, lookup: Callable[[str], str], *, variables: bool) -> str:
    """One pass, so that what a token or variable yields is never expanded again."""
    lookup = cache(lookup)

    def replace(found: re.Match[str]) -> str:
        if found[0].startswith("$"):
            return _variable(found[0])
        letter = found[0][1:]
        if letter == "%":
            return "%"
        if not letter or letter not in tokens:
            raise Invalid(f"has an unknown token. It takes %{' %'.join(tokens)}; write %% for a percent sign.")
        return lookup(letter)

    return re.sub(r"%.?|\$\{[^}]*\}?" if variables else "%.?", replace, text)
