"""The entry point for dialling a gateway, which connects to each of its jump hosts in turn and then to it."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import asyncssh

from tunnelkit.errors import GatewayError, HostKeyError, TunnelError, UnknownHostKeyError, reworded
from tunnelkit.runtime.threads import in_thread
from tunnelkit.ssh import algorithms, pace
from tunnelkit.ssh.chain import Hop
from tunnelkit.ssh.contact import digest, sealed, stops
from tunnelkit.ssh.dial import DialAttempt, DialContext
from tunnelkit.ssh.link import Link
from tunnelkit.ssh.login import askpass
from tunnelkit.ssh.login.keyring import KeyReads
from tunnelkit.ssh.login.login import OutOfTries
from tunnelkit.ssh.memory import HopMemory
from tunnelkit.ssh.trust.check import HostCheck
from tunnelkit.ssh.trust.evidence import HostMemory
from tunnelkit.ssh.trust.judge import CertificateRejected, NotAskedAbout, PinMismatch, describe
from tunnelkit.ssh.turns import Turns

_MAX_KEYS_ASKED_ABOUT = 4
"""How often one dial reconnects so that KnownHostsCommand can be run for the key that the host has shown."""


class Gateway:
    """One tunnel's way to a gateway, with what it remembers of each hop from one dial to the next.

    All the state of a single connection is in a DialAttempt, so dials may overlap.
    """

    def __init__(self, chain: Sequence[Hop], context: DialContext | None = None) -> None:
        self._hops = _memories(chain)
        self._context = context or DialContext()
        self._latest: pace.Permit | None = None
        """The permit of the latest dial that has ended, however it did."""
        self._failed: pace.Permit | None = None
        self.replan: Callable[[], Sequence[Hop]] | None = None
        """A function that gives the chain anew before each dial, if set. ssh_config may depend on the network."""

    def __str__(self) -> str:
        return str(self.hop)

    @property
    def hop(self) -> Hop:
        """The last hop of the chain, which is the gateway itself."""
        return self._hops[-1].hop

    @property
    def needs_person(self) -> bool:
        """Whether the last login to any of the hops involved a person."""
        return any(memory.needs_person for memory in self._hops)

    async def dial(
        self, turns: Turns | None = None, unattended: bool = False, may_begin: Callable[[], bool] = lambda: True
    ) -> Link:
        """Wait until the pace allows a dial and `may_begin()` is true, then connect and log in to every hop.

        Returns the link to the gateway, which the caller closes, or raises TunnelError having closed everything.
        Dials that race share their `turns`. An `unattended` dial asks nobody anything.
        """
        if self.replan is not None:
            chain = await in_thread(self.replan)
            if [hop.config for hop in chain] != [memory.hop.config for memory in self._hops]:
                self._hops = _memories(chain)
        try:
            attempt = await self._dial(turns or Turns(), unattended, may_begin)
        except OutOfTries as first:
            if not self._context.supplies.tries_every_key:
                raise
            self._hops[-1].spent_keys |= first.offered
            try:
                return await self.dial(turns, unattended, may_begin)
            except TunnelError as error:
                raise reworded(error, f"{str(first).splitlines()[0]}\n{error}") from error.__cause__
        assert attempt.link is not None
        return attempt.link

    async def record_key(self) -> HostCheck:
        """Have the gateway prove its host key, and record the key, without logging in to it. Raises TunnelError."""
        attempt = await self._dial(Turns(), False, lambda: True, wants_only_key=True)
        assert attempt.check is not None
        return attempt.check

    async def may_be_accepted(self) -> bool:
        """Whether a rejected login is worth repeating: its keys have changed, or another tunnel got in with them."""
        assert self._failed is not None and self._failed.reads is not None
        return pace.was_accepted_since(self._failed) or await self._failed.reads.have_changed()

    async def _dial(
        self, turns: Turns, unattended: bool, may_begin: Callable[[], bool], wants_only_key: bool = False
    ) -> DialAttempt:
        """Log in to each hop through the one before, and return the attempt that succeeded at the gateway."""
        hops, supplies = self._hops, self._context.supplies
        on_prompt = None if unattended else self._context.on_prompt or (askpass.ask if askpass.is_forced() else None)
        context = replace(self._context, on_prompt=on_prompt, is_unattended=unattended, wants_only_key=wants_only_key)
        remembered = [(each.has_logged_in, each.needed_answers, sealed(each.password)) for each in hops]
        keys = (supplies.first_keys, supplies.last_keys, sorted(hops[-1].spent_keys))
        way_in = supplies.connection and id(supplies)
        manner = digest(unattended, on_prompt is None, remembered)
        permit = pace.Permit(stops([each.hop for each in hops], manner, way_in, keys), KeyReads(), self._latest)
        link: Link | None = None
        try:
            async with pace.permitted(permit, may_begin):
                for memory in hops:
                    attempt = await _reach(memory.hop, partial(DialAttempt, memory, link, context, permit, turns))
                    if attempt.link is not None:
                        link = attempt.link
                        permit.logged_in(link)
                self._latest = permit
                return attempt
        except TunnelError:
            self._latest = self._failed = permit
            raise
        finally:
            # If the gateway was not logged in to, no link of its own will close the links to the jump hosts.
            if link is not None and permit.stops:
                await link.aclose()


def _memories(chain: Sequence[Hop]) -> list[HopMemory]:
    return [HopMemory(hop, HostMemory(hop)) for hop in chain]


async def _reach(hop: Hop, new_attempt: Callable[[], DialAttempt]) -> DialAttempt:
    """Connect to one hop, and return the attempt that succeeded.

    Some questions about a host key take another connection: to see the plain key behind a certificate, to see a key of
    another type for a pin, or to go on after a person or KnownHostsCommand has been asked.
    """
    offered = algorithms.host_key_algorithms(hop)
    ruled_out: set[str] = set()
    approved: asyncssh.SSHKey | None = None
    first_mismatch: PinMismatch | None = None
    about_certificate = ""
    keys_asked_about = 0
    while True:
        attempt = new_attempt()
        try:
            await attempt.run(ruled_out, approved)
            return attempt
        except NotAskedAbout as error:
            keys_asked_about += 1
            if keys_asked_about > _MAX_KEYS_ASKED_ABOUT:
                raise HostKeyError(str(error)) from None
        except CertificateRejected as error:
            if about_certificate or all(map(algorithms.is_certificate, offered)):
                raise HostKeyError(f"The host key of {hop} cannot be verified: {error}. Tell its owner.") from None
            about_certificate = f"\nIts host certificate was not accepted: {error}."
            ruled_out.update(filter(algorithms.is_certificate, offered))
        except UnknownHostKeyError as error:
            if hop.policy != "ask" or approved is not None or not await _is_approved(hop, attempt):
                raise UnknownHostKeyError(f"{error}{about_certificate}") from None
            approved = _shown_key(attempt)
        except PinMismatch as error:
            # A fingerprint does not say which of the host's keys it belongs to, so the others are asked for in turn.
            first_mismatch = first_mismatch or error
            shown = _shown_key(attempt)
            same_type = {name for name in offered if shown and algorithms.key_type(name) == shown.get_algorithm()}
            if same_type <= ruled_out:
                raise first_mismatch from None
            ruled_out |= same_type
        except GatewayError:
            if first_mismatch and _shown_key(attempt) is None:  # The host has no other key.
                raise first_mismatch from None
            raise


def _shown_key(attempt: DialAttempt) -> asyncssh.SSHKey | None:
    return attempt.check.shown.key if attempt.check and attempt.check.shown else None


async def _is_approved(hop: Hop, attempt: DialAttempt) -> bool:
    key = _shown_key(attempt)
    assert key is not None
    text = f"The {hop} is unknown. Its host key is {describe(key)}.\nTrust it? Type yes, no or the fingerprint: "
    answer = (await attempt.person.ask("host_key", text, echo=True) or "").strip()
    return answer.lower() in ("yes", "y") or answer == key.get_fingerprint()
