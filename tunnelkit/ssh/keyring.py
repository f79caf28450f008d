"""The keys that a tunnel can log in with: files, text, certificates and the agent's.

Files are read again for every connection, so that a replaced key or a renewed certificate is picked up. A key
is decrypted once. Nothing here is written to disk or put in a message.
"""

import asyncio
import base64
import contextlib
import copy
import os
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator
from dataclasses import dataclass
from typing import Any

import asyncssh
from cryptography.hazmat.primitives.serialization import SSHCertificate, load_ssh_public_identity

from tunnelkit.config.account import home
from tunnelkit.config.secrets import printable
from tunnelkit.config.values import is_inline_key
from tunnelkit.errors import AuthError
from tunnelkit.events import Prompt
from tunnelkit.offload import in_thread
from tunnelkit.ssh import files, keytext
from tunnelkit.ssh.keytext import BadKey
from tunnelkit.ssh.known_hosts import key_fingerprint, key_line, public_key
from tunnelkit.ssh.route import Hop

AGENT_TIMEOUT = 2.0
_DEFAULT_FILES = ("id_ed25519", "id_ecdsa", "id_rsa", "id_ed25519_sk", "id_ecdsa_sk")
_MAX_CACHED = 64

Ask = Callable[[Prompt], Awaitable[str | None]]
Offer = tuple[str, asyncssh.SSHKeyPair]
"""A key or certificate to offer, and how a message names it."""


class Locked(BadKey):
    """The key is encrypted, and nobody gave a passphrase."""


@dataclass(frozen=True)
class _Identity:
    label: str
    path: str | None
    data: bytes | OSError

    def __repr__(self) -> str:
        return self.label


class _Agent(asyncssh.SSHAgentClient):
    """Notes a refusal to sign, which asyncssh passes over in silence."""

    def __init__(self, path: str, notes: list[str]) -> None:
        super().__init__(path)
        self._notes = notes

    async def sign(self, key_blob: bytes, data: bytes, flags: int = 0) -> bytes:
        try:
            return await super().sign(key_blob, data, flags)
        except ValueError:
            self._notes.append(
                f"The agent refused to sign with {key_fingerprint(key_blob)}. It does if the use is not confirmed, "
                "or the key has destination constraints (ssh-add -h): then give its file with -i."
            )
            raise


class Keyring:
    """One for each tunnel. It remembers what it read, so that `changed` can tell when a login is worth retrying."""

    def __init__(self) -> None:
        self._decrypted: dict[bytes, asyncssh.SSHKey] = {}
        self._files: dict[str, bytes | None] = {}
        self._agents: dict[str, list[bytes]] = {}

    def forget_reads(self) -> None:
        self._files, self._agents = {}, {}

    async def changed(self) -> bool:
        """Whether a key, a certificate or the agent's list differs from when it was last read."""
        contents, agents = dict(self._files), dict(self._agents)
        for path in contents:
            self.read(path)
        for path in agents:
            with contextlib.closing(asyncssh.SSHAgentClient(path)) as agent:
                await self.list_agent(agent, path, AGENT_TIMEOUT)
        return (contents, agents) != (self._files, self._agents)

    def read(self, path: str) -> bytes | OSError:
        try:
            data = files.read(path, keytext.MAX_KEY)
        except OSError as error:
            self._files[path] = None
            return error
        self._files[path] = data
        return data

    async def list_agent(
        self, agent: asyncssh.SSHAgentClient, path: str, timeout: float
    ) -> list[asyncssh.SSHKeyPair] | None:
        """The agent's keys, or None if it is dead or hung."""
        try:
            async with asyncio.timeout(timeout):
                pairs = list(await agent.get_keys())
        except (OSError, ValueError):
            self._agents[path] = []
            return None
        self._agents[path] = [pair.public_data for pair in pairs]
        return pairs

    async def decrypt(self, pem: bytes, passphrase: str | None) -> asyncssh.SSHKey:
        if pem not in self._decrypted:
            key = await in_thread(_import, pem, passphrase)
            if key.algorithm == b"ssh-dss":
                raise BadKey("is a DSA key, which is too weak to be offered. Make a new one with ssh-keygen")
            if len(self._decrypted) == _MAX_CACHED:
                self._decrypted.clear()
            self._decrypted[pem] = key
        return self._decrypted[pem]


class KeySearch:
    """The keys for one login, in the order to offer them. `notes` collects why any were passed over."""

    def __init__(self, keyring: Keyring, hop: Hop, ask: Ask) -> None:
        self._keyring, self._hop, self._ask = keyring, hop, ask
        self.notes: list[str] = []
        self._given: list[Offer] = []
        self._agent: asyncssh.SSHAgentClient | None = None
        self._agent_pairs: list[asyncssh.SSHKeyPair] = []

    def close(self) -> None:
        if self._agent:
            self._agent.close()

    async def load_given(self) -> None:
        """Load the `key` setting. Raises AuthError: a key that was asked for is never passed over."""
        for value in self._hop.settings.key or ():
            identity = self._identity(value)
            try:
                self._given += await self._load(identity, may_ask=True)
            except BadKey as problem:
                raise AuthError(f"The key {identity.label} {problem}.") from None

    async def offers(self) -> AsyncGenerator[Offer, None]:
        """Named keys come before the agent's, so that a full agent cannot use up the server's tries."""
        config, given = self._hop.config, self._hop.settings.key is not None
        for offer in self._given:
            yield offer
        if given and self._hop.is_gateway:
            return
        locked: list[_Identity] = []

        async def from_files(paths: list[str], quiet: bool) -> AsyncGenerator[Offer, None]:
            for identity in map(self._identity, paths):
                try:
                    for offer in await self._load(identity, may_ask=False):
                        yield offer
                except Locked:
                    locked.append(identity)
                except BadKey as problem:
                    if not (quiet and isinstance(identity.data, OSError)):
                        self.notes.append(f"The key {identity.label} {problem}.")

        async for offer in from_files([path for path in config.identity_files if path != "none"], quiet=False):
            yield offer
        folder = None if given or config.identity_files else home()
        defaults = [os.path.join(folder, ".ssh", name) for name in _DEFAULT_FILES] if folder else []
        if not given and not config.identities_only:
            own = [self._public_beside(path) for path in defaults]  # as in ssh, these lead the agent's other keys
            for pair in sorted(await self._from_agent(), key=lambda pair: pair.public_data not in own):
                label = f"agent key {printable(pair.get_comment() or '', 60)}".strip()
                for offer in self._with_certificates(label, pair, None):
                    yield offer
        async for offer in from_files(defaults, quiet=True):
            yield offer
        for identity in locked:  # last, so that nobody is asked for a passphrase that is not needed
            try:
                for offer in await self._load(identity, may_ask=True):
                    yield offer
            except BadKey as problem:
                self.notes.append(f"The key {identity.label} {problem}.")

    def _identity(self, value: str) -> _Identity:
        if is_inline_key(value):
            return _Identity("given as text", None, value.encode(errors="replace"))
        return _Identity(value, value, self._keyring.read(value))

    async def _load(self, identity: _Identity, may_ask: bool) -> list[Offer]:
        pem = b""
        try:
            if isinstance(identity.data, OSError):
                missing = isinstance(identity.data, FileNotFoundError)
                raise BadKey(
                    f"{'does not exist' if missing else f'cannot be read: {identity.data.strerror}'}. Check the path"
                )
            pem = keytext.normalise(identity.data)
            pair = asyncssh.load_keypairs([await self._keyring.decrypt(pem, self._hop.settings.key_passphrase)])[0]
        except BadKey as problem:
            # As in ssh, a file that cannot sign (encrypted, hardware, public) may still name a key in the agent.
            public = problem.public or keytext.public_half(pem) or self._public_beside(identity.path)
            held = [p for p in await self._from_agent() if p.public_data == public] if public else []
            if held:
                pair = held[0]
            elif may_ask and isinstance(problem, Locked):
                pair = asyncssh.load_keypairs([await self._unlock(identity, pem)])[0]
            else:
                raise
        return list(self._with_certificates(identity.label if identity.path else "key text", pair, identity.path))

    async def _unlock(self, identity: _Identity, pem: bytes) -> asyncssh.SSHKey:
        problem: BadKey = Locked(_NEEDS_PASSPHRASE)
        for again in ("", "Wrong passphrase. ", "Wrong passphrase. "):
            text = f"{again}Passphrase for the key {identity.label}: "
            answer = await self._ask(Prompt("passphrase", text, self._hop.config.hostname))
            if not answer:
                break
            try:
                return await self._keyring.decrypt(pem, answer)
            except BadKey as wrong:
                problem = wrong
        raise problem

    def _public_beside(self, path: str | None) -> bytes | None:
        data = self._keyring.read(path + ".pub") if path else None
        try:
            return public_key(data).public_data if isinstance(data, bytes) else None
        except ValueError:
            return None

    async def _from_agent(self) -> list[asyncssh.SSHKeyPair]:
        path = self._hop.config.identity_agent
        if path and not self._agent:
            self._agent = _Agent(path, self.notes)
            pairs = await self._keyring.list_agent(self._agent, path, min(AGENT_TIMEOUT, self._hop.connect_timeout / 3))
            if pairs is None:
                self.notes.append(f"The agent at {path} does not answer.")
            self._agent_pairs = pairs or []
        return self._agent_pairs

    def _with_certificates(self, label: str, pair: asyncssh.SSHKeyPair, path: str | None) -> Iterator[Offer]:
        beside = [path.removesuffix(".pub") + "-cert.pub"] if path else []
        for file in dict.fromkeys((*self._hop.config.certificate_files, *beside)):
            data = self._keyring.read(file)
            if isinstance(data, OSError):
                if file not in beside:
                    self.notes.append(f"The certificate {file} cannot be read: {data.strerror}.")
                continue
            try:
                text = key_line(data)
                certificate = asyncssh.import_certificate(text)
            except Exception:  # what a damaged one raises depends on its type
                self.notes.append(f"{file} is not a certificate.")
                continue
            if certificate.key.public_data == pair.public_data:
                self._note_dates(file, text)
                certified = copy.copy(pair)
                certified.set_certificate(certificate)
                yield f"certificate {file}", certified
        if pair.has_cert:  # one that the agent holds
            self._note_dates(f"of {label}", pair.algorithm + b" " + base64.b64encode(pair.public_data))
        yield f"{label} ({key_fingerprint(pair.public_data)})", pair

    def _note_dates(self, file: str, text: bytes) -> None:
        """The certificate is offered all the same: the server's clock decides."""
        with contextlib.suppress(Exception):  # a kind that cryptography does not read only goes without the note
            certificate = load_ssh_public_identity(text)
            if isinstance(certificate, SSHCertificate):
                if certificate.valid_before <= time.time():
                    self.notes.append(f"The certificate {file} expired at {_date(certificate.valid_before)}. Renew it.")
                elif certificate.valid_after > time.time():
                    self.notes.append(f"The certificate {file} is not valid until {_date(certificate.valid_after)}.")


_NEEDS_PASSPHRASE = (
    "is encrypted, and no passphrase was given. Set TUNNELKIT_KEY_PASSPHRASE (key_passphrase in Python), or ssh-add it"
)


def _date(seconds: int) -> str:
    return time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(seconds))


def secret_bytes(secret: str) -> Any:
    """What to give asyncssh for a string: one that is not UTF-8 would end up in its exception."""
    try:
        return secret.encode("utf-8", "surrogateescape")
    except UnicodeError:
        return secret.encode("utf-8", "replace")


def _import(pem: bytes, passphrase: str | None) -> asyncssh.SSHKey:
    if (keytext.public_half(pem) or b"")[4:7] == b"sk-":
        raise BadKey("is a hardware key, which works only through the agent. Add it with ssh-add")
    problem = BadKey("is damaged, or of a type that is not supported. Use an RSA, ECDSA or Ed25519 key")
    try:
        return asyncssh.import_private_key(pem)
    except Exception as error:  # not chained: what a damaged key raises may quote it
        encrypted = str(error).startswith("Passphrase")
    if encrypted and passphrase is None:
        problem = Locked(_NEEDS_PASSPHRASE)
    elif encrypted:
        with contextlib.suppress(Exception):
            return asyncssh.import_private_key(pem, secret_bytes(passphrase or ""))
        problem = BadKey("could not be decrypted: the passphrase is wrong. Check key_passphrase")
    raise problem
