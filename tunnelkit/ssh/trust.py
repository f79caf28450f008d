"""The one decision about a hop's host key: known, unknown, changed or revoked.

It is made for every connection, from the files as they are then, before any credential is sent. A new key is
recorded only after the handshake has proved that the host holds it.
"""

import base64
import errno
import hashlib
import logging
import shlex
from collections.abc import Sequence
from functools import partial

import asyncssh
from asyncssh.packet import SSHPacket

from tunnelkit.config.values import fingerprint, is_known_hosts_text
from tunnelkit.errors import ChangedHostKeyError, HostKeyError, RevokedHostKeyError, UnknownHostKeyError
from tunnelkit.offload import in_thread
from tunnelkit.ssh import algorithms, known_hosts
from tunnelkit.ssh.known_hosts import Record
from tunnelkit.ssh.revocation import RevocationList
from tunnelkit.ssh.route import Hop

log = logging.getLogger(__name__)

_MAX_WARNINGS = 10
_unsaved: dict[tuple[str | None, str], Record] = {}
"""Keys that were accepted but could not be written, by file and name. No other is accepted in this process."""


class CertificateRejected(HostKeyError):
    """The host's certificate is no good. Like ssh, the dialler then judges its plain key."""


class HostTrust:
    """What is known of one hop. With `record`, a pinned key is treated as one to write down."""

    def __init__(self, hop: Hop, record: bool = False) -> None:
        self.hop, self._record = hop, record
        config, given = hop.config, hop.settings.known_hosts
        self.host = (config.host_key_alias or config.hostname).lower()
        self.name = self.host if config.host_key_alias else self._with_port(self.host)
        self._ssh_files = (*config.user_known_hosts_files, *config.global_known_hosts_files)
        self._sources = self._ssh_files if given is None else given
        own_files = config.user_known_hosts_files if given is None else given
        self.file = next((source for source in own_files if not is_known_hosts_text(source)), None)

        self.approved: asyncssh.SSHKey | None = None
        """An unknown key that a person has said yes to."""
        self.shown: asyncssh.SSHKey | None = None
        """The key that the host showed last."""
        self.verdict = ""
        """Why it was accepted."""
        self._held: list[Record] = []
        self._proved: Record | None = None
        self._warned: set[str] = set()
        self._records: list[Record] = []
        self._scans: dict[str, tuple[object, list[Record]]] = {}
        self._revocations: RevocationList | None = None
        self._accepted: asyncssh.SSHKey | None = None
        self._last_type = ""
        self._is_new = False

    async def prepare(self, addresses: Sequence[str]) -> list[str]:
        """Read the files for a new connection. Returns the host key algorithms to offer, best first."""
        checked = addresses if self.hop.config.check_host_ip and not self.hop.config.host_key_alias else ()
        await in_thread(self._read, list(dict.fromkeys([self.name, self.host, *map(self._with_port, checked)])))
        self._accepted, self._is_new, self.shown = None, False, None

        # A certificate can only help if an authority is trusted, or hurt if one is revoked.
        certificates = any(record.marker for record in self._records) or self._revocations is not None
        certificates = certificates and not self._record and not self.hop.pins
        offer = [
            a for a in algorithms.host_key_algorithms(self.hop) if certificates or not algorithms.is_certificate(a)
        ]
        known = {self._last_type} if self.hop.pins else {r.key.get_algorithm() for r in self._for_host("")}
        if self._for_host("authority") and certificates:
            return sorted(offer, key=lambda a: (not algorithms.is_certificate(a), algorithms.key_type(a) not in known))
        return sorted(offer, key=lambda a: algorithms.key_type(a) not in known)

    def check_key(self, key: asyncssh.SSHKey, address: str) -> None:
        """Accept the host's plain key, or raise."""
        self.shown = key
        self._check_usable(key)
        if self._accepted is None:
            self.verdict = self._judge(key, address)
        elif key != self._accepted:
            raise ChangedHostKeyError(f"The {self.hop} changed its host key in mid-connection, to {describe(key)}.")
        self._accepted, self._last_type = key, key.get_algorithm()

    def check_certificate(self, authority: asyncssh.SSHKey, blob: bytes | None) -> None:
        """Accept the authority that signed the host's certificate, or raise. asyncssh checks the rest."""
        if blob is None:
            raise CertificateRejected("it cannot be inspected")
        certificate = asyncssh.import_certificate(SSHPacket(blob).get_string() + b" " + base64.b64encode(blob))
        self.shown = key = certificate.key
        self._check_usable(key)
        self._check_not_revoked(authority.public_data, f"certificate authority ({describe(authority)})")
        self._check_not_revoked(blob, "host certificate")
        if self.hop.pins:  # no authority can stand in for a pin
            return self.check_key(key, "")
        trusted = [record for record in self._for_host("authority") if record.key == authority]
        if not trusted:
            raise CertificateRejected(f"its authority {describe(authority)} is not trusted")
        self._accepted, self.verdict = key, f"certified by the authority at {trusted[0].where}"

    async def commit(self) -> None:
        """Record a new key. Call it once the handshake has proved the key, and before sending a credential."""
        key = self._accepted
        assert key is not None
        held, present = Record(self.name, "", key, "this process's memory"), []
        self._proved = held
        if not self._is_new:
            return
        self._is_new = False
        try:
            if self.file is None:
                raise OSError(0, "no known_hosts file is configured")
            present = await in_thread(known_hosts.append, self.file, self.name, key, self.hop.config.hash_known_hosts)
        except OSError as error:
            problem = f"Cannot record the host key of {self.hop} in {self.file or 'a file'}: {error.strerror}."
            if self._record:
                raise HostKeyError(f"{problem} Name a writable file with --known-hosts.") from None
            present = [_unsaved.setdefault((self.file, self.name), held)]
            if present[0] is held:
                log.warning("%s Holding %s for this process only.", problem, describe(key))
        if present:
            self.verdict = f"known from {present[0].where}"
        else:
            self.verdict = f"recorded in {self.file}"
            log.info("Recorded the host key of %s, %s, in %s.", self.hop, describe(key), self.file)
        if present and all(record.key != key for record in present):
            raise self._changed(key, present[0])
        self._held = [held]  # the file may be /dev/null, or be deleted: a reconnect must still see this key

    def _judge(self, key: asyncssh.SSHKey, address: str) -> str:
        hop, pins = self.hop, self.hop.pins
        if pins and fingerprint(key.public_data) not in pins:
            raise ChangedHostKeyError(
                f"The host key of {hop} is {describe(key)}, which does not match the pinned {' or '.join(pins)}.\n"
                "Someone may be intercepting the connection. If the key was replaced on purpose, update host_key."
            )
        if pins and not self._record:
            return "pinned"
        if hop.policy == "insecure" and not self._record:
            self._warn(f"The host key of {hop} is not checked (insecure): anyone on the path can pose as it.")
            return "not checked"

        by_address = [r for r in self._records if not r.marker and r.name == self._with_port(address) != self.name]
        own = [record for record in self._records if not record.marker and record.name == self.name]
        for records in (by_address, own):
            if records and all(record.key != key for record in records):
                raise self._changed(key, next((r for r in records if r.key.algorithm == key.algorithm), records[0]))
        for record in self._for_host(""):
            if record.key == key:
                return f"known from {record.where}"
        if self._proved and self._proved.key != key:  # it was known by a bare name, a certificate or a line now gone
            raise self._changed(key, self._proved)
        if pins or hop.policy == "accept-new" or key == self.approved:
            self._is_new = True
            return "new"
        files = [source for source in self._sources if not is_known_hosts_text(source)]
        command = hop.trust_command(fingerprint(key.public_data))
        if self.file is None:
            pin = ("" if hop.is_gateway else f"{hop.alias}=") + fingerprint(key.public_data)
            command = f"add --host-key {pin} (host_key in Python, TUNNELKIT_HOST_KEY in the environment)"
        raise UnknownHostKeyError(
            f"The {hop} is unknown: its host key, {describe(key)}, "
            f"is not in {self.file or next(iter(files), 'the known hosts')}.\n"
            f"Check that fingerprint with the host's owner, then trust it:\n  {command}"
        )

    def _changed(self, key: asyncssh.SSHKey, old: Record) -> ChangedHostKeyError:
        remedy = "update known_hosts, and open the tunnel again"
        if old.line:
            is_file = old.source in self._sources
            remedy = shlex.join(["ssh-keygen", "-f", old.source, "-R", old.name]) if is_file else "update known_hosts"
        return ChangedHostKeyError(
            f"The host key of {self.hop} has changed: it is now {describe(key)}, "
            f"but {old.where} has {describe(old.key)}.\n"
            f"Someone may be intercepting the connection. Only if the key was replaced on purpose:\n  {remedy}"
        )

    def _check_usable(self, key: asyncssh.SSHKey) -> None:
        self._check_not_revoked(key.public_data, f"host key ({describe(key)})")
        bits, required = getattr(key.pyca_key, "key_size", 0), self.hop.config.required_rsa_size
        if key.algorithm == b"ssh-rsa" and bits < required:
            raise HostKeyError(
                f"The RSA host key of {self.hop} has {bits} bits, and RequiredRSASize is {required}. "
                "Ask its owner for a stronger key."
            )

    def _check_not_revoked(self, blob: bytes, what: str) -> None:
        places = [r.where for r in self._records if r.marker == "revoked" and r.key.public_data == blob]
        if self._revocations and self._revocations.revokes(blob):
            places.append(self._revocations.path)
        if places:
            raise RevokedHostKeyError(
                f"The {what} of {self.hop} is revoked by {places[0]}.\n"
                "It may be stolen, so do not connect. Ask the host's owner for its new key."
            )

    def _for_host(self, marker: str) -> list[Record]:
        """The records for `[host]:port` or, as in ssh, those for the bare host if there are none."""
        records = [record for record in self._records if record.marker == marker]
        return [r for r in records if r.name == self.name] or [r for r in records if r.name == self.host]

    def _with_port(self, host: str) -> str:
        return host if self.hop.config.port == 22 else f"[{host}]:{self.hop.config.port}"

    def _read(self, names: list[str]) -> None:
        records = list(self._held)
        for source in dict.fromkeys((*self._sources, *self._ssh_files)):
            if is_known_hosts_text(source):
                label, data = (
                    "the known_hosts setting",
                    source.strip("\"'").replace("\\n", "\n").encode(errors="replace"),
                )
            else:
                try:
                    label, data = source, known_hosts.read(source)
                except OSError as error:
                    if error.errno == errno.EFBIG:  # ssh would read it, and it may revoke
                        raise HostKeyError(f"Cannot check host keys in {source}: {error.strerror}. Trim it.") from None
                    self._warn(f"Cannot read {source}: {error.strerror}.")
                    continue
            scan = hashlib.sha256(data).digest(), names  # a large hashed file is slow to search again
            before, found = self._scans.get(source, (None, []))
            if before != scan:
                found = known_hosts.find(data, label, names, partial(self._skipped, label))
                self._scans[source] = scan, found
            # Naming other known hosts narrows trust, so ssh's own files still revoke.
            records += (record for record in found if source in self._sources or record.marker == "revoked")
        path = self.hop.config.revoked_host_keys
        self._records, self._revocations = records, RevocationList(path) if path else None

    def _skipped(self, label: str, line: int, why: str) -> None:
        if len(self._warned) < _MAX_WARNINGS:
            self._warn(f"Skipping {label}:{line}: {why}.")

    def _warn(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            log.warning("%s", message)


def describe(key: asyncssh.SSHKey) -> str:
    return f"{key.get_algorithm()} {fingerprint(key.public_data)}"
