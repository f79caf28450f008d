"""ssh_config's RevokedHostKeys: a list of public keys, or a binary KRL. A list that cannot be read refuses all."""

import base64
import subprocess

from tunnelkit.config.secrets import public_environ
from tunnelkit.errors import HostKeyError
from tunnelkit.ssh import known_hosts


class RevocationList:
    def __init__(self, path: str) -> None:
        """Blocks: it reads the file."""
        self.path = path
        self._keys: set[bytes] = set()
        try:
            open(path, "rb").close()  # unlike known_hosts, this file must exist
            data = known_hosts.read(path)
        except OSError as error:
            raise self._unusable(str(error.strerror)) from None
        self._is_krl = data.startswith(b"SSHKRL\n\0")
        for number, line in () if self._is_krl else known_hosts.lines(data):
            try:
                self._keys.add(known_hosts.public_key(line).public_data)
            except ValueError:
                raise self._unusable(f"line {number} is not a public key") from None

    def revokes(self, blob: bytes) -> bool:
        """Whether a key or certificate, in wire format, is on the list."""
        if not self._is_krl:
            return blob in self._keys
        line = blob[4 : 4 + int.from_bytes(blob[:4])] + b" " + base64.b64encode(blob) + b"\n"
        command = ["ssh-keygen", "-Q", "-f", self.path, "/dev/stdin"]
        try:
            done = subprocess.run(command, input=line, capture_output=True, timeout=5, env=public_environ())
        except (OSError, subprocess.TimeoutExpired):
            raise self._unusable("it is a KRL, which takes OpenSSH's ssh-keygen to read") from None
        if done.returncode and b"REVOKED" not in done.stdout:
            raise self._unusable("ssh-keygen cannot read it")
        return done.returncode != 0

    def _unusable(self, why: str) -> HostKeyError:
        return HostKeyError(f"Cannot check host keys against RevokedHostKeys {self.path}: {why}. Repair or unset it.")
