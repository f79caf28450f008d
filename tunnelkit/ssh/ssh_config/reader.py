"""The reader, which walks the ssh_config files and keeps the lines that apply to one host.

As in ssh, every line is checked, also in blocks and included files that do not apply.
"""

import os
from collections.abc import Iterator, Sequence

from tunnelkit.errors import SettingsError
from tunnelkit.model.account import home, local_user
from tunnelkit.model.patterns import matches
from tunnelkit.ssh.ssh_config import keywords, match, match_exec, network, system
from tunnelkit.ssh.ssh_config.host_options import HostOptions
from tunnelkit.ssh.ssh_config.syntax import MAX_BYTES, MAX_FILES, Invalid, about, at, parse_line, split_lines

MAX_DEPTH = 16
"""How deep `Include` may nest. It is ssh's limit, and it stops a file that includes itself."""

VERSION = "OpenSSH_10.5"
"""What `Match version` sees. It is the release of ssh whose rules the resolver follows."""


def read_flag(options: HostOptions, flag: str, text: str) -> None:
    """Add a line that was given on the command line with `flag`. Raises SettingsError."""
    with at(flag):
        if line := parse_line(text):
            keyword, value = keywords.parse(line, options["IgnoreUnknown"])
            if keyword in ("Host", "Match", "Include"):
                raise Invalid(f"{keyword} works only in a file. Put it in one, and give that with -F.")
            options.add(keyword, value, flag)


class ConfigReader:
    """One pass over the files, which adds the lines that apply to `options`. Bad input raises SettingsError.

    `command` is what `Match command` and `Match sessiontype` see.
    """

    def __init__(self, options: HostOptions, command: str | None) -> None:
        self._options = options
        self._command = command
        self._wants_final_pass = False
        self._files_included = self._bytes_read = 0

    def read(self, files: Sequence[system.ConfigFile]) -> bool:
        """Read the files in order, and return whether a `Match final` line asks for a second pass."""
        for file in files:
            self._read_file(file, applies=True, depth=0)
        return self._wants_final_pass

    def _read_file(self, file: system.ConfigFile, *, applies: bool, depth: int) -> None:
        """Read one file. `applies` is false if it is included from a block for other hosts."""
        options = self._options
        self._bytes_read += len(file.data)
        if self._bytes_read > MAX_BYTES:
            raise SettingsError(f"{file.path}: the ssh_config files come to over {MAX_BYTES >> 20} MiB. Trim them.")
        block_applies = applies
        for number, text in enumerate(split_lines(file.data, file.path), 1):
            if not text or text.startswith("#"):  # This is only a short cut: `parse_line` skips these lines too.
                continue
            with at(origin := f"{file.path}:{number}"):
                if (line := parse_line(text)) is None:
                    continue
                match keywords.parse(line, options["IgnoreUnknown"]):
                    case "Host", patterns:
                        block_applies = applies and matches(options.final_host or options.original_host, patterns)
                    case "Match", conditions:
                        block_applies = self._match(conditions, applies)
                    case "Include", patterns:
                        for pattern in patterns:
                            for included in self._included(pattern, file.is_system, depth):
                                self._read_file(included, applies=block_applies, depth=depth + 1)
                    case keyword, value if block_applies:
                        options.add(keyword, value, origin)

    def _included(self, pattern: str, in_system: bool, depth: int) -> Iterator[system.ConfigFile]:
        """Yield the files of one Include pattern. A relative one starts at /etc/ssh or ~/.ssh, as its own file does."""
        with about("Include"):
            path = self._options.expand_path(pattern)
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

    def _match(self, conditions: list[tuple[str, bool, str]], applies: bool) -> bool:
        """Return whether a `Match` block applies. Testing stops at the first failure, so a later `exec` is not run."""
        for criterion, negated, argument in conditions:
            self._wants_final_pass |= criterion == "final" and not negated
            applies = applies and self._holds(criterion, argument) != negated
        return applies

    def _holds(self, criterion: str, argument: str) -> bool:
        options = self._options
        match criterion:
            case "all" | "canonical" | "final":
                return criterion == "all" or options.final_host is not None
            case "exec":
                with about("Match exec"):
                    return match_exec.run(options.expand_command(argument))
            case "localnetwork":
                return _is_on_network(argument)
            case "host" | "originalhost":
                host = options.host() if criterion == "host" else options.original_host
                return matches(host.lower(), argument.lower().split(","))
        subject = {
            "user": options["User"] or local_user(),
            "localuser": local_user(),
            "tagged": options["Tag"],
            "command": self._command,
            "sessiontype": self._session_type(),
            "version": VERSION,
        }[criterion]
        # As in ssh, an empty subject matches only an empty list.
        return matches(subject, argument.split(",")) if subject else not argument

    def _session_type(self) -> str:
        """Return what `Match sessiontype` sees. Having no command is ssh's -N, which beats any SessionType line."""
        configured: str = "none" if self._command is None else self._options["SessionType"]
        if configured != "default":
            return configured
        return "exec" if self._command else "shell"


def _is_on_network(networks: str) -> bool:
    """Return whether this machine has an address in one of the networks of `Match localnetwork`."""
    try:
        addresses = [address for _, address in network.local_addresses()]
    except OSError as error:
        raise Invalid(f"Match localnetwork cannot list the interfaces: {error.strerror}. Try again.") from None
    # In ssh an address with a zone is on no network, so that `fe80::/10` does not match every machine.
    unzoned = [address for address in addresses if not getattr(address, "scope_id", None)]
    return any(address in listed for listed in match.networks(networks) for address in unzoned)
