"""Telling a person why a dial failed, and what to do about it.

asyncssh and servers give some causes only in words, so this is the one place that reads their messages.
"""

import os

import asyncssh

from tunnelkit.errors import GatewayError, HostKeyError, ProxyCommandError, TunnelError
from tunnelkit.model.secrets import printable
from tunnelkit.runtime import files
from tunnelkit.ssh import algorithms
from tunnelkit.ssh.carrier import Carrier, Stage
from tunnelkit.ssh.chain import Hop
from tunnelkit.ssh.clock import DialClock, Wait
from tunnelkit.ssh.login.login import Login
from tunnelkit.ssh.trust.judge import CertificateRejected

_MAX_VERSION_LINE = 255
"""A server that has sent more bytes than this has begun the key exchange."""
_NO_ALGORITHMS = ("ext-info-", "kex-strict-")
"""Servers list these markers of protocol extensions among their key exchanges."""


def explain(error: Exception, hop: Hop, carrier: Carrier, login: Login | None, clock: DialClock) -> TunnelError:
    """Return the error to raise for an exception from asyncssh or a socket. `login` is None if the host has not proved
    its key.
    """
    detail = printable(hop.masked(str(getattr(error, "reason", None) or error)))
    if isinstance(error, OSError) and error.errno:
        detail = os.strerror(error.errno)
        if error.errno in files.OUT_OF_DESCRIPTORS:
            return files.Unavailable(f"Cannot connect to {hop}", error)
    if login is not None and isinstance(error, asyncssh.PermissionDenied):
        return login.rejection()
    if login is not None and isinstance(error, asyncssh.DisconnectError) and "authentication" in detail.lower():
        return login.rejection(f" ({detail.lower()})")
    if isinstance(error, asyncssh.HostKeyNotVerifiable):
        return CertificateRejected(detail.rpartition(" for host ")[0].lower())
    if isinstance(error, asyncssh.KeyExchangeFailed) and "hash mismatch" in detail:
        return HostKeyError(
            f"The {hop} showed a host key, but could not prove that it holds it. "
            "Someone may be intercepting the connection: tell the host's owner."
        )
    if isinstance(error, TimeoutError):
        message = _timed_out(hop, carrier, clock)
    elif isinstance(error, asyncssh.KeyExchangeFailed):
        message = _nothing_in_common(hop, detail)
    else:
        message = _ended(error, detail, hop, carrier, in_login=login is not None)
    kind = ProxyCommandError if carrier.proxy and not carrier.wire.received else GatewayError
    return kind(message + (hop.masked(carrier.proxy.report) if carrier.proxy else ""))


def _nothing_in_common(hop: Hop, detail: str) -> str:
    cause = f"Key exchange with {hop} failed: {detail.partition(', sent ')[0]}."
    if " received " not in detail:
        return cause
    offered = [name for name in detail.rpartition(" received ")[2].split(",") if not name.startswith(_NO_ALGORITHMS)]
    for name in offered:
        if keyword := algorithms.keyword_that_allows(name):
            return f"{cause} It offers {','.join(offered)}; allow one in ssh_config, as in {keyword} +{name}."
    ours = detail.partition(", sent ")[2].split(",")[0]
    return f"{cause} It offers only {','.join(offered)}, which tunnelkit does not have. Ask its owner to add {ours}."


def _timed_out(hop: Hop, carrier: Carrier, clock: DialClock) -> str:
    waited = "timed out" + (f" after {clock.expired_after:g} s" if clock.expired_after else "")
    if clock.waiting is Wait.VERDICT and clock.expired_after != hop.settings.login_timeout:
        return f"The {hop} stopped answering during the login, which {waited}. Check your network, and its load."
    if clock.waiting is not Wait.NETWORK:
        what = clock.waiting.value.format(hop)
        return f"The login {waited}, waiting for {what}. If that needs longer, raise login_timeout."
    if carrier.stage is Stage.DNS:
        return f"Resolving the name of {hop} {waited} (DNS). Check your network and VPN."
    if carrier.proxy and not carrier.wire.received:
        return f"The ProxyCommand of {hop} stayed silent: {waited}. If it is slow to start, raise connect_timeout."
    if carrier.stage is Stage.TCP:
        return f"Connecting to {hop} {waited}. Check the address, your VPN, and any firewall on the way."
    if not carrier.wire.received:
        return f"The {hop} took the connection but stayed silent: {waited}. Check that this is its SSH port."
    return f"The SSH handshake with {hop} {waited}. If the way there is slow, raise connect_timeout."


def _ended(error: Exception, detail: str, hop: Hop, carrier: Carrier, in_login: bool) -> str:
    hung_up = isinstance(error, asyncssh.ConnectionLost | ConnectionError)
    if carrier.proxy and not carrier.wire.received:
        why = f": {detail}" if isinstance(error, ConnectionAbortedError) else ""
        return f"The connection to {hop} ended before any SSH server answered{why}. Try its ProxyCommand in a shell."
    if hung_up and carrier.wire.received > _MAX_VERSION_LINE and not in_login:
        return (
            f"The {hop} hung up in the SSH handshake. If it always does, it has no algorithm in common with "
            "tunnelkit: older ones are allowed in ssh_config, as in HostKeyAlgorithms +ssh-rsa."
        )
    if carrier.stage is Stage.SSH:
        return (
            f"The connection to {hop} ended {'during login' if in_login else 'before login'}: {detail}. "
            "Check that this is an SSH port; a server that is busy, or has blocked you for now, also does this."
        )
    return f"Cannot connect to {hop}: {detail}. Check the address, your network and VPN."
