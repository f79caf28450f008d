"""The ssh_config lines that apply to one host, and what the `%` tokens stand for as a result."""

import os
import socket
from collections.abc import Callable
from hashlib import sha1
from typing import Any, Generic, NamedTuple, TypeVar, overload

from tunnelkit.model.account import expand_home, home, local_user
from tunnelkit.ssh.ssh_config import keywords, shell, values
from tunnelkit.ssh.ssh_config.keywords import Keyword
from tunnelkit.ssh.ssh_config.syntax import Invalid, at
from tunnelkit.ssh.ssh_config.tokens import ALL_TOKENS, NAME_TOKENS, USER_TOKENS, find_tokens, substitute

T = TypeVar("T")
R = TypeVar("R")

DEFAULT_PORT = 22
MAX_NAME = 1024
"""The longest host or user name, in characters. The C library's limit for a host name, NI_MAXHOST, is the same."""


class Option(NamedTuple, Generic[T]):
    """One line's value, not yet expanded, and where it was written: `path:line`, or a flag such as `-o`."""

    value: T
    origin: str


class HostOptions:
    """Every value that applies to one host, by keyword and in the order read, and that host's name.

    For most keywords only the first value counts. Values are expanded when they are asked for, because a later line
    can still change what a token stands for.
    """

    def __init__(self, host: str) -> None:
        self.original_host = host
        self.final_host: str | None = None
        """The name to connect to. It is set when the first pass over the files ends."""
        self.is_provisional = False
        """Whether canonicalisation found the host under no name."""
        self._options: dict[Keyword[object], list[Option[Any]]] = {}

    def __contains__(self, keyword: object) -> bool:
        return keyword in self._options

    def add(self, keyword: Keyword[object], value: object, origin: str) -> None:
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
        """Return all of a keyword's values, in the order read."""
        return self._options.get(keyword, [])

    @overload
    def first(self, keyword: Keyword[T]) -> T | None: ...

    @overload
    def first(self, keyword: Keyword[T], default: T) -> T: ...

    def first(self, keyword: Keyword[T], default: T | None = None) -> T | None:
        """Return a keyword's first value, or `default` if it has none."""
        return self.every(keyword)[0].value if keyword in self else default

    def origins(self) -> dict[Keyword[object], str]:
        """Return where each keyword's first value was written."""
        return {keyword: options[0].origin for keyword, options in self._options.items()}

    def convert_all(
        self, keyword: Keyword[T], convert: Callable[["HostOptions", T], R], most: int | None = None
    ) -> list[R]:
        """Apply `convert` to each of a keyword's values. Invalid becomes a SettingsError that names the line."""
        results = []
        for value, origin in self.every(keyword)[:most]:
            with at(origin, keyword.name):
                results.append(convert(self, value))
        return results

    def convert_first(self, keyword: Keyword[T], convert: Callable[["HostOptions", T], R]) -> R | None:
        """Do as `convert_all` for the first value only. Return None if there is none."""
        return next(iter(self.convert_all(keyword, convert, most=1)), None)

    def host(self) -> str:
        """Return the name to connect to, as far as the lines that have been read so far tell."""

        def expand(_: HostOptions, text: str) -> str:
            return check_name(substitute(text, "h", lambda _: self.original_host, variables=False))

        return self.final_host or self.convert_first(keywords.HOST_NAME, expand) or self.original_host

    def host_key_alias(self) -> str | None:
        """Return the HostKeyAlias in lower case, if there is one."""
        return values.lower_ascii(self.first(keywords.HOST_KEY_ALIAS, "")) or None

    def user(self) -> str | None:
        """Return the name to log in as, or None if none is configured and this account has no name either."""
        return self.convert_first(keywords.USER, HostOptions._expand_user) or local_user()

    def _expand_user(self, text: str) -> str:
        if self.every(keywords.USER)[0].origin == "-l":  # As in ssh, a name from the command line is taken literally.
            return check_name(text, "control characters or a leading `-`", is_refused=text.startswith("-"))
        # Older releases of ssh expand nothing here, so a `%` that cannot be a token is part of the name.
        has_only_tokens = all(letter and letter in f"%{USER_TOKENS}" for letter, _ in find_tokens(text))
        return check_name(self.expand(text, USER_TOKENS) if has_only_tokens else text)

    def expand(self, text: str, tokens: str = ALL_TOKENS, *, variables: bool = True) -> str:
        """Replace these `tokens` in `text`, and `${VARIABLES}` if asked. Raises Invalid for any other token."""
        return substitute(text, tokens, self.token, variables=variables)

    def expand_path(self, text: str) -> str:
        """Expand tokens, variables and a leading `~`. A `~` that a token or variable yields stays as it is."""
        path = self.expand(text)
        return expand_home(path) if text.startswith("~") else path

    def expand_command(self, text: str, tokens: str = ALL_TOKENS) -> str:
        """Expand the tokens of a command for a shell, and check the names. Its variables are left to the shell."""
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
        """Return what `%` and this letter stand for. Raises Invalid if this account has no such value."""
        # Each value is worked out only when it is asked for, because some of them are made from other tokens.
        meanings: dict[str, Callable[[], str | None]] = {
            "C": self._connection_hash,
            "d": home,
            "h": self.host,
            "i": lambda: str(os.getuid()) if hasattr(os, "getuid") else None,
            "j": self._last_jump_host,
            "k": lambda: self.host_key_alias() or self.original_host,
            "L": lambda: socket.gethostname().partition(".")[0],
            "l": socket.gethostname,
            "n": lambda: self.original_host,
            "p": lambda: str(self.first(keywords.PORT, DEFAULT_PORT)),
            "r": self.user,
            "u": local_user,
        }
        if (value := meanings[letter]()) is None:
            raise Invalid(f"uses %{letter}, which this account has no value for. Set HOME and USER, or write it out.")
        return value

    def _connection_hash(self) -> str:
        parts = "".join(map(self.token, "lhprj"))
        return sha1(parts.encode(errors="replace"), usedforsecurity=False).hexdigest()

    def _last_jump_host(self) -> str:
        hops = self.first(keywords.PROXY_JUMP) or [""]
        address = hops[-1].removeprefix("ssh://").rpartition("@")[2]
        return address[1:].partition("]")[0] if address.startswith("[") else address.partition(":")[0]


def check_name(name: str, forbidden: str = "control characters", is_refused: bool = False) -> str:
    """Return a host or user name, or raise Invalid if it is empty, too long, not printable or `is_refused`.

    As in ssh, names from the command line have stricter rules than those in a file. Their callers pass the outcome as
    `is_refused`, and say in `forbidden` what such a name must not have.
    """
    if is_refused or not 0 < len(name) <= MAX_NAME or not name.isprintable():
        raise Invalid(f"is not a usable name. Give one without {forbidden}.")
    return name
