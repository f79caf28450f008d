"""A gateway, and the way to it hop by hop."""

import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Sequence
from typing import TypeVar

import asyncssh

from tunnelkit.errors import GatewayError, HostKeyError, TunnelError, UnknownHostKeyError
from tunnelkit.model.events import Notice, PromptHandler, log_notice
from tunnelkit.runtime.threads import in_thread
from tunnelkit.ssh import algorithms, pace
from tunnelkit.ssh.carrier import Trace
from tunnelkit.ssh.chain import Hop
from tunnelkit.ssh.contact import digest, stops
from tunnelkit.ssh.dial import DialAttempt, DialContext, HopMemory, log_step
from tunnelkit.ssh.link import Link
from tunnelkit.ssh.login import askpass
from tunnelkit.ssh.login.keyring import KeyReads, Keyring
from tunnelkit.ssh.trust.check import HostCheck
from tunnelkit.ssh.trust.judge import CertificateRejected, NotAskedAbout, PinMismatch, describe
from tunnelkit.ssh.turns import Turns

T = TypeVar("T")

_MAX_KEYS_ASKED_ABOUT = 4

Goal = Callable[[DialAttempt, Collection[str], asyncssh.SSHKey | None], Awaitable[T]]
"""What a try is for: `DialAttempt.log_in` or `DialAttempt.record_key`."""


class Gateway:
    """Owns what is remembered from one dial to the next: proved host keys, decrypted keys and a typed password.

    All that belongs to one try is in a DialAttempt, so dials may overlap. A tunnel's gateways share their `keyring`.
    """

    def __init__(
        self,
        chain: Sequence[Hop],
        on_prompt: PromptHandler | None = None,
        trace: Trace = log_step,
        agent_path: str | None = None,
        on_notice: Callable[[Notice], None] = log_notice,
        keyring: Keyring | None = None,
    ) -> None:
        self.hop = chain[-1]
        self._hops = [HopMemory(hop) for hop in chain]
        self._keyring = keyring or Keyring()
        self._on_prompt = on_prompt or (askpass.ask if askpass.is_forced() else None)
        self._on_notice = on_notice
        self._trace = trace
        self._agent_path = agent_path
        self._failed: pace.Permit | None = None
        self.replan: Callable[[], Sequence[Hop]] | None = None
        """If set, it is asked for the chain before each dial: ssh_config may depend on which network we are on."""

    def __str__(self) -> str:
        return str(self.hop)

    @property
    def needs_person(self) -> bool:
        """Whether the last login to any of its hops did."""
        return any(memory.needs_person for memory in self._hops)

    async def dial(
        self, turns: Turns | None = None, unattended: bool = False, may_begin: Callable[[], bool] = lambda: True
    ) -> Link:
        """Wait until the pace allows a dial and `may_begin()` is true, then connect and log in to every hop.

        Returns the link to the gateway, which the caller closes, or raises TunnelError having closed everything.
        Dials that race share their `turns`. An `unattended` dial asks nobody anything.
        """
        if self.replan is not None:
            self._follow(await in_thread(self.replan))
        async with self._paced(turns or Turns(), unattended, may_begin) as context:
            link = await _through(self._hops, context)
        assert link is not None
        return link

    async def may_be_accepted(self) -> bool:
        """Whether the login that failed last is worth repeating: its keys have changed, or another tunnel got in."""
        permit = self._failed
        assert permit is not None and permit.reads is not None
        return pace.was_accepted(permit.stops[0], since=permit.asked_at) or await permit.reads.have_changed()

    async def record_key(self) -> HostCheck:
        """Have the gateway prove its host key, and record the key, without logging in. Raises TunnelError."""
        async with self._paced(Turns(), False, lambda: True) as context:
            via = await _through(self._hops[:-1], context)
            try:
                return await _reach(self._hops[-1], via, context, DialAttempt.record_key)
            finally:
                if via is not None:
                    await via.aclose()

    def _follow(self, chain: Sequence[Hop]) -> None:
        if [hop.config for hop in chain] != [memory.hop.config for memory in self._hops]:
            self.hop = chain[-1]
            self._hops = [HopMemory(hop) for hop in chain]

    @contextlib.asynccontextmanager
    async def _paced(self, turns: Turns, unattended: bool, may_begin: Callable[[], bool]) -> AsyncIterator[DialContext]:
        on_prompt = None if unattended else self._on_prompt
        manner = digest(unattended, on_prompt is None, [(each.login, each.login.password) for each in self._hops])
        permit = pace.Permit(stops([memory.hop for memory in self._hops], manner), reads := KeyReads())
        try:
            async with pace.permitted(permit, may_begin):
                yield DialContext(
                    self._keyring,
                    on_prompt,
                    self._on_notice,
                    self._trace,
                    self._agent_path,
                    turns,
                    unattended,
                    reads,
                    permit,
                )
        except TunnelError:
            self._failed = permit
            raise


async def _through(hops: Sequence[HopMemory], context: DialContext) -> Link | None:
    link = None
    try:
        for memory in hops:
            link = await _reach(memory, link, context, DialAttempt.log_in)
            context.permit.logged_in(link)
    except BaseException:
        if link is not None:
            await link.aclose()
        raise
    return link


async def _reach(memory: HopMemory, via: Link | None, context: DialContext, goal: Goal[T]) -> T:
    """Try one hop, again if need be, until its host key is settled."""
    hop = memory.hop
    offered = algorithms.host_key_algorithms(hop)
    ruled_out: set[str] = set()
    approved: asyncssh.SSHKey | None = None
    first_mismatch: PinMismatch | None = None
    about_certificate = ""
    keys_asked_about = 0
    while True:
        attempt = DialAttempt(memory, via, context)
        try:
            return await goal(attempt, ruled_out, approved)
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
            # A fingerprint does not say which of the host's keys it is of, so ask for its others in turn.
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
