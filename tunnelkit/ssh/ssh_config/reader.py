"""The reader, which walks the ssh_config files and keeps the lines that apply to one host.

As in ssh, every line is checked, also in blocks and included files that do not apply.
"""

import os
from collections.abc import Iterator, Sequence

from tunnelkit.errors import GatewayError, SettingsError
from tunnelkit.model.account import home, local_user
from tunnelkit.model.patterns import matches
from tunnelkit.ssh.ssh_config import canonical, keywords, network, system
from tunnelkit.ssh.ssh_config.host_options import HostOptions, check_name
from tunnelkit.ssh.ssh_config.match import Condition, Criterion, parse_networks
from tunnelkit.ssh.ssh_config.syntax import MAX_BYTES, Invalid, Line, about, at, parse_line, split_lines
from tunnelkit.ssh.ssh_config.system import ConfigFile

MAX_DEPTH = 16
"""How deep `Include` may nest. It is ssh's limit, and it stops a file that includes itself."""

MAX_FILES = 1000
"""How many files one pass may include. Nested patterns multiply, and empty files never reach MAX_BYTES."""

VERSION = "OpenSSH_10.5"
"""What `Match version` sees. It is the release of ssh whose rules the resolver follows."""


class Reader:
    """One lookup of one host: the options gathered so far, whether a second pass is due, and how much has been read.

    Call `read_flags`, then `read_files`, and take the result from `options`. Bad input raises SettingsError.
    """

    def __init__(self, host: str, command: str | None = None) -> None:
        try:
            check_name(host, "spaces, control characters or a leading `-`", host.startswith("-") or " " in host)
        except Invalid as error:
            raise SettingsError(f"The host {error}") from None
        self.options = HostOptions(host)
        self._command = command
        self._wants_final_pass = False
        self._files_included = self._bytes_read = 0

    def read_flags(self, *, user: str | None, port: int | None, jump: str | None, options: Sequence[str]) -> None:
        """Take the settings of the command line. They beat the files by being read first."""
        self.options.add(keywords.USER, user, "-l")
        if port is not None:
            self._read_flag("-p", f"Port {port}")
        if jump:
            self._read_flag("-J", f"ProxyJump {jump}")
            # This shuts out the files' ProxyCommand, so that `-J none` means a direct connection.
            self._read_flag("-J", "ProxyCommand none")
        for option in options:
            self._read_flag("-o", option)

    def read_files(self, files: Sequence[ConfigFile], may_be_offline: bool = False) -> None:
        """Read the files, and read them again under the final host name if it is canonicalised or `Match final` asks.

        Raises GatewayError if a name that must be canonicalised is not found, unless `may_be_offline` is true.
        """
        options = self.options
        self._read_pass(files)
        try:
            options.final_host = canonical.final_host(options)
        except GatewayError:
            if not may_be_offline:
                raise
            options.final_host, options.is_provisional = options.host(), True
        if self._wants_final_pass or canonical.is_enabled(options):
            self._read_pass(files)

    def _read_flag(self, flag: str, text: str) -> None:
        with at(flag):
            line = parse_line(text)
            if line is None or (keyword := self._keyword(line)) is None:
                return
            value = keyword.parse(line)
            if keyword in (keywords.HOST, keywords.MATCH, keywords.INCLUDE):
                raise Invalid(f"{keyword.name} works only in a file. Put it in one, and give that with -F.")
            self.options.add(keyword, value, flag)

    def _read_pass(self, files: Sequence[ConfigFile]) -> None:
        self._files_included = self._bytes_read = 0
        for file in files:
            self._read_file(file, applies=True, depth=0)

    def _read_file(self, file: ConfigFile, *, applies: bool, depth: int) -> None:
        """Read one file. `applies` is false if it is included from a block for other hosts."""
        self._bytes_read += len(file.data)
        if self._bytes_read > MAX_BYTES:
            raise SettingsError(f"{file.path}: the ssh_config files come to over {MAX_BYTES >> 20} MiB. Trim them.")
        block_applies = applies
        for number, text in enumerate(split_lines(file.data, file.path), 1):
            if not text or text.startswith("#"):  # This is only a short cut: `parse_line` skips these lines too.
                continue
            origin = f"{file.path}:{number}"
            with at(origin):
                line = parse_line(text)
                if line is None or (keyword := self._keyword(line)) is None:
                    continue
                if keyword is keywords.HOST:
                    patterns = keywords.HOST.parse(line)
                    block_applies = applies and matches(self.options.final_host or self.options.original_host, patterns)
                elif keyword is keywords.MATCH:
                    block_applies = self._match(keywords.MATCH.parse(line), applies)
                elif keyword is keywords.INCLUDE:
                    for pattern in keywords.INCLUDE.parse(line):
                        for included in self._included(pattern, file.is_system, depth):
                            self._read_file(included, applies=block_applies, depth=depth + 1)
                else:
                    value = keyword.parse(line)
                    if block_applies:
                        self.options.add(keyword, value, origin)

    def _keyword(self, line: Line) -> keywords.Keyword[object] | None:
        return keywords.find(line, self.options.first(keywords.IGNORE_UNKNOWN, ""))

    def _included(self, pattern: str, in_system: bool, depth: int) -> Iterator[ConfigFile]:
        """Yield the files of one Include pattern. A relative one starts at /etc/ssh or ~/.ssh, as its own file does."""
        with about("Include"):
            path = self.options.expand_path(pattern)
        if in_system:
            if pattern.startswith("~"):
                raise Invalid("Include cannot use `~` in the system's file. Give a full path.")
            path = os.path.join(os.path.dirname(system.SYSTEM_FILE), path)
        elif not os.path.isabs(path):
            if not (folder := home()):
                return
            path = os.path.join(folder, ".ssh", path)
        for file in system.read_included(path, in_system):
            self._files_included += 1
            if depth >= MAX_DEPTH:
                raise Invalid(f"Include is nested over {MAX_DEPTH} deep. Look for a file that includes itself.")
            if self._files_included > MAX_FILES:
                raise Invalid(f"Include reads more than {MAX_FILES} files. Narrow the patterns.")
            yield file

    def _match(self, conditions: list[Condition], applies: bool) -> bool:
        """Return whether a `Match` block applies. Testing stops at the first failure, so a later `exec` is not run."""
        for criterion, negated, argument in conditions:
            self._wants_final_pass |= criterion == "final" and not negated
            applies = applies and self._holds(criterion, argument) != negated
        return applies

    def _holds(self, criterion: Criterion, argument: str) -> bool:
        options = self.options
        match criterion:
            case "all":
                return True
            case "canonical" | "final":
                return options.final_host is not None
            case "exec":
                with about("Match exec"):
                    return system.run(options.expand_command(argument))
            case "localnetwork":
                return _is_on_network(argument)
            case "host":
                return _is_listed(options.host().lower(), argument.lower())
            case "originalhost":
                return _is_listed(options.original_host.lower(), argument.lower())
            case "user":
                return _is_listed(options.first(keywords.USER) or local_user(), argument)
            case "localuser":
                return _is_listed(local_user(), argument)
            case "tagged":
                return _is_listed(options.first(keywords.TAG), argument)
            case "command":
                return _is_listed(self._command, argument)
            case "sessiontype":
                return _is_listed(self._session_type(), argument)
            case "version":
                return _is_listed(VERSION, argument)

    def _session_type(self) -> str:
        """Return what `Match sessiontype` sees. Having no command is ssh's -N, which beats any SessionType line."""
        configured = "none" if self._command is None else self.options.first(keywords.SESSION_TYPE) or "default"
        if configured != "default":
            return configured
        return "exec" if self._command else "shell"


def _is_on_network(networks: str) -> bool:
    """Return whether this machine has an address in one of the networks of `Match localnetwork`."""
    try:
        interfaces = network.addresses_by_interface().values()
    except OSError as error:
        raise Invalid(f"Match localnetwork cannot list the interfaces: {error.strerror}. Try again.") from None
    # In ssh an address with a zone is on no network, so that `fe80::/10` does not match every machine.
    unzoned = [address for each in interfaces for address in each if not getattr(address, "scope_id", None)]
    return any(address in listed for listed in parse_networks(networks) for address in unzoned)


def _is_listed(subject: str | None, patterns: str) -> bool:
    """Return whether `subject` matches a list with commas. As in ssh, an empty subject matches only an empty list."""
    return matches(subject, patterns.split(",")) if subject else not patterns
