"""Finding keys where sshtunnel does: in `ssh_pkey`, in the agent, and in folders.

Files are read when the forwarder is made, so a program may delete a temporary key file before it calls `start()`.
"""

import base64
import hashlib
import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization

from tunnelkit import sshtunnel
from tunnelkit.sshtunnel.agent import KeyObject, key_type, list_agent

FilePath = str | os.PathLike[str]

_FILE_NAMES = ("id_rsa", "id_ecdsa", "id_ed25519")
"""What to look for in a folder, in sshtunnel's order."""

_TYPE_PREFIXES = {"RSAKey": "ssh-rsa", "ECDSAKey": "ecdsa-", "Ed25519Key": "ssh-ed25519"}
"""How the type of a key starts, for each of paramiko's classes."""


class UnusableKey(Exception):
    """Why a key cannot be used. The message never quotes the key."""


@dataclass(frozen=True)
class Key:
    """A key that this package found. It has the members with which programs identify a paramiko key."""

    public: bytes
    """In wire format."""
    private: bytes | None = field(default=None, compare=False)
    """Unencrypted PEM, or None if the agent holds it."""

    def __repr__(self) -> str:
        return f"<{self.get_name()} key {self.get_fingerprint().hex()}>"

    def asbytes(self) -> bytes:
        return self.public

    def get_name(self) -> str:
        return key_type(self.public)

    def get_base64(self) -> str:
        return base64.b64encode(self.public).decode()

    def get_fingerprint(self) -> bytes:
        """The MD5 digest of the public key, as in paramiko. It only labels the key."""
        return hashlib.md5(self.public, usedforsecurity=False).digest()

    def is_of(self, key_class: type) -> bool:
        """Whether a paramiko class, such as `RSAKey`, is the one for this type of key."""
        prefixes = (_TYPE_PREFIXES.get(base.__name__) for base in key_class.__mro__)
        return any(prefix and self.get_name().startswith(prefix) for prefix in prefixes)


def public_line(blob: bytes) -> str:
    """A public key in wire format, written as in a `.pub` file."""
    return f"{key_type(blob)} {base64.b64encode(blob).decode()}"


def pin(host_key: object) -> str | None:
    """tunnelkit's `host_key` setting for a value of `ssh_host_key`. Raises ValueError."""
    if host_key is None or isinstance(host_key, str):
        return host_key
    if isinstance(host_key, Key | KeyObject):
        return public_line(host_key.asbytes())
    raise ValueError(
        f"ssh_host_key must be a paramiko key, a public key's text or SHA256:…, not {type(host_key).__name__}."
    )


def given_key(value: object, passphrase: str | bytes | None) -> Key | KeyObject:
    """The key that `ssh_pkey` stands for: an object, a path, or the key's text. Raises UnusableKey."""
    if isinstance(value, Key | KeyObject):
        return value
    if isinstance(value, str) and "PRIVATE KEY-----" in value:
        return _parse(value.encode(), passphrase)
    if isinstance(value, str | os.PathLike):
        try:
            return read_key(value, passphrase)
        except OSError as error:  # the path is left out, as it may be a secret in the wrong argument
            raise UnusableKey(f"its file cannot be read ({error.strerror})") from None
    raise UnusableKey(f"it must be a path or a paramiko key, not {type(value).__name__}")


def read_key(path: FilePath, passphrase: str | bytes | None = None) -> Key:
    """Read a private key's file. Raises OSError or UnusableKey."""
    return _parse(Path(os.path.expanduser(path)).read_bytes(), passphrase)


def agent_keys() -> list[Key]:
    return [Key(blob) for blob in list_agent()]


def folder_keys(folders: Sequence[FilePath] | None, logger: logging.Logger | None) -> list[Key]:
    """The unencrypted keys that have ssh's usual names in these folders. None stands for the default folder."""
    if folders is None:
        folders = [sshtunnel.DEFAULT_SSH_DIRECTORY]
    keys = []
    for folder in folders:
        for name in _FILE_NAMES:
            path = os.path.join(folder, name)
            try:
                keys.append(read_key(path))
            except FileNotFoundError:
                continue
            except (OSError, UnusableKey) as problem:
                if logger:
                    logger.warning("Passing over the key %s: %s.", path, problem)
    return keys


def _parse(data: bytes, passphrase: str | bytes | None) -> Key:
    is_openssh = b"BEGIN OPENSSH PRIVATE KEY" in data
    load = serialization.load_ssh_private_key if is_openssh else serialization.load_pem_private_key
    secret = passphrase.encode(errors="surrogateescape") if isinstance(passphrase, str) else passphrase
    # The first try has no passphrase, because giving one for a key that is not encrypted is an error.
    for password in (None, secret) if secret else (None,):
        try:
            key = load(data, password)
            line = key.public_key().public_bytes(serialization.Encoding.OpenSSH, serialization.PublicFormat.OpenSSH)
        except (ValueError, TypeError, UnsupportedAlgorithm):
            continue
        pem = key.private_bytes(
            serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        )
        return Key(base64.b64decode(line.split()[1]), pem)
    raise UnusableKey("its passphrase is missing or wrong, or it is not an RSA, ECDSA or Ed25519 private key")
