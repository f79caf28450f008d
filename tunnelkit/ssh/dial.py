"""One try at one hop. Whatever the network or the hop does wrong leaves here as a TunnelError that names the hop."""

import logging
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace

import anyio
import asyncssh

from tunnelkit.errors import GatewayError, HostKeyError, TunnelError, reworded
from tunnelkit.model.events import Notice, PromptHandler
from tunnelkit.runtime.tasks import TaskScope
from tunnelkit.runtime.threads import in_thread
from tunnelkit.ssh import algorithms, asyncssh_compat
from tunnelkit.ssh.carrier import Carrier, Trace
from tunnelkit.ssh.chain import Hop
from tunnelkit.ssh.client import Client, KeyProved
from tunnelkit.ssh.clock import DialClock, Wait
from tunnelkit.ssh.failures import explain
from tunnelkit.ssh.link import NETWORK_ERRORS, Link
from tunnelkit.ssh.login.agent import Bind
from tunnelkit.ssh.login.approval import Approval, ApprovalMemory
from tunnelkit.ssh.login.keyring import KeyReads, Keyring
from tunnelkit.ssh.login.login import Login, LoginMemory
from tunnelkit.ssh.login.person import Person
from tunnelkit.ssh.login.search import KeySearch
from tunnelkit.ssh.notices import NoticeMemory, Notices
from tunnelkit.ssh.pace import Permit
from tunnelkit.ssh.trust.check import HostCheck
from tunnelkit.ssh.trust.evidence import HostMemory
from tunnelkit.ssh.trust.judge import describe
from tunnelkit.ssh.turns import Turns

log = logging.getLogger(__name__)

# Left to itself asyncssh reads ~/.ssh, asks the agent and trusts by its own rules. Each of these switches that off.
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
    log.debug("%s: %s: %s", hop, step, detail)


class HopMemory:
    """What is remembered of one hop from one dial to the next."""

    def __init__(self, hop: Hop) -> None:
        self.hop = hop
        self.host = HostMemory(hop)
        self.login = LoginMemory()
        self.notices = NoticeMemory()
        self.approval = ApprovalMemory()
        self.needs_person = False
        """Whether the last login did."""


@dataclass(frozen=True)
class DialContext:
    """What the tries of one dial have in common, from the first hop to the gateway."""

    keyring: Keyring
    on_prompt: PromptHandler | None
    on_notice: Callable[[Notice], None]
    trace: Trace
    agent_path: str | None
    """The socket that the gateway's agent requests are sent to, if forwarding is on."""
    turns: Turns
    is_unattended: bool
    """Whether it must not disturb anybody. It then starts no keyboard-interactive round either."""
    reads: KeyReads
    permit: Permit


class DialAttempt:
    """Owns one connection until it has become a link: its carrier, clock, host check and login. It is used once.

    It changes the hop's memory only with what the host has proved or accepted, so several may run at once.
    """

    def __init__(self, memory: HopMemory, via: Link | None, context: DialContext) -> None:
        self._hop = memory.hop
        self._memory = memory
        self._context = context
        hop = memory.hop
        self.notices = Notices(hop, memory.notices, context.on_notice)
        self.clock = DialClock(hop.connect_timeout, hop.settings.login_timeout, self.notices.waiting)
        self.approval = Approval(memory.approval, self.clock, self.notices)
        self.person = Person(hop, context.on_prompt, self.clock, context.turns)
        self._carrier = Carrier(
            hop,
            via,
            context.permit.contact,
            context.trace,
            self._proxy_spoke,
            may_use_terminal=not memory.login.succeeded,
        )
        self._keys = KeySearch(hop, context.keyring, context.reads, self.person, self.clock)
        self._login = Login(hop, self._keys, memory.login, self.person, self.notices, context.is_unattended)
        self._queueing = TaskScope()
        self._client: Client | None = None
        self._settling = anyio.Lock()
        self._is_settled = False
        self.check: HostCheck | None = None

    async def log_in(self, ruled_out: Collection[str], approved: asyncssh.SSHKey | None) -> Link:
        """Connect and log in, or raise having closed all. `ruled_out` are host key algorithms not to offer."""
        connection = await self._connect(self._login, ruled_out, approved)
        assert connection is not None and self._client is not None
        if not self._hop.is_gateway:  # The winner of a race keeps the turn, so that no other gateway is logged in to.
            self._context.turns.give_back(self.person, wholly=True)
        self._memory.needs_person = self.approval.was_sought or self._login.needed_person
        how = "".join(f" with {last}" for last in self._login.offered[-1:])
        self._context.trace(self._hop, "login", f"as {self._hop.user}{how}")
        self.approval.succeeded()
        self._memory.notices.waits.clear()
        return Link(self._hop, connection, self._client, self._carrier.wire, self._carrier.beneath)

    async def record_key(self, ruled_out: Collection[str], approved: asyncssh.SSHKey | None) -> HostCheck:
        """Have the host prove its key, record that, and hang up."""
        await self._connect(None, ruled_out, approved)
        await self._carrier.abort()
        assert self.check is not None
        return self.check

    async def _connect(
        self, login: Login | None, ruled_out: Collection[str], approved: asyncssh.SSHKey | None
    ) -> asyncssh.SSHClientConnection | None:
        try:
            try:
                with self.clock.running():
                    if login is not None:
                        await self._keys.load_given()
                    connection = await self._handshake(login, ruled_out, approved)
            finally:
                self._keys.agent.close()
                self._queueing.cancel()
            await self.settle()
            return connection
        except BaseException as error:
            if not isinstance(error, Exception) and self._may_have_asked():  # It has lost a race.
                self._memory.needs_person = True
            self._context.turns.give_back(self.person, wholly=True)
            self._carrier.note_reach(error)
            self._context.permit.contact.was_answered_by_person |= self._login.sent_typed_answer
            await self._carrier.abort()
            if isinstance(error, (HostKeyError, *NETWORK_ERRORS)):
                await self._finish_check()
            if isinstance(error, NETWORK_ERRORS):
                raise self._failure(error) from error
            raise

    async def _handshake(
        self, login: Login | None, ruled_out: Collection[str], approved: asyncssh.SSHKey | None
    ) -> asyncssh.SSHClientConnection | None:
        hop = self._hop
        addresses = await self._carrier.resolve()
        with self.clock.stopped():
            evidence = await in_thread(self._memory.host.gather, addresses)
        self.check = HostCheck(self._memory.host, replace(evidence, approved=approved, recording=login is None))
        offer = [name for name in self.check.algorithms_to_offer() if name not in ruled_out]
        if not offer:
            raise GatewayError(f"No host key algorithm is left to offer {hop}. Check HostKeyAlgorithms.")
        if hop.config.proxy_command is not None and not hop.has_connect_timeout:
            self.clock.wait_for(Wait.PROXY)
        self._client = client = Client(self.check, login, self)
        try:
            return await asyncssh_compat.connect(
                self.check.lookup.host,  # This is the name that a host certificate must carry.
                hop.config.port,
                tunnel=self._carrier,
                username=hop.config.user,
                client_factory=lambda: client,
                server_host_key_algs=offer,
                preferred_auth=list(hop.config.preferred_authentications) or ["none"],
                agent_forwarding=(hop.is_gateway and self._context.agent_path) or False,
                rekey_bytes=hop.config.rekey_bytes or (),
                rekey_seconds=hop.config.rekey_seconds or (),
                **algorithms.transport_options(hop),
                **_NOTHING_IMPLICIT,
            )
        except KeyProved:
            return None

    def begin_login(self, bind_agent: Bind) -> None:
        """The host has proved its key. Even the first request of a login can set off a push, so it waits its turn."""
        if self._carrier.proxy is not None:
            self._carrier.proxy.take_terminal_back()
        self._keys.agent.bind_with(bind_agent)
        self._carrier.wire.note_end_of_handshake()
        self.clock.allow_for_path(self._carrier.wire.handshake_seconds, lambda: bool(self._carrier.wire.unsent))
        self.clock.wait_for(Wait.VERDICT)
        if not self._context.turns.try_to_take(self.person):
            self._carrier.wire.hold_output()
            self._queueing.spawn(self._wait_for_turn)

    async def _wait_for_turn(self) -> None:
        await self.person.take_turn()
        self._carrier.wire.release_output()

    async def settle(self) -> None:
        """Finish the host check, once. If that fails, it fails again for every caller."""
        assert self.check is not None and self.check.shown is not None
        async with self._settling:
            if not self._is_settled:
                with self.clock.stopped():
                    await self.check.settle()
                self._is_settled = True
                self._context.trace(self._hop, "host key", f"{describe(self.check.shown.key)}, {self.check.verdict}")

    def _may_have_asked(self) -> bool:
        """Of a login that did not end. One that has never succeeded may have set off a push with no sign at all."""
        has_begun = self.clock.waiting in (Wait.VERDICT, Wait.AGENT) and not self._carrier.wire.is_held
        return self.notices.proxy_gave_url or (has_begun and not self._memory.login.succeeded)

    async def _finish_check(self) -> None:
        """After a failure, a key that was proved is still recorded, and one that is revoked is the error to raise."""
        if self._client is not None and self._client.proved:
            await self.settle()
        elif self.check is not None:
            await self.check.check_krl()

    def _proxy_spoke(self, text: str) -> None:
        """A proxy that has something to say is alive, and may be waiting for the person."""
        if self.clock.waiting in (Wait.NETWORK, Wait.PROXY):
            self.clock.long_waits.discard(Wait.PROXY)
            self.clock.wait_for(Wait.PROXY)
        self.notices.from_proxy(text)
        if self.clock.waiting is Wait.PROXY and (self.notices.proxy_gave_url or not text):
            self._context.turns.try_to_take(self.person)  # No further dial is started while the person signs in.

    def _failure(self, error: Exception) -> TunnelError:
        """The error to raise for one of NETWORK_ERRORS."""
        if isinstance(error, asyncssh.Error):  # It stays as the cause, and may quote the user name.
            error.reason = self._hop.masked(error.reason)
            error.args = (error.reason,)
        proved = self._client is not None and self._client.proved
        failure = explain(error, self._hop, self._carrier, self._login if proved else None, self.clock)
        if isinstance(failure, GatewayError) and self.notices.latest:
            failure = reworded(failure, f"{failure}\nIt had said: {self.notices.latest[-_MAX_LAST_WORDS:]}")
        was_cut = isinstance(error, asyncssh.ConnectionLost) or not isinstance(error, asyncssh.DisconnectError)
        return self.approval.judge(failure, was_turned_away=not was_cut)
