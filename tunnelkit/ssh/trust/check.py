"""The check of one connection's host key. It is settled before any credential is sent."""

import logging

from tunnelkit.errors import ChangedHostKeyError, HostKeyError
from tunnelkit.runtime import files
from tunnelkit.runtime.threads import in_thread
from tunnelkit.ssh import algorithms
from tunnelkit.ssh.trust import known_hosts, pin_types
from tunnelkit.ssh.trust.evidence import Evidence, HostMemory
from tunnelkit.ssh.trust.judge import (
    Basis,
    Shown,
    Verdict,
    changed,
    describe,
    judge,
    known_without_certificate,
    revoked,
)
from tunnelkit.ssh.trust.known_hosts import KnownKey, Marker

log = logging.getLogger(__name__)

_FIRST_TYPE = "ssh-ed25519"
"""The type of key that a host is asked for first. A pin of this type needs no note in `pin_types`."""

_unsaved: dict[tuple[str | None, str], KnownKey] = {}
"""The keys that were accepted but could not be written, by file and host. This process then accepts no other."""


class HostCheck:
    """The check of one connection's host key: what the host has `shown`, and the `verdict` that accepted it.

    Call `algorithms_to_offer` before the handshake, `see` during it, and `settle` after it.
    """

    def __init__(self, memory: HostMemory, evidence: Evidence) -> None:
        self._memory = memory
        self._evidence = evidence
        self.lookup = evidence.lookup
        self.shown: Shown | None = None
        self.verdict: Verdict | None = None

    def algorithms_to_offer(self) -> list[str]:
        """Return the host key algorithms, with the types on record first so that the host shows a key that we know."""
        evidence = self._evidence
        hop = self.lookup.hop
        # A certificate can help only if something is on record: an authority, or the key that it is for.
        certificates = bool(evidence.records or evidence.revocations) and not evidence.recording and not hop.pins
        certificates_first = certificates and bool(evidence.for_host(Marker.AUTHORITY))
        if hop.pins:
            known = {evidence.proved.key.get_algorithm()} if evidence.proved else set(evidence.pinned_types)
        else:
            known = {record.key.get_algorithm() for record in evidence.for_host()}

        def rank(algorithm: str) -> tuple[bool, bool]:
            is_plain = not algorithms.is_certificate(algorithm)
            return (certificates_first and is_plain, algorithms.key_type(algorithm) not in known)

        offer = algorithms.host_key_algorithms(hop)
        return sorted((name for name in offer if certificates or not algorithms.is_certificate(name)), key=rank)

    def see(self, shown: Shown) -> None:
        """Accept what the host shows, or raise HostKeyError. At a rekey, only the first key is accepted."""
        if self.verdict is None:
            self.shown = shown
            self._memory.expected = shown.key
            self.verdict = judge(shown, self._evidence)
            if self.verdict.basis is Basis.NOT_CHECKED:
                hop = self.lookup.hop
                self._memory.warn(
                    f"The host key of {hop} is not checked (insecure): anyone on the path can pose as it."
                )
        elif self.shown is not None and shown.key != self.shown.key:
            raise ChangedHostKeyError(
                f"The {self.lookup.hop} changed its host key in mid-connection, to {describe(shown.key)}."
            )

    def knows_plain_key(self) -> bool:
        """Return whether the key in an accepted certificate is itself on record, and if so make that the verdict."""
        assert self.shown is not None
        verdict = known_without_certificate(self.shown, self._evidence) if self.verdict else None
        self.verdict = verdict or self.verdict
        return verdict is not None

    async def check_krl(self) -> None:
        """Raise HostKeyError if a binary revocation list has what was shown. `judge` cannot, as this runs a program."""
        revocations = self._evidence.revocations
        if self.shown is not None and revocations is not None and revocations.is_krl:
            for what, blob in self.shown.parts().items():
                if await in_thread(revocations.krl_revokes, blob):
                    raise revoked(self.lookup.hop, what, revocations.path) from None

    async def settle(self) -> None:
        """Finish the check and record a new key. Call it once the handshake has proved that the host holds the key."""
        assert self.shown is not None and self.verdict is not None
        await self.check_krl()
        held = KnownKey(self.lookup.name, Marker.NONE, self.shown.key, "this process's memory")
        if self.verdict.basis is Basis.NEW and self.lookup.forgets and not self._evidence.recording:
            self.verdict = Verdict(Basis.NOT_CHECKED)
            if self._memory.proved is not None and self._memory.proved.key != held.key:
                log.warning(
                    "The host key of %s has changed, to %s. It is accepted, as StrictHostKeyChecking is off and no "
                    "file keeps keys.",
                    self.lookup.hop,
                    describe(held.key),
                )
        elif self.verdict.basis is Basis.NEW:
            self.verdict = await self._record(held)
            self._memory.recorded = held
        self._memory.proved = held
        key_type = held.key.get_algorithm()
        if self.lookup.hop.pins and key_type not in (_FIRST_TYPE, *self._evidence.pinned_types):
            await in_thread(pin_types.remember, held.key.get_fingerprint(), key_type)

    async def _record(self, held: KnownKey) -> Verdict:
        """Record a new key. Raises ChangedHostKeyError if another was recorded for the host since we looked."""
        lookup = self.lookup
        try:
            if lookup.file is None:
                raise OSError(0, "no known_hosts file is configured")
            hashed = lookup.hop.config.hash_known_hosts
            present = await in_thread(known_hosts.append, lookup.file, lookup.name, held.key, hashed)
        except OSError as error:
            present = [self._hold_unsaved(held, error)]
        if not present:
            log.info("Recorded the host key of %s, %s, in %s.", lookup.hop, describe(held.key), lookup.file)
            return Verdict(Basis.RECORDED, lookup.file or "")
        if all(record.key != held.key for record in present):
            raise changed(lookup, held.key, present[0])
        return Verdict(Basis.KNOWN, present[0].where)

    def _hold_unsaved(self, held: KnownKey, error: OSError) -> KnownKey:
        """Keep a key that could not be written, and return the first one that this process kept for the host."""
        lookup = self.lookup
        if files.is_passing(error):
            raise files.Unavailable(f"Cannot record the host key in {lookup.file}", error) from None
        problem = f"Cannot record the host key of {lookup.hop} in {lookup.file or 'a file'}: {error.strerror}."
        if self._evidence.recording:
            raise HostKeyError(f"{problem} Name a writable file with --known-hosts.") from None
        if _unsaved.setdefault((lookup.file, lookup.name), held) is held:
            log.warning("%s Holding %s for this process only.", problem, describe(held.key))
        return _unsaved[lookup.file, lookup.name]
