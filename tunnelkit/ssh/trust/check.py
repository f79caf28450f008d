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
from tunnelkit.ssh.trust.known_hosts import Marker, Record

log = logging.getLogger(__name__)

_FIRST_TYPE = "ssh-ed25519"
"""A host is asked for this type first, so there is no need to remember it."""
_unsaved: dict[tuple[str | None, str], Record] = {}
"""Keys that were accepted but could not be written, by file and name. No other is accepted in this process."""


class HostCheck:
    """Owns what one connection learns about its host's key: what was shown, and why that was accepted."""

    def __init__(self, memory: HostMemory, evidence: Evidence) -> None:
        self._memory = memory
        self._evidence = evidence
        self.lookup = evidence.lookup
        self.shown: Shown | None = None
        self.verdict: Verdict | None = None

    def algorithms_to_offer(self) -> list[str]:
        """Best first. The types that are on record lead, so that the host shows a key that we know."""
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
        """Accept what the host shows, or raise HostKeyError. It is called again at every rekey."""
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
        """Whether the key in the certificate that was accepted would also have been accepted without it."""
        assert self.shown is not None
        verdict = known_without_certificate(self.shown, self._evidence) if self.verdict else None
        self.verdict = verdict or self.verdict
        return verdict is not None

    async def check_krl(self) -> None:
        """Raise if a binary revocation list has what was shown. That takes a program, so `judge` cannot do it."""
        revocations = self._evidence.revocations
        if self.shown is not None and revocations is not None and revocations.is_krl:
            for what, blob in self.shown.parts().items():
                if await in_thread(revocations.krl_revokes, blob):
                    raise revoked(self.lookup.hop, what, revocations.path) from None

    async def settle(self) -> None:
        """Finish the check and record a new key. Call it once the handshake has proved that the host holds the key."""
        assert self.shown is not None and self.verdict is not None
        await self.check_krl()
        held = Record(self.lookup.name, Marker.NONE, self.shown.key, "this process's memory")
        if self.verdict.basis is Basis.NEW:
            self.verdict = await self._record(held)
            self._memory.recorded = held
        self._memory.proved = held
        key_type = held.key.get_algorithm()
        if self.lookup.hop.pins and key_type not in (_FIRST_TYPE, *self._evidence.pinned_types):
            await in_thread(pin_types.remember, held.key.get_fingerprint(), key_type)

    async def _record(self, held: Record) -> Verdict:
        lookup = self.lookup
        present = await self._append(held)
        if not present:
            log.info("Recorded the host key of %s, %s, in %s.", lookup.hop, describe(held.key), lookup.file)
            return Verdict(Basis.RECORDED, lookup.file or "")
        if all(record.key != held.key for record in present):
            raise changed(lookup, held.key, present[0])
        return Verdict(Basis.KNOWN, present[0].where)

    async def _append(self, held: Record) -> list[Record]:
        """Returns what stands in place of a new line: another process's, or the key that this process holds."""
        lookup = self.lookup
        key = held.key
        try:
            if lookup.file is None:
                raise OSError(0, "no known_hosts file is configured")
            hashed = lookup.hop.config.hash_known_hosts
            return await in_thread(known_hosts.append, lookup.file, lookup.name, key, hashed)
        except OSError as error:
            if files.is_passing(error):
                raise files.Unavailable(f"Cannot record the host key in {lookup.file}", error) from None
            problem = f"Cannot record the host key of {lookup.hop} in {lookup.file or 'a file'}: {error.strerror}."
        if self._evidence.recording:
            raise HostKeyError(f"{problem} Name a writable file with --known-hosts.")
        first = _unsaved.setdefault((lookup.file, lookup.name), held)
        if first is held:
            log.warning("%s Holding %s for this process only.", problem, describe(key))
        return [first]
