"""User certificates: reading one, and joining it to the key that signs for it."""

import contextlib
import copy
import time
from dataclasses import dataclass

import asyncssh
from cryptography.hazmat.primitives.serialization import SSHCertificate, load_ssh_public_identity

from tunnelkit.ssh.trust.known_hosts import key_line


@dataclass(frozen=True)
class UserCertificate:
    """A certificate, and how a message names it."""

    label: str
    line: bytes
    parsed: asyncssh.SSHCertificate

    @property
    def key(self) -> bytes:
        """The public key that the certificate is for, in wire format."""
        return self.parsed.key.public_data

    def joined_to(self, pair: asyncssh.SSHKeyPair) -> asyncssh.SSHKeyPair:
        """Return a copy of `pair` that offers this certificate in place of its bare key."""
        certified = copy.copy(pair)
        certified.set_certificate(self.parsed)
        return certified


def read_certificate(label: str, data: bytes | OSError) -> UserCertificate | None:
    """Return the certificate in a file's content, or None if there is none or the file could not be read."""
    if isinstance(data, bytes):
        with contextlib.suppress(Exception):  # What a damaged one raises depends on its type.
            line = key_line(data)
            return UserCertificate(label, line, asyncssh.import_certificate(line))
    return None


def date_notes(label: str, line: bytes) -> list[str]:
    """Return a note if a certificate is not valid now. It is offered all the same, as the server's clock decides."""
    with contextlib.suppress(Exception):  # A kind of certificate that cryptography cannot read gets no note.
        certificate = load_ssh_public_identity(line)
        if isinstance(certificate, SSHCertificate):
            if certificate.valid_before <= time.time():
                return [f"The certificate {label} expired at {_date(certificate.valid_before)}. Renew it."]
            if certificate.valid_after > time.time():
                return [f"The certificate {label} is not valid until {_date(certificate.valid_after)}."]
    return []


def _date(seconds: int) -> str:
    return time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(seconds))
