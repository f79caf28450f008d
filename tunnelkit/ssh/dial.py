"""Dialling a route hop by hop. Whatever goes wrong leaves here as a TunnelError that names the hop."""

import asyncio
import getpass
import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, cast

import asyncssh
from asyncssh.packet import PacketDecodeError

from tunnelkit.config.secrets import printable
from tunnelkit.errors import ChangedHostKeyError, GatewayError, HostKeyError, TunnelError, UnknownHostKeyError
from tunnelkit.events import Prompt, PromptHandler, ask
from tunnelkit.ssh import algorithms
from tunnelkit.ssh.carrier import Carrier, Trace
from tunnelkit.ssh.keyring import Keyring, KeySearch
from tunnelkit.ssh.link import Link
from tunnelkit.ssh.login import KeyProved, Login, LoginMemory
from tunnelkit.ssh.route import Hop
from tunnelkit.ssh.trust import CertificateRejected, HostTrust, describe

log = logging.getLogger(__name__)

_MAX_BANNER = 255  # a server that has sent more than its version line has begun the key exchange

# Left to itself asyncssh reads ~/.ssh, asks the agent and trusts by its own rules. Each of these switches that off.
_NOTHING_IMPLICIT: dict[str, Any] = {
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


@dataclass
class _Known:
    """What is remembered of a hop from one dial to the next."""

    trust: HostTrust
    login: LoginMemory = field(default_factory=LoginMemory)


def log_step(hop: Hop, step: str, detail: str) -> None:
    log.debug("%s: %s: %s", hop, step, detail)


class Dialler:
    def __init__(self, route: Sequence[Hop], on_prompt: PromptHandler | None, trace: Trace = log_step) -> None:
        self.route = route
        self.keyring = Keyring()
        self.agent_path: str | None = None
        """The socket that the gateway's agent requests are sent to, if forwarding is on."""
        self._on_prompt, self._trace = on_prompt, trace
        self._known = [_Known(HostTrust(hop)) for hop in route]
        self._clock: asyncio.Timeout | None = None
        give_asyncssh_an_account()

    async def dial(self) -> Link:
        """Connect and log in to every hop. Returns the link to the gateway, or raises having closed all."""
        self.keyring.forget_reads()
        link = await self._dial(self._known)
        assert link is not None
        return link

    async def record_key(self) -> HostTrust:
        """Have the gateway prove its host key, and record it, without logging in to it."""
        trust, via = HostTrust(self.route[-1], record=True), await self._dial(self._known[:-1])
        try:
            await self._negotiate(_Known(trust), via, log_in=False)
        except KeyProved:
            pass
        finally:
            if via is not None:
                await via.aclose()
        return trust

    async def _dial(self, hops: Sequence[_Known]) -> Link | None:
        link = None
        try:
            for known in hops:
                link = await self._negotiate(known, link, log_in=True)
        except BaseException:
            if link is not None:
                await link.aclose()
            raise
        return link

    async def _negotiate(self, known: _Known, via: Link | None, log_in: bool) -> Link:
        """Connect to one hop, again if need be, until its host key is settled."""
        trust, hop = known.trust, known.trust.hop
        ruled_out: set[str] = set()
        mismatch: ChangedHostKeyError | None = None
        certificate = ""
        while True:
            try:
                return await self._connect(known, via, log_in, ruled_out)
            except CertificateRejected as error:
                if certificate or all(map(algorithms.is_certificate, algorithms.host_key_algorithms(hop))):
                    raise HostKeyError(f"The host key of {hop} cannot be verified: {error}. Tell its owner.") from None
                certificate = f"\nIts host certificate was not accepted: {error}."
                ruled_out |= set(filter(algorithms.is_certificate, algorithms.host_key_algorithms(hop)))
            except UnknownHostKeyError as error:
                if hop.policy != "ask" or trust.approved is not None or not await self._confirm(trust):
                    raise UnknownHostKeyError(f"{error}{certificate}") from None
            except ChangedHostKeyError as error:
                if not hop.pins or trust.shown is None or trust.shown.get_fingerprint() in hop.pins:
                    raise
                # A fingerprint does not say which of the host's keys it is of, so ask for its others in turn.
                mismatch, shown = mismatch or error, trust.shown.get_algorithm()
                others = {a for a in algorithms.host_key_algorithms(hop) if algorithms.key_type(a) == shown}
                if others <= ruled_out:
                    raise mismatch from None
                ruled_out |= others
            except GatewayError:
                if mismatch and trust.shown is None:  # it has no other
                    raise mismatch from None
                raise

    async def _confirm(self, trust: HostTrust) -> bool:
        assert trust.shown is not None
        text = (
            f"The {trust.hop} is unknown. Its host key is {describe(trust.shown)}.\n"
            "Trust it? Type yes, no or the fingerprint: "
        )
        answer = (await self._ask(trust.hop, Prompt("host_key", text, trust.hop.config.hostname, True)) or "").strip()
        if answer.lower() in ("yes", "y") or answer == trust.shown.get_fingerprint():
            trust.approved = trust.shown
        return trust.approved is not None

    async def _connect(self, known: _Known, via: Link | None, log_in: bool, ruled_out: set[str]) -> Link:
        trust, hop, config = known.trust, known.trust.hop, known.trust.hop.config
        options: dict[str, Any] = _NOTHING_IMPLICIT | algorithms.transport_options(hop)
        options |= {"rekey_bytes": config.rekey_bytes or (), "rekey_seconds": config.rekey_seconds or ()}
        keys = KeySearch(self.keyring, hop, lambda prompt: self._ask(hop, prompt))
        carrier, settled = Carrier(hop, via, self._trace), False

        async def settle() -> None:
            nonlocal settled
            if not settled:
                settled = True
                await trust.commit()
                assert trust.shown is not None
                self._trace(hop, "host key", f"{describe(trust.shown)}, {trust.verdict}")

        login = Login(trust, keys if log_in else None, known.login, lambda prompt: self._ask(hop, prompt), settle)
        try:
            try:
                if log_in:
                    await keys.load_given()
                async with asyncio.timeout(hop.connect_timeout) as self._clock:
                    offer = [a for a in await trust.prepare(await carrier.resolve()) if a not in ruled_out]
                    if not offer:
                        raise GatewayError(f"No host key algorithm is left to offer {hop}. Check HostKeyAlgorithms.")
                    connection = await asyncssh.connect(
                        trust.host,  # the name that a host certificate must carry
                        config.port,
                        tunnel=cast(Any, carrier),
                        username=config.user,
                        client_factory=lambda: login,
                        server_host_key_algs=offer,
                        preferred_auth=list(config.preferred_authentications) or ["none"],
                        agent_forwarding=(hop.is_gateway and self.agent_path) or False,
                        **options,
                    )
            finally:
                self._clock = None
                keys.close()
                if login.proved:
                    await settle()
        except BaseException as error:
            carrier.wire.abort()
            if carrier.wire.ssh is not None:
                carrier.wire.ssh.abort()
            if carrier.proxy is not None:
                await carrier.proxy.aclose()
            if not isinstance(error, asyncssh.Error | PacketDecodeError | OSError):  # the rest are no network's doing
                raise
            raise _explained(error, hop, carrier, login) from error
        self._trace(hop, "login", f"as {config.user}" + "".join(f" with {how}" for how in login.offered[-1:]))
        return Link(hop, connection, carrier.wire, login, via or carrier.proxy)

    async def _ask(self, hop: Hop, prompt: Prompt) -> str | None:
        """Ask a person, with the connect timeout stopped meanwhile."""
        handler, clock, loop = self._on_prompt, self._clock, asyncio.get_running_loop()
        if handler is None or hop.config.batch_mode or (clock and clock.expired()):
            return None
        left = (clock.when() or 0) - loop.time() if clock else 0
        if clock:
            clock.reschedule(None)
        try:
            return await ask(handler, prompt)
        finally:
            if clock and clock is self._clock:
                clock.reschedule(loop.time() + left)


def _explained(error: Exception, hop: Hop, carrier: Carrier, login: Login) -> TunnelError:
    detail = printable(str(getattr(error, "reason", None) or error))
    if isinstance(error, OSError) and error.errno:
        detail = os.strerror(error.errno)
    if isinstance(error, asyncssh.PermissionDenied):
        return login.rejection()
    if isinstance(error, asyncssh.HostKeyNotVerifiable):
        return CertificateRejected(detail.rpartition(" for host ")[0].lower())
    if isinstance(error, asyncssh.KeyExchangeFailed) and "hash mismatch" in detail:
        return HostKeyError(
            f"The {hop} showed a host key, but could not prove that it holds it. "
            "Someone may be intercepting the connection: tell the host's owner."
        )
    if login.proved and isinstance(error, asyncssh.DisconnectError) and "authentication" in detail.lower():
        return login.rejection(f" ({detail.lower()})")

    hung_up = isinstance(error, asyncssh.ConnectionLost | ConnectionError)
    if isinstance(error, TimeoutError):
        waited = f"timed out after {hop.connect_timeout:g} s"
        if carrier.step == "dns":
            message = f"Resolving the name of {hop} {waited} (DNS). Check your network and VPN."
        elif carrier.step == "tcp":
            message = f"Connecting to {hop} {waited}. Check the address, your VPN, and any firewall on the way."
        elif not carrier.wire.received:
            message = f"The {hop} took the connection but stayed silent: {waited}. Check that this is its SSH port."
        else:
            stage = "login" if login.proved else "SSH handshake"
            message = f"The {stage} with {hop} {waited}. If it is slow, or a key needs a touch, raise connect_timeout."
    elif isinstance(error, asyncssh.KeyExchangeFailed):
        message = (
            f"Key exchange with {hop} failed: {detail.partition(', sent ')[0]}. "
            + (f"It offers {detail.rpartition(' received ')[2]}; " if " received " in detail else "")
            + "older algorithms are allowed in ssh_config, as in HostKeyAlgorithms +ssh-rsa."
        )
    elif carrier.proxy and not carrier.wire.received:
        message = f"The connection to {hop} ended before any SSH server answered. Try its ProxyCommand in a shell."
    elif hung_up and carrier.wire.received > _MAX_BANNER and not login.proved:
        message = (
            f"The {hop} hung up in the SSH handshake. If it always does, it has no algorithm in common with "
            "tunnelkit: older ones are allowed in ssh_config, as in HostKeyAlgorithms +ssh-rsa."
        )
    elif carrier.step == "ssh":
        message = (
            f"The connection to {hop} ended {'during login' if login.proved else 'before login'}: {detail}. "
            "Check that this is an SSH port; a server that is busy, or has blocked you for now, also does this."
        )
    else:
        message = f"Cannot connect to {hop}: {detail}. Check the address, your network and VPN."
    return GatewayError(message + (carrier.proxy.report if carrier.proxy else ""))


def give_asyncssh_an_account() -> None:
    """asyncssh insists on a user name and a home, though it uses neither. A uid in a container may have none."""
    try:
        getpass.getuser()
    except (KeyError, OSError):
        os.environ["LNAME"] = "nobody"  # the variable of getpass's that nothing else reads
    if os.path.expanduser("~") == "~":
        os.environ["HOME"] = "/nonexistent"
