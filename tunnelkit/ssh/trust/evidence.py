"""What is on record about one hop's host key. It is gathered anew for every connection, from the files as they are."""

import base64
import errno
import hashlib
import logging
import os
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import asyncssh

from tunnelkit.config.values import is_known_hosts_text
from tunnelkit.errors import HostKeyError, TunnelError
from tunnelkit.runtime import files
from tunnelkit.ssh.chain import Hop
from tunnelkit.ssh.program import Program
from tunnelkit.ssh.trust import known_hosts, pin_types
from tunnelkit.ssh.trust.known_hosts import KnownKey, Marker
from tunnelkit.ssh.trust.revocation import RevocationList

log = logging.getLogger(__name__)

_MAX_WARNINGS = 10
"""How many bad lines one hop warns of. The wrong file would otherwise fill the log."""

_SSH_PORT = 22
_COMMAND_TIMEOUT = 30.0


class Lookup:
    """The names under which a hop's key is looked for, and the places to look in."""

    def __init__(self, hop: Hop) -> None:
        config = hop.config
        given = hop.settings.known_hosts
        self.hop = hop
        self.host = (config.host_key_alias or config.hostname).lower()
        self.name = self.host if config.host_key_alias else self.with_port(self.host)
        """The name that a new key is recorded under. Unlike `host`, it includes any port but 22."""
        self.ssh_files = (*config.user_known_hosts_files, *config.global_known_hosts_files)
        self.sources = self.ssh_files if given is None else given
        """The known hosts that are trusted. Each is a path, or the lines themselves."""
        own_files = config.user_known_hosts_files if given is None else given
        self.file = next((source for source in own_files if not is_known_hosts_text(source)), None)
        """The file in which a new key is recorded, if there is one."""
        is_off = config.strict_host_key_checking == "no" and hop.settings.host_key_policy is None and not hop.pins
        self.forgets = is_off and self.file in (None, os.devnull)
        """Whether the user has turned the check off in ssh's way, so that every link takes the key as new."""

    def with_port(self, host: str) -> str:
        """Return a host's name or address as known_hosts spells it for this hop's port."""
        port = self.hop.config.port
        return host if port == _SSH_PORT else f"[{host}]:{port}"


@dataclass(frozen=True)
class Evidence:
    """Everything that `judge` needs to know in order to accept or refuse one hop's key."""

    lookup: Lookup
    records: Sequence[KnownKey]
    revocations: RevocationList | None = None
    proved: KnownKey | None = None
    """The key that the host proved to this tunnel last time."""
    approved: asyncssh.SSHKey | None = None
    """An unknown key that a person has just said yes to."""
    recording: bool = False
    """Whether the key is to be written down, as by `tunnelkit trust`. A pin then only says which key that must be."""
    asked_about: asyncssh.SSHKey | None = None
    """The key that KnownHostsCommand was told of."""
    is_direct: bool = False
    """Whether the host is reached with no jump host and no ProxyCommand."""
    pinned_types: Collection[str] = ()
    """The types of the pinned keys, as far as they are known."""

    def named(self, name: str, marker: Marker = Marker.NONE) -> list[KnownKey]:
        """Return the records that have exactly this name and marker."""
        return [record for record in self.records if record.name == name and record.marker is marker]

    def for_host(self, marker: Marker = Marker.NONE) -> list[KnownKey]:
        """Return the records for `[host]:port` or, as in ssh, those for the bare host if there are none."""
        return self.named(self.lookup.name, marker) or self.named(self.lookup.host, marker)


class HostMemory:
    """What a tunnel remembers about one hop's host key from one dial to the next."""

    def __init__(self, hop: Hop) -> None:
        self.lookup = Lookup(hop)
        self.proved: KnownKey | None = None
        """The key that the host last proved that it holds."""
        self.recorded: KnownKey | None = None
        """A key that this tunnel took as new. Its file may be /dev/null, and a reconnect must still know it."""
        self.expected: asyncssh.SSHKey | None = None
        """The key that the host showed last, proved or not. KnownHostsCommand is asked about it."""
        self._warned: set[str] = set()
        self._scans: dict[str, tuple[object, list[KnownKey]]] = {}

    def gather(self, addresses: Sequence[str]) -> Evidence:
        """Read the files, and run any KnownHostsCommand. Blocks, and raises TunnelError if either fails.

        `addresses` are those that the host's name resolved to. There are none behind a jump host or a ProxyCommand.
        """
        lookup = self.lookup
        config = lookup.hop.config
        checked_addresses = addresses if config.check_host_ip and not config.host_key_alias else ()
        names = list(dict.fromkeys([lookup.name, lookup.host, *map(lookup.with_port, checked_addresses)]))
        records = [self.recorded] if self.recorded else []
        for source in dict.fromkeys((*lookup.sources, *lookup.ssh_files)):
            found = self._search(source, names)
            # Naming other known hosts narrows trust, so ssh's own files still revoke.
            records += (record for record in found if source in lookup.sources or record.marker is Marker.REVOKED)
        expected = self.expected
        found = self._from_command(names, expected)
        are_trusted = lookup.hop.settings.known_hosts is None
        records += (record for record in found if are_trusted or record.marker is Marker.REVOKED)
        return Evidence(
            lookup,
            records,
            RevocationList(config.revoked_host_keys) if config.revoked_host_keys else None,
            None if lookup.forgets else self.proved,
            asked_about=expected,
            is_direct=bool(addresses),
            pinned_types=_pinned_types(lookup.hop.pins, records),
        )

    def warn(self, message: str) -> None:
        """Log a warning, unless an earlier dial has logged the same one."""
        if message not in self._warned:
            self._warned.add(message)
            log.warning("%s", message)

    def _from_command(self, names: list[str], key: asyncssh.SSHKey | None) -> list[KnownKey]:
        lookup = self.lookup
        command = lookup.hop.config.known_hosts_command
        if command is None:
            return []
        shown = (key.get_algorithm(), base64.b64encode(key.public_data).decode(), key.get_fingerprint()) if key else ()
        records: list[KnownKey] = []
        for name in names:
            if name != lookup.host or not records:  # As in ssh, the bare host is only a fallback for `[host]:port`.
                reason = "ORDER" if not key else "HOSTNAME" if name in (lookup.name, lookup.host) else "ADDRESS"
                records += self._find(self._run(command.arguments(reason, name, *shown)), "KnownHostsCommand", [name])
        return records

    def _run(self, arguments: list[str]) -> bytes:
        """Run the KnownHostsCommand, and return what it prints."""
        try:
            program = Program(arguments)
            lines = program.finish(_COMMAND_TIMEOUT, known_hosts.MAX_FILE)
        except TimeoutError:
            raise self._command_failed(arguments[0], f"did not finish in {_COMMAND_TIMEOUT:g} s") from None
        except OSError as error:
            raise self._command_failed(arguments[0], f"cannot be run: {error.strerror}") from None
        if len(lines) > known_hosts.MAX_FILE:
            raise self._command_failed(arguments[0], f"printed more than {known_hosts.MAX_FILE >> 20} MiB")
        if status := program.process.returncode:
            said = program.said and f" and said: {program.said}"
            raise self._command_failed(arguments[0], f"exited with status {status}{said}")
        return lines

    def _command_failed(self, program: str, problem: str) -> TunnelError:
        # On a reconnect the failure is retried like any outage, because the directory behind the command may be down.
        kind = HostKeyError if self.proved is None else files.Unavailable
        return kind(f"The KnownHostsCommand of {self.lookup.hop}, {program}, {problem}.")

    def _search(self, source: str, names: list[str]) -> list[KnownKey]:
        """Return the records for `names` in one file, or in the lines that the `known_hosts` setting holds."""
        if is_known_hosts_text(source):
            label = "the known_hosts setting"
            data = source.strip("\"'").replace("\\n", "\n").encode(errors="replace")
        else:
            label = source
            try:
                data = known_hosts.read(source)
            except OSError as error:
                self._pass_over(source, error)
                return []
        scan = (hashlib.sha256(data).digest(), names)  # A large file is slow to search again.
        before, found = self._scans.get(source, (None, []))
        if before != scan:
            found = self._find(data, label, names)
            self._scans[source] = (scan, found)
        return found

    def _pass_over(self, path: str, error: OSError) -> None:
        """Warn that an unreadable file counts as empty, as it does in ssh. Raise instead if it may hold the key."""
        if error.errno == errno.EFBIG:  # ssh would read it, and it may revoke the key.
            raise HostKeyError(f"Cannot check host keys in {path}: {error.strerror}. Trim it.") from None
        _, had_records = self._scans.get(path, (None, []))
        if files.is_passing(error) or had_records:
            raise files.Unavailable(f"Cannot read {path}", error) from None
        self.warn(f"Cannot read {path}: {error.strerror}.")

    def _find(self, data: bytes, label: str, names: list[str]) -> list[KnownKey]:
        def skipped(line: int, why: str) -> None:
            if len(self._warned) < _MAX_WARNINGS:
                self.warn(f"Skipping {label}:{line}: {why}.")

        return known_hosts.find(data, label, names, skipped)


def _pinned_types(pins: Sequence[str], records: Sequence[KnownKey]) -> set[str]:
    """Return the types of the pinned keys, from the records that have those keys or else from earlier dials."""
    if not pins:
        return set()
    on_record = {record.key.get_algorithm() for record in records if record.key.get_fingerprint() in pins}
    return on_record or pin_types.recall(pins)
