"""Walks the files and keeps the lines that apply to one host. Its I/O is done by functions that it is given.

As in ssh, every line is checked, also in blocks and included files that do not apply.
"""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from tunnelkit.errors import SettingsError
from tunnelkit.model.account import home, local_user
from tunnelkit.model.patterns import matches
from tunnelkit.ssh.ssh_config import canonical, keywords, network, system
from tunnelkit.ssh.ssh_config.host_options import HostOptions, check_host
from tunnelkit.ssh.ssh_config.match import Condition, Criterion, parse_networks
from tunnelkit.ssh.ssh_config.syntax import (
    MAX_BYTES,
    FileLine,
    Flag,
    Invalid,
    Line,
    about,
    at,
    parse_line,
    split_lines,
)

MAX_DEPTH = 16
"""How deep `Include` may nest. It is ssh's limit, and it stops a file that includes itself."""

MAX_FILES = 1000
"""How many files one pass may include. Nested patterns multiply, and empty files never reach MAX_BYTES."""

VERSION = "OpenSSH_10.5"
"""What `Match version` sees. It is the release whose rules these are."""


class Source(NamedTuple):
    """A file's content. `is_system` marks the system's file and those it includes, which have their own rules."""

    path: str
    data: bytes
    is_system: bool = False


class Machine(NamedTuple):
    """Every way in which a reader reaches outside its text, so that a caller can give it harmless ones."""

    include: Callable[[str], Iterable[tuple[str, bytes]]]
    """Gives the path and content of each file that a pattern matches."""
    run: Callable[[str], bool]
    """Tells whether a shell command succeeds."""
    look_up: canonical.LookUp
    local_addresses: Callable[[], Iterable[network.Address]]


class Reader:
    """Owns one lookup: the options gathered so far, whether a second pass is due, and how much has been read.

    Call `read_flags`, then `read_files`, and take the result from `options`. Bad input raises SettingsError.
    """

    def __init__(self, host: str, machine: Machine, command: str | None = None) -> None:
        try:
            self.options = HostOptions(check_host(host))
        except Invalid as error:
            raise SettingsError(f"The host {error}") from None
        self._machine = machine
        self._command = command
        self._wants_final_pass = False
        self._files_included = 0
        self._bytes_read = 0

    def read_flags(self, *, user: str | None, port: int | None, jump: str | None, options: Sequence[str]) -> None:
        """Take the command line's settings. They win by coming first."""
        self.options.add(keywords.USER, user, Flag.USER)
        if port is not None:
            self._read_flag(Flag.PORT, f"Port {port}")
        if jump:
            self._read_flag(Flag.JUMP, f"ProxyJump {jump}")
            # This shuts out the files' ProxyCommand, so that `-J none` means a direct connection.
            self._read_flag(Flag.JUMP, "ProxyCommand none")
        for option in options:
            self._read_flag(Flag.OPTION, option)

    def read_files(self, sources: Sequence[Source]) -> None:
        """Read the files, and once more under the final host name if it is canonicalised or `Match final` asks."""
        self._read_pass(sources)
        self.options.final_host = canonical.final_host(self.options, self._machine.look_up)
        if self._wants_final_pass or canonical.is_enabled(self.options):
            self._read_pass(sources)

    def _read_flag(self, flag: Flag, text: str) -> None:
        with at(flag):
            line = parse_line(text)
            if line is None or (keyword := self._keyword(line)) is None:
                return
            value = keyword.parse(line)
            if keyword in (keywords.HOST, keywords.MATCH, keywords.INCLUDE):
                raise Invalid(f"{keyword.name} works only in a file. Put it in one, and give that with -F.")
            self.options.add(keyword, value, flag)

    def _read_pass(self, sources: Sequence[Source]) -> None:
        self._files_included = 0
        self._bytes_read = 0
        for source in sources:
            self._read_file(source, applies=True, depth=0)

    def _read_file(self, source: Source, *, applies: bool, depth: int) -> None:
        """Read one file. `applies` is false if it is included from a block for other hosts."""
        self._bytes_read += len(source.data)
        if self._bytes_read > MAX_BYTES:
            raise SettingsError(f"{source.path}: the ssh_config files come to over {MAX_BYTES >> 20} MiB. Trim them.")
        block_applies = applies
        for number, text in enumerate(split_lines(source.data, source.path), 1):
            if not text or text.startswith("#"):
                continue
            origin = FileLine(source.path, number)
            with at(origin):
                line = parse_line(text)
                if line is None or (keyword := self._keyword(line)) is None:
                    continue
                if keyword is keywords.HOST:
                    patterns = keywords.HOST.parse(line)
                    host = self.options.final_host or self.options.original_host
                    block_applies = applies and matches(host, patterns)
                elif keyword is keywords.MATCH:
                    block_applies = self._match(keywords.MATCH.parse(line), applies)
                elif keyword is keywords.INCLUDE:
                    for pattern in keywords.INCLUDE.parse(line):
                        for included in self._included(pattern, source.is_system, depth):
                            self._read_file(included, applies=block_applies, depth=depth + 1)
                else:
                    value = keyword.parse(line)
                    if block_applies:
                        self.options.add(keyword, value, origin)

    def _keyword(self, line: Line) -> keywords.Keyword[object] | None:
        return keywords.find(line, self.options.first(keywords.IGNORE_UNKNOWN, ""))

    def _included(self, pattern: str, in_system: bool, depth: int) -> Iterator[Source]:
        with about("Include"):
            path = self.options.expand_path(pattern)
        if in_system:
            if pattern.startswith("~"):
                raise Invalid("Include cannot use `~` in the system's file. Give a full path.")
            path = os.path.join(os.path.dirname(system.SYSTEM_FILE), path)
        elif not os.path.isabs(path):
            directory = home()
            if not directory:
                return
            path = os.path.join(directory, ".ssh", path)
        for name, data in self._machine.include(path):
            self._files_included += 1
            if depth >= MAX_DEPTH:
                raise Invalid(f"Include is nested over {MAX_DEPTH} deep. Look for a file that includes itself.")
            if self._files_included > MAX_FILES:
                raise Invalid(f"Include reads more than {MAX_FILES} files. Narrow the patterns.")
            yield Source(name, data, in_system)

    def _match(self, conditions: list[Condition], applies: bool) -> bool:
        """Whether a `Match` block applies. Testing stops at the first failure, so a later `exec` does not run."""
        for criterion, negated, argument in conditions:
            if criterion is Criterion.FINAL and not negated:
                self._wants_final_pass = True
            if applies:
                applies = self._test(criterion, argument) != negated
        return applies

    def _test(self, criterion: Criterion, argument: str) -> bool:
        options = self.options
        match criterion:
            case Criterion.ALL:
                return True
            case Criterion.CANONICAL | Criterion.FINAL:
                return options.final_host is not None
            case Criterion.EXEC:
                with about("Match exec"):
                    return self._machine.run(options.expand_command(argument))
            case Criterion.HOST:
                return _is_listed(options.host().lower(), argument.lower())
            case Criterion.ORIGINALHOST:
                return _is_listed(options.original_host.lower(), argument.lower())
            case Criterion.USER:
                return _is_listed(options.first(keywords.USER) or local_user(), argument)
            case Criterion.LOCALUSER:
                return _is_listed(local_user(), argument)
            case Criterion.TAGGED:
                return _is_listed(options.first(keywords.TAG), argument)
            case Criterion.COMMAND:
                return _is_listed(self._command, argument)
            case Criterion.SESSIONTYPE:
                return _is_listed(self._session_type(), argument)
            case Criterion.VERSION:
                return _is_listed(VERSION, argument)
            case Criterion.LOCALNETWORK:
                return self._is_on_network(argument)

    def _session_type(self) -> str:
        """What `Match sessiontype` sees. Having no command is ssh's -N, which beats any SessionType line."""
        if self._command is None:
            return "none"
        configured = self.options.first(keywords.SESSION_TYPE) or "default"
        if configured != "default":
            return configured
        return "exec" if self._command else "shell"

    def _is_on_network(self, argument: str) -> bool:
        networks = parse_networks(argument)
        try:
            addresses = self._machine.local_addresses()
        except OSError as error:
            raise Invalid(f"Match localnetwork cannot list the interfaces: {error.strerror}. Try again.") from None
        # In ssh an address with a zone is on no network, so `fe80::/10` does not match every machine.
        unzoned = [address for address in addresses if not getattr(address, "scope_id", None)]
        return any(address in listed for address in unzoned for listed in networks)


def _is_listed(subject: str | None, patterns: str) -> bool:
    """Whether `subject` matches a list with commas. As in ssh, an empty subject matches only an empty list."""
    return matches(subject, patterns.split(",")) if subject else not patterns
