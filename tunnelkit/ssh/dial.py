"""One attempt to connect and log in to one hop, which is a gateway or a jump host.

Whatever the network or the hop does wrong is raised from here as a TunnelError that names the hop.
"""

import contextlib
import logging
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from functools import partial

import anyio
import asyncssh

from tunnelkit.errors import GatewayError, HostKeyError, TunnelError, reworded
from tunnelkit.model.events import Audience, Notice, PromptHandler, log_notice
from tunnelkit.runtime.tasks import alongside
from tunnelkit.runtime.threads import in_thread
from tunnelkit.ssh import algorithms, asyncssh_compat
from tunnelkit.ssh.carrier import Carrier, Trace
from tunnelkit.ssh.chain import Hop
from tunnelkit.ssh.client import Client
from tunnelkit.ssh.clock import TICK, DialClock, Wait
from tunnelkit.ssh.failures import explain
from tunnelkit.ssh.link import NETWORK_ERRORS, Link
from tunnelkit.ssh.login import kerberos
from tunnelkit.ssh.login.approval import Approval
from tunnelkit.ssh.login.keyring import Keyring
from tunnelkit.ssh.login.login import Login
from tunnelkit.ssh.login.person import Person
from tunnelkit.ssh.login.search import KeySearch
from tunnelkit.ssh.memory import HopMemory
from tunnelkit.ssh.pace import Permit
from tunnelkit.ssh.supplies import Supplies
from tunnelkit.ssh.trust.check import HostCheck
from tunnelkit.ssh.trust.judge import describe
from tunnelkit.ssh.turns import Turns

log = logging.getLogger(__name__)

# Left to itself asyncssh reads ~/.ssh, asks the agent and trusts by its own rules. These options switch that off.
_NOTHING_IMPLICIT: dict[str, object] = {
    "config": None,
    "known_hosts": ([], [], []),
    "client_keys": None,
    "agent_path": None,
    "x509_trusted_certs": None,
    "x509_trusted_cert_paths": [],
    "gss_host": None,
    "host_based_auth": False,
    "login_timeout": 0,
    "utf8_decode_errors": "replace",
}

_MAX_LAST_WORDS = 500


def log_step(hop: Hop, step: str, detail: str) -> None:
    """Log a step of a dial at DEBUG. This is the usual `Trace`."""
    log.debug("%s: %s: %s", hop, step, detail)


@dataclass(frozen=True)
class DialContext:
    """What a tunnel provides for every dial to a gateway."""

    on_prompt: PromptHandler | None = None
    on_notice: Callable[[Notice], None] = log_notice
    trace: Trace = log_step
    keyring: Keyring = field(default_factory=Keyring)
    supplies: Supplies = field(default_factory=Supplies)
    agent_path: str | None = None
    """The socket that the gateway's agent requests are sent to, if the agent is forwarded."""
    is_unattended: bool = False
    """Whether the dial must disturb nobody. It then shows no prompt, and does not try keyboard-interactive."""
    wants_only_key: bool = False
    """Whether to record the gateway's host key in place of logging in to it. Jump hosts are logged in to as usual."""


class _KeyProved(Exception):
    """Ends a connection that was made only to see the host's key."""


class DialAttempt:
    """Owns one connection until it has become a link, with its carrier, clock, host check and login. It is used once.

    Its background work runs within `run`, so a crash there is raised from that.
    """

    def __init__(self, memory: HopMemory, via: Link | None, context: DialContext, permit: Permit, turns: Turns) -> None:
        assert permit.reads is not None
        self._hop = memory.hop
        self._memory = memory
        self._context = context
        self._contact = permit.contact
        self._turns = turns
        self._clock = DialClock(memory.hop)
        self.person = Person(memory, Audience(context.on_prompt, context.on_notice), self._clock, turns)
        self._carrier = Carrier(
            memory, via, context.supplies.connection, permit.contact, context.trace, self._proxy_spoke
        )
        self._keys = KeySearch(memory.hop, context.keyring, context.supplies, permit.reads, self.person, self._clock)
        ticket = kerberos.Ticket(memory.hop, permit.reads)
        self._login = Login(memory, self._keys, ticket, self.person, context.is_unattended)
        self._approval = Approval(memory, self._login, self.person, self._clock, self._carrier.wire)
        self._settling = anyio.Lock()
        self._is_proved = self._is_settled = False
        self._wants_login = not (context.wants_only_key and memory.hop.is_gateway)
        self.check: HostCheck | None = None
        self.link: Link | None = None

    async def run(self, ruled_out: Collection[str], approved: asyncssh.SSHKey | None) -> None:
        """Connect and log in, and leave the result in `link`. Raises TunnelError, having closed everything.

        The host key algorithms in `ruled_out` are not offered. A person has said to trust the `approved` key.
        If the context wants only the gateway's key, this records that key, hangs up, and leaves no link.
        """
        try:
            async with alongside(self._keep_time, self._keys.agent.list_when_wanted):
                if self._wants_login:
                    await self._keys.load_given()
                    with self._clock.stopped():
                        await self._login.ticket.find()
                client = await self._handshake(ruled_out, approved)
            await self._settle()
        except BaseException as error:
            if not isinstance(error, Exception):
                self._approval.abandoned()
            self._turns.give_back(self.person)
            self._carrier.note_reach(error)
            self._contact.was_answered_by_person |= self._login.sent_typed_answer
            await self._carrier.abort()
            # Even after a failure, a key that was proved is recorded, and one that is revoked is the error to raise.
            if self.check is not None and isinstance(error, (HostKeyError, *NETWORK_ERRORS)):
                await (self._settle() if self._is_proved else self.check.check_krl())
            if isinstance(error, NETWORK_ERRORS):
                raise self._failure(error) from error
            raise
        finally:
            self._keys.agent.close()

        if not self._wants_login:
            return await self._carrier.abort()
        # A dial that has logged in to its gateway keeps the turn, so that the dials racing it never log in.
        if not self._hop.is_gateway:
            self._turns.give_back(self.person)
        how = "".join(f" with {last}" for last in self._login.offered[-1:])
        self._context.trace(self._hop, "login", f"as {self._hop.user}{how}")
        self._login.succeeded()
        self._approval.succeeded()
        self.link = Link(self._hop, self._carrier.wire.ssh, client, self._carrier.wire, self._carrier.beneath)

    async def _handshake(self, ruled_out: Collection[str], approved: asyncssh.SSHKey | None) -> Client:
        hop = self._hop
        addresses = await self._carrier.resolve()
        with self._clock.stopped():
            evidence = await in_thread(self._memory.host.gather, addresses)
        self.check = HostCheck(self._memory.host, replace(evidence, approved=approved, recording=not self._wants_login))
        offer = [name for name in self.check.algorithms_to_offer() if name not in ruled_out]
        if not offer:
            raise GatewayError(f"No host key algorithm is left to offer {hop}. Check HostKeyAlgorithms.")
        if hop.config.proxy_command is not None and not hop.has_connect_timeout:
            self._clock.wait_for(Wait.PROXY)
        client = Client(self.check, self._login, self._key_proved, self._server_answered)
        with contextlib.suppress(_KeyProved):
            await asyncssh_compat.connect(
                self.check.lookup.host,  # This is the name that a host certificate must carry.
                hop.config.port,
                tunnel=self._carrier,
                username=hop.config.user,
                client_factory=lambda: client,
                server_host_key_algs=offer,
                # Even where it is off, Kerberos is listed, to learn for an error's sake whether the server takes it.
                preferred_auth=list(dict.fromkeys([*hop.config.preferred_authentications, kerberos.METHOD])),
                agent_forwarding=(hop.is_gateway and self._context.agent_path) or False,
                rekey_bytes=hop.config.rekey_bytes or (),
                rekey_seconds=hop.config.rekey_seconds or (),
                **algorithms.transport_options(hop),
                **_NOTHING_IMPLICIT,
            )
        return client

    async def _keep_time(self) -> None:
        """Tick the clock until it raises TimeoutError.

        While the login is held back because a rival dial has the turn to log in, no time counts, and this polls for the
        turn instead.
        """
        while True:
            await anyio.sleep(TICK)
            if not self._carrier.wire.is_held:
                self._clock.tick()
                self._approval.watch()
            elif self._turns.try_to_take(self.person):
                self._carrier.wire.is_held = False
                self._carrier.wire.flush()

    def _key_proved(self) -> None:
        """Move on from the handshake to the login, now that the host has proved that it holds its key."""
        self._is_proved = True
        if not self._wants_login:
            raise _KeyProved
        if self._carrier.proxy is not None:
            self._carrier.proxy.take_terminal_back()
        wire = self._carrier.wire
        self._keys.agent.bind = partial(asyncssh_compat.bind_agent, wire.ssh)
        wire.note_end_of_handshake()
        self._clock.wait_for(Wait.VERDICT)
        # Even a login's first request can send a push to somebody's phone, so nothing goes out before our turn.
        wire.is_held = not self._turns.try_to_take(self.person)

    async def _server_answered(self) -> None:
        """Restart the wait for the server, and finish the host check before any credential is sent."""
        self._clock.wait_for(Wait.VERDICT)
        await self._settle()

    async def _settle(self) -> None:
        """Finish the host check, once. If that fails, it fails again for every caller, so no credential is sent."""
        assert self.check is not None and self.check.shown is not None
        async with self._settling:
            if not self._is_settled:
                with self._clock.stopped():
                    await self.check.settle()
                self._is_settled = True
                self._context.trace(self._hop, "host key", f"{describe(self.check.shown.key)}, {self.check.verdict}")

    def _proxy_spoke(self, text: str) -> None:
        """Show what a ProxyCommand has printed, and give it more time, as it may be waiting for a person.

        An empty `text` means that the command has taken over the terminal.
        """
        self.person.hear_proxy(text)
        if self._clock.waiting in (Wait.NETWORK, Wait.PROXY):
            self._approval.long_waits.discard(Wait.PROXY)
            self._clock.wait_for(Wait.PROXY)
            if self.person.proxy_gave_url or not text:
                self._turns.try_to_take(self.person)  # No further dial is started while the person signs in.

    def _failure(self, error: Exception) -> TunnelError:
        """Return the error to raise for one of NETWORK_ERRORS."""
        if isinstance(error, asyncssh.Error):  # This error stays as the cause, and may quote the user name.
            error.reason = self._hop.masked(error.reason)
            error.args = (error.reason,)
        failure = explain(error, self._hop, self._carrier, self._login if self._is_proved else None, self._clock)
        if isinstance(failure, GatewayError) and (said := self.person.latest_notice):
            failure = reworded(failure, f"{failure}\nIt had said: {said[-_MAX_LAST_WORDS:]}")
        was_cut = isinstance(error, asyncssh.ConnectionLost) or not isinstance(error, asyncssh.DisconnectError)
        return self._approval.judge(failure, was_turned_away=not was_cut)
