"""ssh_config's RevokedHostKeys: a list of public keys, or a binary KRL. An unreadable list refuses every host."""

import base64
import contextlib
import os
import subprocess

from asyncssh.public_key import get_certificate_algs, get_public_key_algs

from tunnelkit.errors import HostKeyError, TunnelError
from tunnelkit.runtime import files
from tunnelkit.ssh.program import Program
from tunnelkit.ssh.trust import known_hosts

_KRL_MAGIC = b"SSHKRL\n\0"
_KEYGEN_TIMEOUT = 5.0


class RevocationList:
    """A RevokedHostKeys file. The constructor reads it, so it blocks, and raises TunnelError if it cannot."""

    def __init__(self, path: str) -> None:
        self.path = path
        try:
            os.stat(path)  # Unlike known_hosts, this file must exist.
            data = known_hosts.read(path)
        except OSError as error:
            raise self._unusable(str(error.strerror), error) from None
        self.is_krl = data.startswith(_KRL_MAGIC)
        self.keys = frozenset(() if self.is_krl else (self._key(*line) for line in known_hosts.lines(data)))
        """The keys of a plain list, in wire format. For a KRL there are none: use `krl_revokes`."""

    def krl_revokes(self, blob: bytes) -> bool:
        """Return whether a key or certificate, in wire format, is in the KRL. Blocks, because it runs ssh-keygen."""
        line = known_hosts.public_line(blob) + b"\n"
        try:
            program = Program(["ssh-keygen", "-Q", "-f", self.path, "/dev/stdin"], stdin=subprocess.PIPE)
            answer = program.finish(_KEYGEN_TIMEOUT, known_hosts.MAX_LINE, line)
        except TimeoutError:
            raise files.Unavailable(f"ssh-keygen took over {_KEYGEN_TIMEOUT:g} s to read {self.path}.") from None
        except OSError as error:
            raise self._unusable("it is a KRL, which takes OpenSSH's ssh-keygen to read", error) from None
        if program.process.returncode and b"REVOKED" not in answer:
            raise self._unusable("ssh-keygen cannot read it")
        return program.process.returncode != 0

    def _key(self, number: int, line: bytes) -> bytes:
        try:
            return known_hosts.public_key(line).public_data
        except ValueError:
            if blob := _of_unknown_type(line):
                return blob
            raise self._unusable(f"line {number} is not a public key") from None

    def _unusable(self, why: str, error: OSError | None = None) -> TunnelError:
        if error is not None and files.is_passing(error):
            return files.Unavailable(f"Cannot read {self.path}", error)
        return HostKeyError(f"Cannot check host keys against RevokedHostKeys {self.path}: {why}. Repair or unset it.")


def _of_unknown_type(line: bytes) -> bytes | None:
    """Return the line's key if it is well-formed but of a type that we lack. No host can show us such a key."""
    with contextlib.suppress(ValueError):
        kind, encoded = known_hosts.key_line(line).split()
        blob = base64.b64decode(encoded)
        if known_hosts.wire_type(blob) == kind and kind not in (*get_public_key_algs(), *get_certificate_algs()):
            return blob
    return None
