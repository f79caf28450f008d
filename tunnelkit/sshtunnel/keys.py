"""Finding keys where sshtunnel does: in `ssh_pkey`, in the agent, and in folders.

Files are read when the forwarder is made, so a program may delete a temporary key file before it calls `start()`.
"""

import base64
import hashlib
import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

from tunnelkit import sshtunnel
from tunnelkit.model.secrets import is_key_text
from tunnelkit.runtime import files, loops
from tunnelkit.runtime.threads import DaemonThreads
from tunnelkit.ssh.login import keyring, keytext
from tunnelkit.ssh.login.keytext import BadKey
from tunnelkit.ssh.supplies import Signer, SuppliedKey
from tunnelkit.ssh.trust.known_hosts import public_line, wire_type

FilePath = str | os.PathLike[str]
"""A file's or a folder's path, as sshtunnel's arguments take it."""

_FILE_NAMES = ("id_rsa", "id_ecdsa", "id_ed25519")
"""The files to look for in a folder, in sshtunnel's order."""

_TYPE_PREFIXES = {"RSAKey": "ssh-rsa", "ECDSAKey": "ecdsa-", "Ed25519Key": "ssh-ed25519"}
"""How the type of a key starts, for each of paramiko's classes."""


class _Message(Protocol):
    def asbytes(self) -> bytes: ...


@runtime_checkable
class KeyObject(_Message, Protocol):
    """The part of paramiko's `PKey` that is used here. `asbytes` gives its public half."""

    def sign_ssh_data(self, data: bytes, algorithm: str | None = None) -> _Message | bytes: ...


@dataclass(frozen=True)
class Key:
    """A key that this package found. It has the members with which programs identify a paramiko key."""

    public: bytes
    """The public key or certificate, in wire format."""
    private: bytes | None = None
    """The private key as unencrypted PEM, or None if the agent holds it."""

    def __repr__(self) -> str:
        return f"<{self.get_name()} key {self.get_fingerprint().hex()}>"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Key | KeyObject) and other.asbytes() == self.public

    def __hash__(self) -> int:
        return hash(self.public)

    def asbytes(self) -> bytes:
        """Return the public key in wire format."""
        return self.public

    def get_name(self) -> str:
        """Return the key's type, such as `ssh-ed25519`."""
        return wire_type(self.public).decode("ascii", "replace")

    def get_base64(self) -> str:
        """Return the public key as authorized_keys spells it after the type."""
        return base64.b64encode(self.public).decode()

    def get_fingerprint(self) -> bytes:
        """Return the MD5 digest of the public key, as in paramiko. It only labels the key."""
        return hashlib.md5(self.public, usedforsecurity=False).digest()

    def is_of(self, key_class: type) -> bool:
        """Whether a paramiko class, such as `RSAKey`, is the one for this type of key."""
        prefixes = (_TYPE_PREFIXES.get(base.__name__) for base in key_class.__mro__)
        return any(prefix and self.get_name().startswith(prefix) for prefix in prefixes)


def supplied(key: Key | KeyObject) -> SuppliedKey:
    """Return a key as tunnelkit's login takes it.

    A paramiko object is asked to sign, because it cannot always give up its private half: an Ed25519 key has no public
    way to, and an agent's or a smart card's key does not have it.
    """
    if isinstance(key, Key):
        return key.private or public_line(key.public)

    def sign(data: bytes, algorithm: str | None) -> bytes:
        signature = key.sign_ssh_data(data, algorithm)
        return signature if isinstance(signature, bytes) else signature.asbytes()

    # `load_certificate` sets `public_blob`, and an AgentKey keeps its key or certificate in `blob`.
    certificate = getattr(key, "public_blob", None)
    return Signer(bytes(certificate.key_blob) if certificate else getattr(key, "blob", None) or key.asbytes(), sign)


def pin(host_key: object) -> str | None:
    """Return tunnelkit's `host_key` setting for a value of `ssh_host_key`. Raises ValueError."""
    if host_key is None or isinstance(host_key, str):
        return host_key
    if isinstance(host_key, Key | KeyObject):
        return public_line(host_key.asbytes()).decode()
    raise ValueError(
        f"ssh_host_key must be a paramiko key, a public key's text or SHA256:…, not {type(host_key).__name__}."
    )


def given_key(value: object, passphrase: str | bytes | None) -> Key | KeyObject:
    """Return the key that `ssh_pkey` stands for: an object, a path, or the key's text. Raises BadKey."""
    if isinstance(value, Key | KeyObject):
        return value
    if not isinstance(value, str | os.PathLike):
        raise BadKey(f"must be a path or a paramiko key, not {type(value).__name__}")
    if isinstance(value, str) and is_key_text(value):
        return _parse(value.encode(errors="replace"), passphrase)
    try:
        return read_key(value, passphrase)
    except OSError as error:  # The path is left out, as it may be a secret that was given as the wrong argument.
        raise BadKey(f"names a file that cannot be read ({error.strerror})") from None


def read_key(path: FilePath, passphrase: str | bytes | None = None) -> Key:
    """Read a private key's file. Raises OSError or BadKey."""
    return _parse(files.read(os.path.expanduser(path), keytext.MAX_KEY), passphrase)


def agent_keys() -> list[Key]:
    """Return the keys in the user's agent. Without an agent that answers, there are none."""
    path = os.environ.get("SSH_AUTH_SOCK")
    if not path:
        return []
    # The agent is asked in another thread, because the caller's own may be running an event loop.
    listed = DaemonThreads().submit(loops.run, keyring.agent_keys(path)).result()
    return [Key(public) for public in listed or ()]


def folder_keys(folders: Sequence[FilePath] | None, logger: logging.Logger | None) -> list[Key]:
    """Return the unencrypted keys with ssh's usual names in these folders. None stands for the default folder."""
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
            except (OSError, BadKey) as problem:
                if logger:
                    logger.warning(
                        "Passing over the key %s, which %s.",
                        path,
                        problem if isinstance(problem, BadKey) else "cannot be read",
                    )
    return keys


def secret_text(secret: str | bytes | None) -> str | None:
    """Return a password or passphrase as tunnelkit's settings take it. Bytes that are not UTF-8 survive."""
    return secret.decode(errors="surrogateescape") if isinstance(secret, bytes) else secret


def _parse(data: bytes, passphrase: str | bytes | None) -> Key:
    pem = keytext.normalise(data)
    try:
        key = keyring.import_key(pem, secret_text(passphrase) or None)
    except BadKey:
        if keytext.is_encrypted(pem):  # tunnelkit's own message names settings that the drop-in does not have.
            raise BadKey("is encrypted, and its passphrase is missing or wrong") from None
        raise
    return Key(key.public_data, key.export_private_key("pkcs8-pem"))
