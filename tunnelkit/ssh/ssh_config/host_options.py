"""The ssh_config lines that apply to one host, and what the `%` tokens stand for as a result."""

import os
import socket
from collections.abc import Callable
from hashlib import sha1
from typing import Any, TypeVar

from tunnelkit.model.account import expand_home, home, local_user
from tunnelkit.ssh.ssh_config import places, shell
from tunnelkit.ssh.ssh_config.keywords import KEYWORDS
from tunnelkit.ssh.ssh_config.syntax import Invalid, at
from tunnelkit.ssh.ssh_config.tokens import ALL_TOKENS, NAME_TOKENS, TOKEN, USER_TOKENS, substitute

T = TypeVar("T")

MAX_NAME = 1024
"""The longest host or user name, in characters. The C library's limit for a host name, NI_MAXHOST, is the same."""


class HostOptions:
    """Every value that applies to one host, by keyword and in the order read, and that host's name.

    `options["Port"]` is a keyword's first value, which for most keywords is the one that counts, or else its default.
    Values are expanded only when they are asked for, because a later line can still change what a token stands for.
    """

    def __init__(self, host: str) -> None:
        self.original_host = host
        self.final_host: str | None = None
        """The name to connect to. It is set when the first pass over the files ends."""
        self.lines: dict[str, list[tuple[Any, str]]] = {keyword: [] for keyword in KEYWORDS}
        """Each keyword's values, each with where it was written: `path:line`, or a flag such as `-o`."""
        self.origins: dict[str, str] = {}
        """Where the first value was written, for each keyword that has one."""

    def __getitem__(self, keyword: str) -> Any:
        return next((value for value, _ in self.lines[keyword]), KEYWORDS[keyword].default)

    def add(self, keyword: str, value: object, origin: str) -> None:
        """Keep a line's value. None is dropped, which leaves the keyword open to a later line."""
        is_too_late = {
            # The first of the two proxy keywords shuts out the other, except that ssh does not count `ProxyJump none`.
            "ProxyJump": "ProxyCommand" in self.origins,
            "ProxyCommand": self["ProxyJump"],
            "HostName": self.final_host,
        }
        if value is not None and not is_too_late.get(keyword):
            self.lines[keyword].append((value, origin))
            self.origins.setdefault(keyword, origin)

    def first(self, keyword: str, convert: Callable[[Any], T]) -> T | None:
        """Return what `convert` makes of a keyword's first value or default, or None if that is missing or `none`.

        If `convert` raises Invalid, that becomes a SettingsError which names the line.
        """
        with at(self.origins.get(keyword, "ssh's default"), keyword):
            return convert(self[keyword]) if self[keyword] else None

    def every(self, keyword: str, convert: Callable[[Any], T]) -> tuple[T, ...]:
        """Return what `convert` makes of each of a keyword's values, leaving out `none` and repeated results."""
        results = []
        for value, origin in self.lines[keyword]:
            with at(origin, keyword):
                results += [convert(value)] if value else []
        return tuple(dict.fromkeys(results))

    def host(self) -> str:
        """Return the name to connect to, as far as the lines that have been read so far tell."""
        return self.final_host or self.first("HostName", self._expand_host) or self.original_host

    def user(self) -> str | None:
        """Return the name to log in as, or None if none is configured and this account has no name either."""
        return self.first("User", self._expand_user) or local_user()

    def expand(self, text: str, tokens: str = ALL_TOKENS, *, variables: bool = True) -> str:
        """Replace these `tokens` in `text`, and `${VARIABLES}` if asked. Raises Invalid for any other token."""
        return substitute(text, tokens, self.token, variables=variables)

    def expand_path(self, text: str) -> str:
        """Expand tokens, variables and a leading `~`. A `~` that a token or variable yields stays as it is."""
        path = self.expand(text)
        return expand_home(path) if text.startswith("~") else places.native(path)

    def expand_command(self, text: str, tokens: str = ALL_TOKENS) -> str:
        """Expand the tokens of a command for a shell, and check the names. Its variables are left to the shell."""
        expanded = self.expand(text, tokens, variables=False)
        self.check_names(text)
        return expanded

    def check_names(self, command: str) -> None:
        """Raise Invalid if a token would put a name in `command` that a shell could act on."""
        for found in TOKEN.finditer(command):
            if (letter := found[1]) not in NAME_TOKENS:
                continue
            # %H is filled in later, from the alias if there is one and otherwise from the host's name.
            name = (self["HostKeyAlias"] or self.host()) if letter == "H" else self.token(letter)
            if not shell.is_safe(name, command, slice(*found.span())):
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
            "k": lambda: self["HostKeyAlias"] or self.original_host,
            "L": lambda: socket.gethostname().partition(".")[0],
            "l": socket.gethostname,
            "n": lambda: self.original_host,
            "p": lambda: str(self["Port"]),
            "r": self.user,
            "u": local_user,
        }
        if (value := meanings[letter]()) is None:
            raise Invalid(f"uses %{letter}, which this account has no value for. Set HOME and USER, or write it out.")
        return value

    def _expand_host(self, text: str) -> str:
        return check_name(substitute(text, "h", lambda _: self.original_host, variables=False))

    def _expand_user(self, text: str) -> str:
        if self.origins["User"] == "-l":  # As in ssh, a name from the command line is taken literally.
            return check_name(text, "control characters or a leading `-`", is_refused=text.startswith("-"))
        # Older releases of ssh expand nothing here, so a `%` that cannot be a token is part of the name.
        has_only_tokens = set(TOKEN.findall(text)) <= {"%", *USER_TOKENS}
        return check_name(self.expand(text, USER_TOKENS) if has_only_tokens else text)

    def _connection_hash(self) -> str:
        parts = "".join(map(self.token, "lhprj"))
        return sha1(parts.encode(errors="replace"), usedforsecurity=False).hexdigest()

    def _last_jump_host(self) -> str:
        address: str = (self["ProxyJump"] or [""])[-1].removeprefix("ssh://").rpartition("@")[2]
        return address[1:].partition("]")[0] if address.startswith("[") else address.partition(":")[0]


def check_name(name: str, forbidden: str = "control characters", is_refused: bool = False) -> str:
    """Return a host or user name, or raise Invalid if it is empty, too long, not printable or `is_refused`.

    As in ssh, names from the command line have stricter rules than those in a file. Their callers pass the outcome as
    `is_refused`, and say in `forbidden` what such a name must not have.
    """
    if is_refused or not 0 < len(name) <= MAX_NAME or not name.isprintable():
        raise Invalid(f"is not a usable name. Give one without {forbidden}.")
    return name
