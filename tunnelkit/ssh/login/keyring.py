"""Where keys come from: files, text and agents.

Files are read again for every dial, so that a replaced key or a renewed certificate is picked up. A key is decrypted
only once.
"""

import contextlib
import hashlib
import os
import sys
import time
from collections.abc import Awaitable, Callable
from typing import Any, cast

import anyio
import asyncssh

from tunnelkit.runtime import files, windows
from tunnelkit.runtime.threads import in_thread
from tunnelkit.ssh.login import keytext
from tunnelkit.ssh.login.keytext import BadKey

AGENT_TIMEOUT = 2.0
"""An agent that has not listed its keys in so many seconds is hung, or is asking its owner."""

_MAX_CACHED = 64


class Locked(BadKey):
    """The key is encrypted, and nobody gave a passphrase."""


class Keyring:
    """Keeps the keys that a tunnel has decrypted, so that a reconnect asks for no passphrase."""

    def __init__(self) -> None:
        self.pins: dict[bytes, str | None] = {}
        """The PIN that each token has accepted, by its serial number, or None once it has rejected one."""
        self._decrypted: dict[bytes, asyncssh.SSHKey] = {}

    async def decrypt(self, pem: bytes, passphrase: str | None) -> asyncssh.SSHKey:
        """Return the key in `pem`. Raises BadKey."""
        key = self._decrypted.get(pem) or await in_thread(import_key, pem, passphrase)
        if len(self._decrypted) >= _MAX_CACHED:
            self._decrypted.clear()
        self._decrypted[pem] = key
        return key


class KeyReads:
    """Reads files and agents for one dial, and can tell later whether they have changed. It keeps no secret."""

    def __init__(self) -> None:
        self._files: dict[str, bytes | None] = {}
        """The digest of each file, or None if it could not be read."""
        self._agents: dict[str, set[bytes] | float | None] = {}
        """The keys that each agent listed.

        A slow agent may prompt its owner whenever it is asked, so for one of those this holds the time at which its
        socket was made. Only a new socket then counts as a change.
        """
        self._watches: list[Callable[[], bool]] = []

    def watch(self, has_changed: Callable[[], bool]) -> None:
        """Add a blocking test for a new credential of another kind, such as a ticket."""
        self._watches.append(has_changed)

    async def file(self, path: str) -> bytes | OSError:
        """Return the content, or why there is none. Raises Unavailable if that is no fault of the file's."""
        data = await in_thread(_read, path)
        self._files[path] = _digest(data)
        return data

    async def agent(
        self, path: str, list_keys: Callable[[], Awaitable[list[asyncssh.SSHKeyPair]]]
    ) -> list[asyncssh.SSHKeyPair] | None:
        """Return what `list_keys` gets from the agent at `path`, or None if that is dead. Raises Unavailable."""
        self._agents[path] = _made_at(path)
        started = time.monotonic()
        try:
            pairs = await list_keys()
        except (OSError, ValueError):
            _read(os.devnull)  # asyncssh does not say why it failed. This raises if we are out of descriptors.
            pairs = None
        if time.monotonic() - started < AGENT_TIMEOUT:
            self._agents[path] = {pair.public_data for pair in pairs or ()}
        return pairs

    async def have_changed(self) -> bool:
        """Return whether a key or a certificate differs from what was read, or a new credential has turned up."""
        if any([await in_thread(has_changed) for has_changed in self._watches]):
            return True
        with contextlib.suppress(files.Unavailable):
            for path, digest in list(self._files.items()):
                if _digest(await in_thread(_read, path)) != digest:
                    return True
        return any([await self._has_new_key(path) for path in list(self._agents)])

    async def _has_new_key(self, path: str) -> bool:
        known = self._agents[path]
        if not isinstance(known, set):
            return _made_at(path) != known
        keys = await agent_keys(path)
        if keys is None:
            self._agents[path] = _made_at(path)
        return not known.issuperset(keys or ())


def agent_at(path: str) -> Any:
    """Return what asyncssh takes as the address of the agent at `path`."""
    return windows.AgentPipe(path) if sys.platform == "win32" else path


async def agent_keys(path: str) -> list[bytes] | None:
    """Return an agent's public keys and certificates in wire format, or None if it is slow. A dead agent has none."""
    with contextlib.closing(asyncssh.SSHAgentClient(agent_at(path))) as agent, anyio.move_on_after(AGENT_TIMEOUT):
        try:
            return [pair.public_data for pair in await agent.get_keys()]
        except (OSError, ValueError):
            return []
    return None


def import_key(pem: bytes, passphrase: str | None) -> asyncssh.SSHKey:
    """Return the private key in `pem`, or raise BadKey. This blocks, as decrypting is slow by design."""
    if (keytext.public_half(pem) or b"")[4:7] == b"sk-":
        raise BadKey("is a hardware key, which works only through the agent. Add it with ssh-add")
    key = _try_import(pem, None)
    if key is None and not keytext.is_encrypted(pem):
        raise BadKey("is damaged, or of a type that is not supported. Use an RSA, ECDSA or Ed25519 key")
    if key is None and passphrase is None:
        raise Locked(
            "is encrypted, and no passphrase was given. "
            "Set TUNNELKIT_KEY_PASSPHRASE (key_passphrase in Python), or ssh-add it"
        )
    key = key or _try_import(pem, passphrase)
    if key is None:
        raise BadKey("could not be decrypted: the passphrase is wrong. Check key_passphrase")
    if key.algorithm == b"ssh-dss":
        raise BadKey("is a DSA key, which is too weak to be offered. Make a new one with ssh-keygen")
    return key


def as_secret(secret: str) -> str:
    """Return a password or passphrase as bytes, typed as the text that asyncssh declares. It accepts both.

    asyncssh would fail to encode text that is not valid UTF-8, and the exception would hold the secret.
    """
    try:
        return cast(str, secret.encode("utf-8", "surrogateescape"))
    except UnicodeError:
        return cast(str, secret.encode("utf-8", "replace"))


def _try_import(pem: bytes, passphrase: str | None) -> asyncssh.SSHKey | None:
    with contextlib.suppress(Exception):  # What a damaged key raises depends on its type, and may quote it.
        return asyncssh.import_private_key(pem, None if passphrase is None else as_secret(passphrase))
    return None


def _read(path: str) -> bytes | OSError:
    try:
        return files.read(path, keytext.MAX_KEY)
    except OSError as error:
        if files.is_passing(error):
            raise files.Unavailable(f"Cannot read {path}", error) from None
        return error


def _digest(data: bytes | OSError) -> bytes | None:
    return hashlib.sha256(data).digest() if isinstance(data, bytes) else None


def _made_at(path: str) -> float | None:
    with contextlib.suppress(OSError):  # On Windows, looking at a pipe would connect to it.
        return None if sys.platform == "win32" else os.stat(path).st_ctime
    return None
