"""One login's use of the keys in a `PKCS11Provider`, such as a smart card's, and of the PIN that unlocks them.

A token locks itself after a few wrong PINs. So none is ever tried twice, and a wrong one ends the tunnel's retries.
"""

import importlib.util
from collections.abc import AsyncIterator
from functools import partial
from typing import TYPE_CHECKING, cast

import asyncssh

from tunnelkit.model.secrets import printable
from tunnelkit.runtime.threads import in_thread
from tunnelkit.ssh.chain import Hop
from tunnelkit.ssh.clock import DialClock, Wait
from tunnelkit.ssh.login.keyring import KeyReads, Keyring
from tunnelkit.ssh.login.person import Person
from tunnelkit.ssh.supplies import RSA_ALGORITHMS
from tunnelkit.ssh.trust.known_hosts import public_line, wire_type

if TYPE_CHECKING:  # That module needs the extra, so it is imported only where a provider is configured.
    from tunnelkit.ssh.login.pkcs11_library import TokenKey


class SmartCards:
    """Lists the provider's keys, and signs with them as an agent would. It keeps `notes` on what went wrong."""

    def __init__(self, hop: Hop, ring: Keyring, reads: KeyReads, person: Person, clock: DialClock) -> None:
        self.notes: list[str] = []
        self.was_pin_refused = False
        """Whether a key that the server would take went unused for want of the right PIN."""
        self._hop = hop
        self._provider = hop.config.pkcs11_provider or ""
        self._ring = ring
        self._reads = reads
        self._person = person
        self._clock = clock
        self._keys: dict[bytes, TokenKey] | None = None if self._provider else {}

    async def keys(self) -> list[asyncssh.SSHKeyPair]:
        """Return the keys, each with its token's label as its comment. A key that comes later counts as a change."""
        if self._keys is None:
            with self._clock.waiting_for(Wait.AGENT):
                self._keys = known = await in_thread(self._list, self.notes)
            self._reads.watch(lambda: not self._list([]).keys() <= known.keys())
        agent = cast(asyncssh.SSHAgentClient, self)
        return [
            asyncssh.SSHAgentKeyPair(agent, wire_type(public), public, key.token.encode())
            for public, key in self._keys.items()
        ]

    async def sign(self, key_blob: bytes, data: bytes, flags: int = 0) -> bytes:
        """Sign for asyncssh, which takes ValueError as the cue to go on to the next key."""
        from tunnelkit.ssh.login import pkcs11_library

        assert self._keys is not None
        if b"-cert-" in wire_type(key_blob):
            key_blob = asyncssh.import_certificate(public_line(key_blob)).key.public_data
        key = self._keys[key_blob]
        token = printable(key.token)
        problem = "nobody could be asked for its PIN. Use a terminal, or set TUNNELKIT_KEY_PASSPHRASE"
        async for pin in self._pins(key):
            work = partial(pkcs11_library.sign, self._provider, key, pin, data, RSA_ALGORITHMS.get(flags))
            try:
                with self._clock.waiting_for(Wait.AGENT):
                    signature = await in_thread(work)
            except pkcs11_library.WrongPin as error:
                problem = str(error)
                self._ring.pins[key.serial] = None
            except pkcs11_library.TokenError as error:
                problem = printable(str(error))
                break
            else:
                self._ring.pins[key.serial] = pin
                return signature
        else:
            self.was_pin_refused = True
        self.notes.append(f"The token {token} did not sign: {problem}.")
        raise ValueError(problem)

    async def _pins(self, key: "TokenKey") -> AsyncIterator[str | None]:
        """Yield the PINs to try: one that is at hand, and then one that a person types."""
        if not key.needs_pin:
            yield None
            return
        # Beside a `key`, the passphrase is that file's. A token's last try is left to a person.
        may_guess = self._hop.keys is None and not key.is_on_last_try
        if pin := self._ring.pins.get(key.serial, self._hop.key_passphrase if may_guess else None):
            yield pin
        if not self.was_pin_refused:
            warning = "Another wrong PIN locks this token. " if key.is_on_last_try else ""
            if pin := await self._person.ask("passphrase", f"{warning}PIN for the token {printable(key.token)}: "):
                yield pin

    def _list(self, notes: list[str]) -> dict[bytes, "TokenKey"]:
        if importlib.util.find_spec("pkcs11") is None:
            notes.append("To use the PKCS11Provider, install tunnelkit with its extra: tunnelkit[pkcs11].")
            return {}
        from tunnelkit.ssh.login import pkcs11_library

        try:
            keys = pkcs11_library.list_keys(self._provider)
        except pkcs11_library.TokenError as error:
            notes.append(f"The PKCS11Provider {printable(self._provider)} cannot be used: {printable(str(error))}.")
            return {}
        if not keys:
            notes.append(f"The PKCS11Provider {printable(self._provider)} has no key. Is the token plugged in?")
        return {key.public: key for key in keys}
