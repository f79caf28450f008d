"""Finding the keys and certificates for one login, in the order to offer them."""

import contextlib
import os
from collections.abc import AsyncGenerator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import asyncssh

from tunnelkit.config.values import is_inline_key
from tunnelkit.errors import AuthError
from tunnelkit.model.account import home
from tunnelkit.model.secrets import printable
from tunnelkit.ssh.chain import Hop
from tunnelkit.ssh.clock import DialClock
from tunnelkit.ssh.login import keytext
from tunnelkit.ssh.login.agent import LoginAgent
from tunnelkit.ssh.login.certificates import UserCertificate, date_notes, read_certificate
from tunnelkit.ssh.login.keyring import KeyReads, Keyring, Locked
from tunnelkit.ssh.login.keytext import BadKey
from tunnelkit.ssh.login.person import Person
from tunnelkit.ssh.login.smart_card import SmartCards
from tunnelkit.ssh.supplies import Signer, SuppliedKey, Supplies
from tunnelkit.ssh.trust.known_hosts import key_fingerprint, public_key, public_line

_DEFAULT_FILES = ("id_ed25519", "id_ecdsa", "id_rsa", "id_ed25519_sk", "id_ecdsa_sk")
_MAX_COMMENT = 60
_USUAL_TRIES = 6
"""sshd's default MaxAuthTries."""


class Offer(NamedTuple):
    """A key or certificate to offer, and how a message names it."""

    label: str
    pair: asyncssh.SSHKeyPair
    leads: bool = False
    """Whether it is offered before the rest of its group, as a certificate that the user has named is."""


@dataclass(frozen=True)
class _Identity:
    """A key file with its content or the reason that it has none, or a key that was given as text."""

    path: str | None
    data: bytes | OSError = field(repr=False)

    def __str__(self) -> str:
        return self.path or "given as text"


class KeySearch:
    """Finds the keys for one login. It makes its `agent` and `cards`, and keeps `notes` on why a key was left out."""

    def __init__(
        self, hop: Hop, ring: Keyring, supplies: Supplies, reads: KeyReads, person: Person, clock: DialClock
    ) -> None:
        self._hop = hop
        self._ring = ring
        self._supplies = supplies
        self._reads = reads
        self._person = person
        self._clock = clock
        self.agent = LoginAgent(hop.config.identity_agent, reads, clock)
        self.cards = SmartCards(hop, ring, reads, person, clock)
        self._notes: list[str] = []
        self._given: list[Offer] = []
        self._certificates: list[UserCertificate] = []
        """The certificates that were named, as a key or by CertificateFile."""
        self._locked: list[_Identity] = []
        """The encrypted keys that need a passphrase typed. They are put off until the other keys have been refused."""
        self._awaiting_agent: list[_Identity] = []
        """The files that cannot sign, but may name a key in an agent that has yet to answer."""

    @property
    def notes(self) -> list[str]:
        """Sentences for the message of a rejected login."""
        return list(dict.fromkeys((*self._notes, *self.agent.notes, *self.cards.notes)))

    async def load_given(self) -> None:
        """Load the keys of the `key` setting. Raises AuthError, as a key that was asked for is never passed over."""
        identities = [await self._identity(value) for value in self._hop.keys or ()]
        keys = self._set_certificates_aside(identities)
        given_certificates = list(self._certificates)
        await self._read_certificate_files()
        for identity in keys:
            try:
                self._given += await self._load(identity, last_chance=True)
            except BadKey as problem:
                raise AuthError(f"The key {identity} {problem}.") from None
        for certificate in given_certificates:
            if all(offer.pair.public_data != certificate.key for offer in self._given):
                self._given += await self._through_agent(certificate)

    async def offers(self) -> AsyncGenerator[list[Offer], None]:
        """Yield the keys to offer, in groups. Each group is looked for only once those before it were refused.

        Unlike in ssh, the agent's keys do not go before the only IdentityFile, nor before any if they alone would use
        up the server's tries.
        """
        config = self._hop.config
        were_given = self._hop.keys is not None
        for key in self._supplies.first_keys:
            yield await self._supplied(key)
        yield _leaders_first(self._given)
        for pair in () if config.identities_only else await self.cards.keys():
            yield await self._with_certificates(f"key of the token {printable(pair.get_comment() or '')}", pair, None)
        if were_given and self._hop.is_gateway:
            return
        named = [await self._identity(path) for path in config.identity_files if path != "none"]
        named = self._set_certificates_aside(named)
        from_files = await self._from_files(named, must_exist=True)
        takes_any = not were_given and not config.identities_only
        if len(named) > 1:
            held = {pair.key_public_data for pair in await self.agent.keys()}
            yield [offer for offer in from_files if offer.leads or offer.pair.key_public_data in held]
            if takes_any and len(held) < _USUAL_TRIES:
                yield await self._agent_offers([])
        yield from_files
        folder = None if were_given or config.identity_files else home()
        defaults = [os.path.join(folder, ".ssh", name) for name in _DEFAULT_FILES] if folder else []
        if takes_any:
            yield await self._agent_offers(defaults)
        yield await self._from_files([await self._identity(path) for path in defaults], must_exist=False)
        for key in self._supplies.last_keys:
            yield await self._supplied(key)
        # These come last, so that nobody is asked, and no dead agent waited for, where another key would do.
        for identity in (*self._locked, *self._awaiting_agent):
            try:
                yield _leaders_first(await self._load(identity, last_chance=True))
            except BadKey as problem:
                self._notes.append(f"The key {identity} {problem}.")
        if takes_any:
            await self.agent.keys(patient=self._hop.password is None)
            yield await self._agent_offers(defaults)

    async def _supplied(self, key: SuppliedKey) -> list[Offer]:
        if isinstance(key, Signer):
            return await self._with_certificates("key object", key.as_pair(), None)
        return await self._from_files([_Identity(None, key)], must_exist=True)

    def _set_certificates_aside(self, identities: Sequence[_Identity]) -> list[_Identity]:
        """Keep the certificates, and return the other identities. As in ssh, either may be named as a key."""
        keys = []
        for identity in identities:
            if certificate := read_certificate(str(identity), identity.data):
                self._certificates.append(certificate)
            else:
                keys.append(identity)
        return keys

    async def _read_certificate_files(self) -> None:
        for path in self._hop.config.certificate_files:
            data = await self._read(path)
            if isinstance(data, OSError):
                self._notes.append(f"The certificate {path} cannot be read: {data.strerror}.")
            elif certificate := read_certificate(path, data):
                self._certificates.append(certificate)
            else:
                self._notes.append(f"{path} is not a certificate.")

    async def _through_agent(self, certificate: UserCertificate) -> list[Offer]:
        """Offer a certificate whose key is in the agent. If it is not, raise AuthError unless a key was given."""
        for pair in await self.agent.keys(patient=not self._given):
            if pair.public_data in (certificate.key, certificate.parsed.public_data):
                return [self._certified(certificate, pair, leads=True)]
        problem = f"The certificate {certificate.label} is for a key that was not given, and is not in the agent."
        if not self._given:
            raise AuthError(f"{problem} Give its private key too, with another -i.")
        self._notes.append(problem)
        return []

    async def _from_files(self, identities: Sequence[_Identity], must_exist: bool) -> list[Offer]:
        offers = []
        for identity in identities:
            try:
                offers += await self._load(identity, last_chance=False)
            except Locked:
                self._locked.append(identity)
            except BadKey as problem:
                if must_exist and self.agent.is_pending:
                    self._awaiting_agent.append(identity)
                elif must_exist or not isinstance(identity.data, OSError):
                    self._notes.append(f"The key {identity} {problem}.")
        return _leaders_first(offers)

    async def _agent_offers(self, default_files: Sequence[str]) -> list[Offer]:
        """Offer the agent's keys. As in ssh, those that are also in the default files come first."""
        pairs = await self.agent.keys()
        leading = [await self._public_beside(path) for path in default_files if pairs]
        offers = []
        for pair in sorted(pairs, key=lambda pair: pair.public_data not in leading):
            label = f"agent key {printable(pair.get_comment() or '', _MAX_COMMENT)}".strip()
            offers += await self._with_certificates(label, pair, None)
        return _leaders_first(offers)

    async def _identity(self, value: str) -> _Identity:
        if is_inline_key(value):
            return _Identity(None, value.encode(errors="replace"))
        return _Identity(value, await self._read(value))

    async def _load(self, identity: _Identity, last_chance: bool) -> list[Offer]:
        """Offer one identity, or raise BadKey. Only at its `last_chance` is a person asked, or an agent awaited."""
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
            found = await self._in_agent(public, patient=False)
            if found is None and last_chance and isinstance(problem, Locked):
                found = await self._unlock(identity, pem)
            if found is None and last_chance:
                found = await self._in_agent(public, patient=True)
            if found is None:
                raise
            pair = found
        return await self._with_certificates(identity.path or "key text", pair, identity.path)

    async def _in_agent(self, public: bytes | None, patient: bool) -> asyncssh.SSHKeyPair | None:
        """Return the key with this public half from the agent or a token, if one of them has it."""
        pairs = [*await self.agent.keys(patient), *await self.cards.keys()] if public else []
        return next((pair for pair in pairs if pair.public_data == public), None)

    async def _unlock(self, identity: _Identity, pem: bytes) -> asyncssh.SSHKeyPair | None:
        """Ask for a key's passphrase. Return None if nobody gives one, and raise BadKey if each one is wrong."""
        problem: BadKey | None = None
        for _ in range(self._hop.config.number_of_password_prompts):
            again = "Wrong passphrase. " if problem else ""
            answer = await self._person.ask("passphrase", f"{again}Passphrase for the key {identity}: ")
            if not answer:
                break
            try:
                return await self._decrypt(pem, answer)
            except BadKey as wrong:
                problem = wrong
        if problem is not None:
            raise problem
        return None

    async def _read(self, path: str) -> bytes | OSError:
        with self._clock.stopped():
            return await self._reads.file(path)

    async def _decrypt(self, pem: bytes, passphrase: str | None) -> asyncssh.SSHKeyPair:
        with self._clock.stopped():
            return asyncssh.load_keypairs([await self._ring.decrypt(pem, passphrase)])[0]

    async def _public_beside(self, path: str | None) -> bytes | None:
        """Return the key in the .pub file beside `path`, in wire format, if there is one. It may be a certificate's."""
        data = await self._read(path + ".pub") if path else None
        if data is not None and (certificate := read_certificate("", data)):
            return certificate.key
        with contextlib.suppress(ValueError):
            return public_key(data).public_data if isinstance(data, bytes) else None
        return None

    async def _with_certificates(self, label: str, pair: asyncssh.SSHKeyPair, path: str | None) -> list[Offer]:
        """Offer, in ssh's order, the certificates named for a key, the key, and the certificate beside its file."""
        named = [certificate for certificate in self._certificates if certificate.key == pair.public_data]
        offers = [self._certified(certificate, pair, leads=True) for certificate in named]
        offers.append(Offer(f"{label} ({key_fingerprint(pair.public_data)})", pair))
        if pair.has_cert:  # Only a certificate from the agent comes joined to its key.
            self._notes += date_notes(f"of {label}", public_line(pair.public_data))
        for file in [path.removesuffix(".pub") + ending for ending in (".pub", "-cert", "-cert.pub")] if path else []:
            data = await self._read(file)
            beside = read_certificate(file, data)
            if beside is not None and beside.key == pair.public_data:
                offers.append(self._certified(beside, pair, leads=False))
            elif beside is None and isinstance(data, bytes) and file.removesuffix(".pub").endswith("-cert"):
                self._notes.append(f"{file} is not a certificate.")
        return offers

    def _certified(self, certificate: UserCertificate, pair: asyncssh.SSHKeyPair, leads: bool) -> Offer:
        self._notes += date_notes(certificate.label, certificate.line)
        return Offer(f"certificate {certificate.label}", pair if pair.has_cert else certificate.joined_to(pair), leads)


def _leaders_first(offers: Sequence[Offer]) -> list[Offer]:
    return sorted(offers, key=lambda offer: not offer.leads)
