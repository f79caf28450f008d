"""Finding the keys and certificates for one login, in the order to offer them."""

import base64
import contextlib
import copy
import os
import time
from collections.abc import AsyncGenerator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import asyncssh
from cryptography.hazmat.primitives.serialization import SSHCertificate, load_ssh_public_identity

from tunnelkit.config.values import is_inline_key
from tunnelkit.errors import AuthError
from tunnelkit.model.account import home
from tunnelkit.model.secrets import printable
from tunnelkit.ssh.clock import DialClock
from tunnelkit.ssh.login import keyring, keytext
from tunnelkit.ssh.login.keyring import NEEDS_PASSPHRASE, KeyReads, Keyring, Locked
from tunnelkit.ssh.login.keytext import BadKey
from tunnelkit.ssh.login.person import Person
from tunnelkit.ssh.route import Hop
from tunnelkit.ssh.trust.known_hosts import key_fingerprint, key_line, public_key

_DEFAULT_FILES = ("id_ed25519", "id_ecdsa", "id_rsa", "id_ed25519_sk", "id_ecdsa_sk")
_PASSPHRASE_TRIES = 3
_MAX_COMMENT = 60


class Offer(NamedTuple):
    """A key or certificate to offer, and how a message names it."""

    label: str
    pair: asyncssh.SSHKeyPair


@dataclass(frozen=True)
class _Identity:
    """A key file with its content or the reason that it has none, or a key that was given as text."""

    path: str | None
    data: bytes | OSError = field(repr=False)

    def __str__(self) -> str:
        return self.path or "given as text"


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


class KeySearch:
    """Owns one login's connection to the agent, and the `notes` on why any key was passed over."""

    def __init__(self, hop: Hop, ring: Keyring, reads: KeyReads, person: Person, clock: DialClock) -> None:
        self._hop = hop
        self._ring = ring
        self._reads = reads
        self._person = person
        self._clock = clock
        self.notes: list[str] = []
        self._given: list[Offer] = []
        self._locked: list[_Identity] = []
        self._agent: asyncssh.SSHAgentClient | None = None
        self._agent_pairs: list[asyncssh.SSHKeyPair] = []

    def close(self) -> None:
        if self._agent:
            self._agent.close()

    async def load_given(self) -> None:
        """Load the `key` setting. Raises AuthError: a key that was asked for is never passed over."""
        for value in self._hop.keys or ():
            identity = await self._identity(value)
            try:
                self._given += await self._load(identity, may_ask=True)
            except BadKey as problem:
                raise AuthError(f"The key {identity} {problem}.") from None

    async def offers(self) -> AsyncGenerator[list[Offer], None]:
        """Each group is looked for only once those before it were refused.

        Named keys come before the agent's, so that a full agent cannot use up the server's tries.
        """
        config = self._hop.config
        were_given = self._hop.keys is not None
        yield self._given
        if were_given and self._hop.is_gateway:
            return
        for path in config.identity_files:
            if path != "none":
                yield await self._from_file(path, must_exist=True)
        folder = None if were_given or config.identity_files else home()
        defaults = [os.path.join(folder, ".ssh", name) for name in _DEFAULT_FILES] if folder else []
        if not were_given and not config.identities_only:
            yield await self._agent_offers(defaults)
        for path in defaults:
            yield await self._from_file(path, must_exist=False)
        for identity in self._locked:  # These come last, so that nobody is asked for a passphrase that is not needed.
            try:
                yield await self._load(identity, may_ask=True)
            except BadKey as problem:
                self.notes.append(f"The key {identity} {problem}.")

    async def _from_file(self, path: str, must_exist: bool) -> list[Offer]:
        identity = await self._identity(path)
        try:
            return await self._load(identity, may_ask=False)
        except Locked:
            self._locked.append(identity)
        except BadKey as problem:
            if must_exist or not isinstance(identity.data, OSError):
                self.notes.append(f"The key {identity} {problem}.")
        return []

    async def _agent_offers(self, default_files: Sequence[str]) -> list[Offer]:
        """As in ssh, the keys of the default files lead the agent's others."""
        pairs = await self._from_agent()
        leading = [await self._public_beside(path) for path in default_files if pairs]
        offers = []
        for pair in sorted(pairs, key=lambda pair: pair.public_data not in leading):
            label = f"agent key {printable(pair.get_comment() or '', _MAX_COMMENT)}".strip()
            offers += await self._with_certificates(label, pair, None)
        return offers

    async def _identity(self, value: str) -> _Identity:
        if is_inline_key(value):
            return _Identity(None, value.encode(errors="replace"))
        return _Identity(value, await self._read(value))

    async def _load(self, identity: _Identity, may_ask: bool) -> list[Offer]:
        """Raises BadKey."""
        pem = b""
        try:
            if isinstance(identity.data, FileNotFoundError):
                raise BadKey("does not exist. Check the path")
            if isinstance(identity.data, OSError):
                raise BadKey(f"cannot be read: {identity.data.strerror}. Check the path")
            pem = keytext.normalise(identity.data)
            pair = await self._decrypt(pem, self._hop.key_passphrase)
        except BadKey as problem:
            # As in ssh, a file that cannot sign (encrypted, hardware, public) may still name a key in the agent.
            public = problem.public or keytext.public_half(pem) or await self._public_beside(identity.path)
            held = [pair for pair in await self._from_agent() if pair.public_data == public] if public else []
            if held:
                pair = held[0]
            elif may_ask and isinstance(problem, Locked):
                pair = await self._unlock(identity, pem)
            else:
                raise
        return await self._with_certificates(identity.path or "key text", pair, identity.path)

    async def _unlock(self, identity: _Identity, pem: bytes) -> asyncssh.SSHKeyPair:
        problem: BadKey = Locked(NEEDS_PASSPHRASE)
        for tries in range(_PASSPHRASE_TRIES):
            again = "Wrong passphrase. " if tries else ""
            answer = await self._person.ask("passphrase", f"{again}Passphrase for the key {identity}: ")
            if not answer:
                break
            try:
                return await self._decrypt(pem, answer)
            except BadKey as wrong:
                problem = wrong
        raise problem

    async def _read(self, path: str) -> bytes | OSError:
        with self._clock.stopped():
            return await self._reads.file(path)

    async def _decrypt(self, pem: bytes, passphrase: str | None) -> asyncssh.SSHKeyPair:
        with self._clock.stopped():
            return asyncssh.load_keypairs([await self._ring.decrypt(pem, passphrase)])[0]

    async def _public_beside(self, path: str | None) -> bytes | None:
        data = await self._read(path + ".pub") if path else None
        try:
            return public_key(data).public_data if isinstance(data, bytes) else None
        except ValueError:
            return None

    async def _from_agent(self) -> list[asyncssh.SSHKeyPair]:
        path = self._hop.config.identity_agent
        if path and not self._agent:
            self._agent = _Agent(path, self.notes)
            with self._clock.stopped():
                pairs = await self._reads.agent(self._agent, path, keyring.AGENT_TIMEOUT)
            if pairs is None:
                self.notes.append(f"The agent at {path} does not answer.")
            self._agent_pairs = pairs or []
        return self._agent_pairs

    async def _with_certificates(self, label: str, pair: asyncssh.SSHKeyPair, path: str | None) -> list[Offer]:
        """The certificates for a key, and then the key itself."""
        offers = []
        beside = [path.removesuffix(".pub") + "-cert.pub"] if path else []
        for file in dict.fromkeys((*self._hop.config.certificate_files, *beside)):
            data = await self._read(file)
            if isinstance(data, OSError):
                if file not in beside:
                    self.notes.append(f"The certificate {file} cannot be read: {data.strerror}.")
                continue
            try:
                text = key_line(data)
                certificate = asyncssh.import_certificate(text)
            except Exception:  # What a damaged one raises depends on its type.
                self.notes.append(f"{file} is not a certificate.")
                continue
            if certificate.key.public_data == pair.public_data:
                self._note_dates(file, text)
                certified = copy.copy(pair)
                certified.set_certificate(certificate)
                offers.append(Offer(f"certificate {file}", certified))
        if pair.has_cert:  # It is one that the agent holds.
            self._note_dates(f"of {label}", pair.algorithm + b" " + base64.b64encode(pair.public_data))
        return [*offers, Offer(f"{label} ({key_fingerprint(pair.public_data)})", pair)]

    def _note_dates(self, file: str, text: bytes) -> None:
        """The certificate is offered all the same, because the server's clock decides."""
        with contextlib.suppress(Exception):  # A kind that cryptography does not read only goes without the note.
            certificate = load_ssh_public_identity(text)
            if isinstance(certificate, SSHCertificate):
                if certificate.valid_before <= time.time():
                    self.notes.append(f"The certificate {file} expired at {_date(certificate.valid_before)}. Renew it.")
                elif certificate.valid_after > time.time():
                    self.notes.append(f"The certificate {file} is not valid until {_date(certificate.valid_after)}.")


def _date(seconds: int) -> str:
    return time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(seconds))
