"""The decision on a host's key: it is known, unknown, changed or revoked. This module does no I/O."""

import contextlib
import ipaddress
import shlex
from dataclasses import dataclass
from enum import Enum

import asyncssh

from tunnelkit.config.values import is_known_hosts_text
from tunnelkit.errors import ChangedHostKeyError, HostKeyError, RevokedHostKeyError, UnknownHostKeyError
from tunnelkit.ssh.chain import Hop
from tunnelkit.ssh.trust.evidence import Evidence, Lookup
from tunnelkit.ssh.trust.known_hosts import KnownKey, Marker


class CertificateRejected(HostKeyError):
    """The host's certificate cannot be accepted. As in ssh, the host is then asked for its plain key."""


class PinMismatch(ChangedHostKeyError):
    """The host showed a key that is not pinned. Another of its keys may be."""


class NotAskedAbout(HostKeyError):
    """KnownHostsCommand takes the key as an argument, and has not been run for this one. Another try will do that."""


@dataclass(frozen=True)
class Certificate:
    """A host certificate in wire format, and the key that signed it. asyncssh checks its names and dates."""

    blob: bytes
    authority: asyncssh.SSHKey


@dataclass(frozen=True)
class Shown:
    """What a host showed in the handshake, and from which address."""

    key: asyncssh.SSHKey
    address: str
    certificate: Certificate | None = None

    def parts(self) -> dict[str, bytes]:
        """Return each thing that can be revoked, in wire format, under the words that a message calls it by."""
        parts = {f"host key ({describe(self.key)})": self.key.public_data}
        if self.certificate is not None:
            authority = self.certificate.authority
            parts[f"certificate authority ({describe(authority)})"] = authority.public_data
            parts["host certificate"] = self.certificate.blob
        return parts


class Basis(Enum):
    """Why a key was accepted. Each value is the wording that `doctor` and the log show."""

    PINNED = "pinned"
    NOT_CHECKED = "not checked"
    LOCAL = "not checked, by NoHostAuthenticationForLocalhost"
    KNOWN = "known from"
    CERTIFIED = "certified by the authority at"
    NEW = "new"
    RECORDED = "recorded in"


@dataclass(frozen=True)
class Verdict:
    """The acceptance of a key, with the file and line that vouch for it. A refusal is raised as a HostKeyError."""

    basis: Basis
    where: str = ""

    def __str__(self) -> str:
        return f"{self.basis.value} {self.where}".strip()


def judge(shown: Shown, evidence: Evidence) -> Verdict:
    """Accept a key or certificate, or raise HostKeyError. Revocations come first, then pins, then all else."""
    hop = evidence.lookup.hop
    _check_not_revoked(shown, evidence)
    _check_strength(shown.key, hop)
    command = hop.config.known_hosts_command
    if command is not None and command.depends_on_key and shown.key != evidence.asked_about:
        raise NotAskedAbout(f"The {hop} shows another host key at each try, so KnownHostsCommand cannot vouch for it.")
    if hop.pins and shown.key.get_fingerprint() not in hop.pins:
        raise PinMismatch(
            f"The host key of {hop} is {describe(shown.key)}, "
            f"which does not match the pinned {' or '.join(hop.pins)}.\n"
            "Someone may be intercepting the connection. If the key was replaced on purpose, update host_key."
        )
    if hop.pins and not evidence.recording:
        return Verdict(Basis.PINNED)
    if _is_exempt_as_local(shown, evidence):
        return Verdict(Basis.LOCAL)
    if shown.certificate is not None:
        return _judge_certificate(shown, shown.certificate.authority, evidence)
    if hop.policy == "insecure" and not evidence.recording:
        return Verdict(Basis.NOT_CHECKED)
    return _judge_key(shown, evidence)


def known_without_certificate(shown: Shown, evidence: Evidence) -> Verdict | None:
    """Return the verdict on the key inside a certificate, or None unless that key is itself on record."""
    with contextlib.suppress(HostKeyError):
        if (verdict := _judge_key(shown, evidence)).basis is Basis.KNOWN:
            return verdict
    return None


def describe(key: asyncssh.SSHKey) -> str:
    """Return a key's type and fingerprint, as messages show them."""
    return f"{key.get_algorithm()} {key.get_fingerprint()}"


def revoked(hop: Hop, what: str, where: str) -> RevokedHostKeyError:
    """Return the error for a revocation at `where`. `what` is one of the names in `Shown.parts`."""
    return RevokedHostKeyError(
        f"The {what} of {hop} is revoked by {where}.\n"
        "It may be stolen, so do not connect. Ask the host's owner for its new key."
    )


def changed(lookup: Lookup, key: asyncssh.SSHKey, old: KnownKey) -> ChangedHostKeyError:
    """Return the error for a host that shows `key` where `old` is on record, with the way to remove `old`."""
    if not old.line:
        remedy = "update known_hosts, and open the tunnel again"
    elif old.source in lookup.sources:
        remedy = shlex.join(["ssh-keygen", "-f", old.source, "-R", old.name])
    else:
        remedy = "update known_hosts"
    return ChangedHostKeyError(
        f"The host key of {lookup.hop} has changed: it is now {describe(key)}, "
        f"but {old.where} has {describe(old.key)}.\n"
        f"Someone may be intercepting the connection. Only if the key was replaced on purpose:\n  {remedy}"
    )


def _check_not_revoked(shown: Shown, evidence: Evidence) -> None:
    hop = evidence.lookup.hop
    for what, blob in shown.parts().items():
        for record in evidence.records:
            if record.marker is Marker.REVOKED and record.key.public_data == blob:
                raise revoked(hop, what, record.where)
        if evidence.revocations is not None and blob in evidence.revocations.keys:
            raise revoked(hop, what, evidence.revocations.path)


def _check_strength(key: asyncssh.SSHKey, hop: Hop) -> None:
    bits = getattr(key.pyca_key, "key_size", 0)
    required = hop.config.required_rsa_size
    if key.algorithm == b"ssh-rsa" and bits < required:
        raise HostKeyError(
            f"The RSA host key of {hop} has {bits} bits, and RequiredRSASize is {required}. "
            "Ask its owner for a stronger key."
        )


def _is_exempt_as_local(shown: Shown, evidence: Evidence) -> bool:
    hop = evidence.lookup.hop
    if not hop.config.no_host_authentication_for_localhost or hop.config.host_key_alias:
        return False
    if evidence.recording or hop.settings.host_key_policy == "strict":
        return False
    return evidence.is_direct and ipaddress.ip_address(shown.address).is_loopback


def _judge_certificate(shown: Shown, authority: asyncssh.SSHKey, evidence: Evidence) -> Verdict:
    for record in evidence.for_host(Marker.AUTHORITY):
        if record.key == authority:
            return Verdict(Basis.CERTIFIED, record.where)
    if verdict := known_without_certificate(shown, evidence):
        return verdict
    raise CertificateRejected(f"its authority {describe(authority)} is not trusted")


def _judge_key(shown: Shown, evidence: Evidence) -> Verdict:
    key = shown.key
    lookup = evidence.lookup
    for name in (lookup.with_port(shown.address), lookup.name):
        records = evidence.named(name)
        if records and all(record.key != key for record in records):
            same_type = [record for record in records if record.key.algorithm == key.algorithm]
            raise changed(lookup, key, (same_type or records)[0])
    for record in evidence.for_host():
        if record.key == key:
            return Verdict(Basis.KNOWN, record.where)
    # The last link may have known the host by a bare name, by a certificate, or by a line that has since gone.
    if evidence.proved is not None and evidence.proved.key != key:
        raise changed(lookup, key, evidence.proved)
    if lookup.hop.pins or lookup.hop.policy == "accept-new" or key == evidence.approved:
        return Verdict(Basis.NEW)
    raise _unknown(lookup, key)


def _unknown(lookup: Lookup, key: asyncssh.SSHKey) -> UnknownHostKeyError:
    hop = lookup.hop
    if lookup.file is not None:
        place = lookup.file
        remedy = hop.trust_command(key.get_fingerprint())
    else:
        place = next((source for source in lookup.sources if not is_known_hosts_text(source)), "the known hosts")
        pin = ("" if hop.is_gateway else f"{hop.alias}=") + key.get_fingerprint()
        remedy = f"add --host-key {pin} (host_key in Python, TUNNELKIT_HOST_KEY in the environment)"
    dns = " DNS does not vouch for keys here, whatever VerifyHostKeyDNS says." if hop.config.verify_host_key_dns else ""
    return UnknownHostKeyError(
        f"The {hop} is unknown: its host key, {describe(key)}, is not in {place}.{dns}\n"
        f"Check that fingerprint with the host's owner, then trust it:\n  {remedy}"
    )
