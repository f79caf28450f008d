"""Where keys come from: files, text and agents.

Files are read again for every dial, so that a replaced key or a renewed certificate is picked up. A key is
decrypted once. Nothing here is written to disk or put in a message.
"""

import contextlib
import os
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import cast

import anyio
import asyncssh

from tunnelkit.runtime import files
from tunnelkit.runtime.threads import in_thread
from tunnelkit.ssh.login import keytext
from tunnelkit.ssh.login.keytext import BadKey

AGENT_TIMEOUT = 2.0
"""An agent that has not listed its keys by then is hung, or is asking its owner. Other keys are tried first."""

NEEDS_PASSPHRASE = (
    "is encrypted, and no passphrase was given. Set TUNNELKIT_KEY_PASSPHRASE (key_passphrase in Python), or ssh-add it"
)

_MAX_CACHED = 64


class Locked(BadKey):
    """The key is encrypted, and nobody gave a passphrase."""


class Keyring:
    """Owns the keys that a tunnel has decrypted, so that a reconnect asks for no passphrase."""

    def __init__(self) -> None:
        self._decrypted: dict[bytes, asyncssh.SSHKey] = {}

    async def decrypt(self, pem: bytes, passphrase: str | None) -> asyncssh.SSHKey:
        """Raises BadKey."""
        key = self._decrypted.get(pem) or await in_thread(import_key, pem, passphrase)
        if len(self._decrypted) >= _MAX_CACHED:
            self._decrypted.clear()
        self._decrypted[pem] = key
        return key


class KeyReads:
    """Reads files and agents for one dial, and remembers what they held, which tells when to try again."""

    def __init__(self) -> None:
        self._files: dict[str, bytes | None] = {}
        self._agents: dict[str, set[bytes]] = {}
        self._slow_agents: dict[str, float | None] = {}
        """To ask these again could disturb their owner, so only the age of their socket is watched."""

    async def file(self, path: str) -> bytes | OSError:
        """The content, or why there is none. Raises Unavailable where that is no fault of the file's."""
        try:
            data = await in_thread(files.read, path, keytext.MAX_KEY)
        except OSError as error:
            if files.is_passing(error):
                raise files.Unavailable(f"Cannot read {path}", error) from None
            self._files[path] = None
            return error
        self._files[path] = data
        return data

    async def agent(
        self, path: str, list_keys: Callable[[], Awaitable[Sequence[asyncssh.SSHKeyPair]]]
    ) -> list[asyncssh.SSHKeyPair] | None:
        """The agent's keys, or None if it is dead. Raises Unavailable."""
        self._slow_agents[path] = _made_at(path)
        started = time.monotonic()
        try:
            pairs = list(await list_keys())
        except (OSError, ValueError):
            _check_descriptors(path)
            pairs = None
        if time.monotonic() - started < AGENT_TIMEOUT:
            del self._slow_agents[path]
            self._agents[path] = {pair.public_data for pair in pairs or ()}
        return pairs

    async def have_changed(self) -> bool:
        """Whether a key or a certificate is other than what was read, or an agent has a key that it had not."""
        before = dict(self._files)
        try:
            for path in before:
                await self.file(path)
        except files.Unavailable:
            return self._files != before
        has_new_key = any([await self._has_new_key(path) for path in list(self._agents)])
        is_restarted = any(_made_at(path) != made_at for path, made_at in self._slow_agents.items())
        return has_new_key or is_restarted or self._files != before

    async def _has_new_key(self, path: str) -> bool:
        known = self._agents.pop(path)  # If it has become slow, it is not put back.
        with contextlib.closing(asyncssh.SSHAgentClient(path)) as agent, anyio.move_on_after(AGENT_TIMEOUT):
            try:
                await self.agent(path, agent.get_keys)
            except files.Unavailable:
                self._agents[path] = known
        return bool(self._agents.get(path, set()) - known)


def _made_at(path: str) -> float | None:
    try:
        return os.stat(path).st_ctime
    except OSError:
        return None


def import_key(pem: bytes, passphrase: str | None) -> asyncssh.SSHKey:
    """Blocks, as decrypting is slow by design. Raises BadKey."""
    if (keytext.public_half(pem) or b"")[4:7] == b"sk-":
        raise BadKey("is a hardware key, which works only through the agent. Add it with ssh-add")
    key = _try_import(pem, None)
    if key is None and not keytext.is_encrypted(pem):
        raise BadKey("is damaged, or of a type that is not supported. Use an RSA, ECDSA or Ed25519 key")
    if key is None and passphrase is None:
        raise Locked(NEEDS_PASSPHRASE)
    key = key or _try_import(pem, passphrase)
    if key is None:
        raise BadKey("could not be decrypted: the passphrase is wrong. Check key_passphrase")
    if key.algorithm == b"ssh-dss":
        raise BadKey("is a DSA key, which is too weak to be offered. Make a new one with ssh-keygen")
    return key


def as_secret(secret: str) -> str:
    """What to give asyncssh for a secret. It is really bytes: text that is not UTF-8 would end up in its error."""
    try:
        return cast(str, secret.encode("utf-8", "surrogateescape"))
    except UnicodeError:
        return cast(str, secret.encode("utf-8", "replace"))


def _try_import(pem: bytes, passphrase: str | None) -> asyncssh.SSHKey | None:
    with contextlib.suppress(Exception):  # What a damaged key raises depends on its type, and may quote it.
        return asyncssh.import_private_key(pem, None if passphrase is None else as_secret(passphrase))
    return None


def _check_descriptors(agent_path: str) -> None:
    """asyncssh does not say why it could not reach an agent, so see whether this process can open anything at all."""
    try:
        os.close(os.open(os.devnull, os.O_RDONLY))
    except OSError as error:
        if files.is_passing(error):
            raise files.Unavailable(f"Cannot reach the agent at {agent_path}", error) from None
