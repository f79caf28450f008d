"""The options that apply to one host, and what the `%` tokens stand for as a result."""

import os
import socket
from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar, cast, overload

from tunnelkit.model.account import expand_home, home, local_user
from tunnelkit.ssh.ssh_config import keywords, shell, values
from tunnelkit.ssh.ssh_config.keywords import Keyword
from tunnelkit.ssh.ssh_config.syntax import Flag, Invalid, Origin, at
from tunnelkit.ssh.ssh_config.tokens import ALL_TOKENS, NAME_TOKENS, USER_TOKENS, find_tokens, substitute

T = TypeVar("T")
R = TypeVar("R")

DEFAULT_PORT = 22
MAX_NAME = 1024
"""The longest host or user name, in characters. The C library's limit for a host name, NI_MAXHOST, is the same."""


@dataclass(frozen=True)
class Option(Generic[T]):
    """One line's value, not yet expanded, and where it was written."""

    value: T
    origin: Origin


class HostOptions:
    """Owns every value that applies to one host, by keyword and in the order read, and that host's name.

    For most keywords only the first value counts. Values are expanded when they are asked for, because a later line
    can still change what a token stands for.
    """

    def __init__(self, host: str) -> None:
        self.original_host = host
        self.final_host: str | None = None  # The end of the first pass over the files sets this.
        self._options: dict[Keyword[object], list[Option[object]]] = {}

    def __contains__(self, keyword: Keyword[object]) -> bool:
        return keyword in self._options

    def add(self, keyword: Keyword[object], value: object, origin: Origin) -> None:
        """Keep a value that `keyword` parsed. None is dropped, which leaves the keyword open to a later line."""
        if value is not None and not self._is_too_late(keyword):
            self._options.setdefault(keyword, []).append(Option(value, origin))

    def _is_too_late(self, keyword: Keyword[object]) -> bool:
        # The first of the two proxy keywords shuts out the other, except that ssh does not count `ProxyJump none`.
        if keyword is keywords.PROXY_JUMP:
            return keywords.PROXY_COMMAND in self
        if keyword is keywords.PROXY_COMMAND:
            return bool(self.first(keywords.PROXY_JUMP))
        return keyword is keywords.HOST_NAME and self.final_host is not None

    def every(self, keyword: Keyword[T]) -> list[Option[T]]:
        return cast("list[Option[T]]", self._options.get(keyword, []))

    @overload
    def first(self, keyword: Keyword[T]) -> T | None: ...

    @overload
    def first(self, keyword: Keyword[T], default: T) -> T: ...

    def first(self, keyword: Keyword[T], default: T | None = None) -> T | None:
        return self.every(keyword)[0].value if keyword in self else default

    def origins(self) -> dict[Keyword[object], Origin]:
        """Where each keyword's first value was written."""
        return {keyword: options[0].origin for keyword, options in self._options.items()}

    def convert_all(self, keyword: Keyword[T], function: Callable[[T], R]) -> list[R]:
        """Apply `function` to each value. An `Invalid` from it becomes a SettingsError that names the line."""
        results = []
        for option in self.every(keyword):
            with at(option.origin, keyword.name):
                results.append(function(option.value))
        return results

    def convert_first(self, keyword: Keyword[T], function: Callable[[T], R]) -> R | None:
        """As `convert_all`, for the first value only. Gives None if there is none."""
        if keyword not in self:
            return None
        option = self.every(keyword)[0]
        with at(option.origin, keyword.name):
            return function(option.value)

    def host(self) -> str:
        """The name to connect to, as far as it is known."""

        def expand(text: str) -> str:
            return _check_name(substitute(text, "h", lambda _: self.original_host, variables=False))

        return self.final_host or self.convert_first(keywords.HOST_NAME, expand) or self.original_host

    def host_key_alias(self) -> str | None:
        return values.lower_ascii(self.first(keywords.HOST_KEY_ALIAS, "")) or None

    def has_proxy_command(self) -> bool:
        return self.first(keywords.PROXY_COMMAND, "none").lower() != "none"

    def user(self) -> str | None:
        """The name to log in as. None if none is configured and this account has no name either."""
        if keywords.USER not in self:
            return local_user()
        if self.every(keywords.USER)[0].origin is Flag.USER:
            # As in ssh, a name from the command line is taken literally.
            return self.convert_first(keywords.USER, _check_user)
        return self.convert_first(keywords.USER, self._expand_user)

    def _expand_user(self, text: str) -> str:
        # Older releases of ssh expand nothing here, so a `%` that cannot be a token is part of the name.
        if all(letter and letter in f"%{USER_TOKENS}" for letter, _ in find_tokens(text)):
            text = self.expand(text, USER_TOKENS)
        return _check_name(text)

    def expand(self, text: str, tokens: str = ALL_TOKENS, *, variables: bool = True) -> str:
        return substitute(text, tokens, self.token, variables=variables)

    def expand_path(self, text: str) -> str:
        """Expand tokens, variables and a leading `~`. A `~` that a token or variable yields stays as it is."""
        path = self.expand(text)
        return expand_home(path) if text.startswith("~") else path

    def expand_command(self, text: str, tokens: str = ALL_TOKENS) -> str:
        """Expand the tokens of a command for a shell. Its variables are left to the shell."""
        expanded = self.expand(text, tokens, variables=False)
        self.check_names(text)
        return expanded

    def check_names(self, command: str) -> None:
        """Raise Invalid if a token would put a name in `command` that a shell could act on."""
        for letter, place in find_tokens(command):
            if not letter or letter not in NAME_TOKENS:
                continue
            # %H is filled in later, from the alias if there is one and otherwise from the host's name.
            name = (self.host_key_alias() or self.host()) if letter == "H" else self.token(letter)
            if not shell.is_safe(name, command, place):
                # What follows a colon in a user name is not shown, because it may be a password typed by mistake.
                start, colon, _ = name.partition(":")
                shown = f"{start}:***" if colon and letter == "r" else name
                raise Invalid(
                    f"would pass {shown!r} to a shell as %{letter}. Use a name without shell characters, "
                    f"or write it out in the command. For a name with spaces, write '%{letter}' in quotes."
                )

    def token(self, letter: str) -> str:
        """What `%` and this letter stand for. Raises Invalid if this account has no such value."""
        value: str | None
        match letter:
            case "C":
                value = self._connection_hash()
            case "d":
                value = home()
            case "h":
                value = self.host()
            case "i":
                value = str(os.getuid()) if hasattr(os, "getuid") else None
            case "j":
                value = self._last_jump_host()
            case "k":
                value = self.host_key_alias() or self.original_host
            case "L":
                value = socket.gethostname().partition(".")[0]
            case "l":
                value = socket.gethostname()
            case "n":
                value = self.original_host
            case "p":
                value = str(self.first(keywords.PORT, DEFAULT_PORT))
            case "r":
                value = self.user()
            case _:
                value = local_user()
        if value is None:
            raise Invalid(f"uses %{letter}, which this account has no value for. Set HOME and USER, or write it out.")
        return value

    def _connection_hash(self) -> str:
        from hashlib import sha1

        parts = "".join(map(self.token, "lhprj"))
        return sha1(parts.encode(errors="replace"), usedforsecurity=False).hexdigest()

    def _last_jump_host(self) -> str:
        hops = self.first(keywords.PROXY_JUMP)
        if not hops:
            return ""
        address = hops[-1].removeprefix("ssh://").rpartition("@")[2]
        if address.startswith("["):
            return address[1:].partition("]")[0]
        return address.partition(":")[0]


def check_host(name: str) -> str:
    """Check the host that was asked for. As in ssh, names from the command line have stricter rules than a file's."""
    if not _is_usable(name) or name.startswith("-") or " " in name:
        raise Invalid("is not a usable name. Give one without spaces, control characters or a leading `-`.")
    return name


def _check_user(name: str) -> str:
    if not _is_usable(name) or name.startswith("-"):
        raise Invalid("is not a usable name. Give one without control characters or a leading `-`.")
    return name


def _check_name(name: str) -> str:
    if not _is_usable(name):
        raise Invalid("is not a usable name. Give one without control characters.")
    return name


def _is_usable(name: str) -> bool:
    return 0 < len(name) <= MAX_NAME and name.isprintable()
