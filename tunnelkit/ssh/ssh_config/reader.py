"""Walks the files and keeps the lines that apply to one host. Its I/O is done by two functions that it is given.

As in ssh, every line is checked, also in blocks and included files that do not apply.
"""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from tunnelkit.config.account import home, local_user
from tunnelkit.config.patterns import matches
from tunnelkit.errors import SettingsError
from tunnelkit.ssh.ssh_config import system
from tunnelkit.ssh.ssh_config.found import Found, check_host
from tunnelkit.ssh.ssh_config.keywords import interpret
from tunnelkit.ssh.ssh_config.syntax import MAX_BYTES, Invalid, at, parse_line, split_lines

MAX_DEPTH = 16
MAX_FILES = 1000
VERSION = "OpenSSH_10.5"  # what `Match version` sees: the release whose rules these are

_BARE = ("all", "canonical", "final")
_NAMES = ("host", "originalhost", "user", "localuser", "tagged")
_CRITERIA = (*_BARE, *_NAMES, "exec", "command", "sessiontype", "version", "localnetwork")


class Source(NamedTuple):
    path: str
    data: bytes
    system: bool = False


class Reader:
    """`include` gives the path and content of each file that a glob matches; `run` tells if a command succeeds."""

    def __init__(
        self, host: str, *, include: Callable[[str], Iterable[tuple[str, bytes]]], run: Callable[[str], bool]
    ) -> None:
        try:
            self.found = Found(check_host(host))
        except Invalid as error:
            raise SettingsError(f"The host {error}") from None
        self._include = include
        self._run = run
        self._wants_final = False
        self._files = self._bytes = 0

    def give(self, *, user: str | None, port: int | None, jump: str | None, options: Sequence[str]) -> None:
        """Take the command line's settings. They win by coming first."""
        self.found.add("User", user, "-l")
        lines = [("-p", f"Port {port}")] if port is not None else []
        lines += [("-J", f"ProxyJump {jump}")] if jump else []
        lines += [("-J", "ProxyCommand none")] if jump else []  # so that `-J none` means a direct connection
        for origin, text in (*lines, *(("-o", option) for option in options)):
            with at(origin):
                if setting := self._interpret(text):
                    if setting[0] in ("Host", "Match", "Include"):
                        raise Invalid(f"{setting[0]} works only in a file. Put it in one, and give that with -F.")
                    self.found.add(*setting, origin)

    def read(self, sources: Sequence[Source]) -> None:
        """Read the files, and once more under the final host name if a `Match final` asks for that."""
        self._read_all(sources)
        self.found.settle_host()
        if self._wants_final:
            self._read_all(sources)

    def _read_all(self, sources: Sequence[Source]) -> None:
        self._files = self._bytes = 0
        for source in sources:
            self._read_file(source, applies=True, depth=0)

    def _read_file(self, source: Source, *, applies: bool, depth: int) -> None:
        self._bytes += len(source.data)
        if self._bytes > MAX_BYTES:
            raise SettingsError(f"{source.path}: the ssh_config files come to over {MAX_BYTES >> 20} MiB. Trim them.")
        active = applies
        for number, text in enumerate(split_lines(source.data), 1):
            if not text or text[0] == "#":
                continue
            origin = f"{source.path}:{number}"
            with at(origin):
                match self._interpret(text):
                    case "Host", list(patterns):
                        active = applies and matches(self.found.final_host or self.found.original_host, patterns)
                    case "Match", list(words):
                        active = self._match(words, applies)
                    case "Include", list(patterns):
                        for included in self._included(patterns, source.system, depth):
                            self._read_file(included, applies=active, depth=depth + 1)
                    case name, value if active:
                        self.found.add(name, value, origin)

    def _interpret(self, text: str) -> tuple[str, object] | None:
        line = parse_line(text)
        return interpret(line, self.found.first("IgnoreUnknown", "")) if line else None

    def _included(self, patterns: list[str], in_system: bool, depth: int) -> Iterator[Source]:
        for pattern in patterns:
            try:
                path = self.found.expand_path(pattern)
            except Invalid as error:
                raise Invalid(f"Include {error}") from None
            if in_system and pattern.startswith("~"):
                raise Invalid("Include cannot use `~` in the system's file. Give a full path.")
            if in_system:
                path = os.path.join(os.path.dirname(system.SYSTEM_FILE), path)
            elif not os.path.isabs(path):
                if not (directory := home()):
                    continue
                path = os.path.join(directory, ".ssh", path)
            for name, data in self._include(path):
                self._files += 1
                if depth >= MAX_DEPTH:
                    raise Invalid(f"Include is nested over {MAX_DEPTH} deep. Look for a file that includes itself.")
                if self._files > MAX_FILES:
                    raise Invalid(f"Include reads more than {MAX_FILES} files. Narrow the patterns.")
                yield Source(name, data, in_system)

    def _match(self, words: list[str], applies: bool) -> bool:
        undecided = False
        for name, negated, value in _criteria(words):
            self._wants_final |= name == "final" and not negated
            if name == "localnetwork":
                undecided = True
            elif applies and not (undecided and name == "exec"):
                applies = self._test(name, value) != negated
        if applies and undecided:
            raise Invalid("Match localnetwork is not supported. Use Match exec, or put `!host NAME` on this line.")
        return applies

    def _test(self, name: str, value: str) -> bool:
        found = self.found
        match name:
            case "all":
                return True
            case "canonical" | "final":
                return found.final_host is not None
            case "exec":
                try:
                    return self._run(found.expand_command(value))
                except Invalid as error:
                    raise Invalid(f"Match exec {error}") from None
            case "host":
                subject, value = found.host().lower(), value.lower()
            case "originalhost":
                subject, value = found.original_host.lower(), value.lower()
            case "user":
                subject = found.first("User") or local_user() or ""
            case "localuser":
                subject = local_user() or ""
            case "tagged":
                subject = found.first("Tag", "")
            case _:
                subject = {"command": "", "sessiontype": "none", "version": VERSION}[name]  # as for `ssh -N`
        return matches(subject, value.split(",")) if subject else not value


def _criteria(words: list[str]) -> list[tuple[str, bool, str]]:
    """Each criterion of a Match line: its name, whether it is negated, and its argument."""
    criteria = []
    remaining = iter(words)
    for word in remaining:
        name, equals, inline = word.removeprefix("!").partition("=")
        name = name.lower()
        if name not in _CRITERIA or (equals and name in _BARE):
            raise Invalid(f"Match has an unknown criterion. Use: {', '.join(_CRITERIA)}.")
        value = inline if equals or name in _BARE else next(remaining, None)
        if value is None or (not value and name not in (*_BARE, "command", "tagged")):
            raise Invalid(f"Match {name} needs a value. Add one.")
        criteria.append((name, word.startswith("!"), value))
    names = [name for name, _, _ in criteria]
    if not names:
        raise Invalid("Match needs a criterion. Use `Match all` for every host.")
    if "all" in names[:-1] or (names[-1] == "all" and len(names) > 2):
        raise Invalid("Match all cannot be combined with other criteria. Remove it.")
    return criteria
