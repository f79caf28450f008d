"""What to tell a person when the gateway will not open a channel."""

import asyncssh

from tunnelkit.errors import TargetError
from tunnelkit.model.addresses import Endpoint
from tunnelkit.model.secrets import printable
from tunnelkit.ssh.chain import Hop

_MAX_REASON = 200


def refusal(error: asyncssh.ChannelOpenError, target: Endpoint, gateway: Hop) -> TargetError:
    """Return the error for a refusal. SSH has one code for every failure to connect, so the server's words decide."""
    said = printable(error.reason, _MAX_REASON) or "no reason given"
    if error.code in (asyncssh.OPEN_ADMINISTRATIVELY_PROHIBITED, asyncssh.OPEN_UNKNOWN_CHANNEL_TYPE):
        option = "AllowStreamLocalForwarding" if target.path else "AllowTcpForwarding and PermitOpen"
        return TargetError(
            f"Forwarding to {target} is prohibited by {gateway}. "
            f"Its owner can allow it: see {option} in sshd_config, and the key's options in authorized_keys.",
            "prohibited",
        )
    if target.path:
        return TargetError(
            f"The {gateway} refused to open the socket {target}. It does not say why: the socket may be missing, "
            f"closed to {gateway.user}, or prohibited by AllowStreamLocalForwarding, AllowTcpForwarding "
            "or PermitOpen in sshd_config.",
            "refused",
        )
    return not_reached(target, gateway, said)


def not_reached(target: Endpoint, gateway: Hop, said: str) -> TargetError:
    """Return the error for a target that the gateway failed to connect to, for the reason that it `said`."""
    if "refused" in said.lower():
        return TargetError(
            f"The target {target} refused the connection from {gateway}. Check that it is running, on that port.",
            "refused",
        )
    return TargetError(
        f"The {gateway} cannot reach the target {target}: {said}. Check the name and port as the gateway sees them.",
        "timeout" if "timed out" in said.lower() else "unreachable",
    )


def timed_out(target: Endpoint, gateway: Hop, seconds: float) -> TargetError:
    """Return the error for a target that did not answer while the link did."""
    return TargetError(
        f"Connecting to target {target} from {gateway} timed out after {seconds:g} s. "
        "The link is fine: check the target's address, and any firewall between the two.",
        "timeout",
    )


def stalls_gateway(target: Endpoint, gateway: Hop) -> TargetError:
    """Return the error for a target whose name makes sshd hang."""
    return TargetError(
        f"The {gateway} fell silent twice while connecting to target {target}. sshd does nothing else while it "
        "looks up a name, so check that this one resolves quickly there, or give an IP address.",
        "timeout",
    )
