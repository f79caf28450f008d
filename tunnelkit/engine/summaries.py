"""The cause of a failure in tunnelkit's own words, for the health port, which anybody may read.

An error's message may quote a ProxyCommand, a server or a file, and any of those may hold a secret. A summary is
therefore made only from the error's type, the system's error number and the user's own forward. Nothing here may read
a message.
"""

import os
import socket

from tunnelkit import errors
from tunnelkit.model.addresses import ForwardSpec

_BY_TYPE: dict[type, str] = {
    errors.ProxyCommandError: "The ProxyCommand failed before any SSH server answered",
    errors.GatewayError: "The connection to the gateway failed",
    errors.UnknownHostKeyError: "A host key is unknown",
    errors.ChangedHostKeyError: "A host key has changed",
    errors.RevokedHostKeyError: "A host key is revoked",
    errors.HostKeyError: "A host did not prove its identity",
    errors.AuthError: "A host rejected the login, or a key cannot be used",
    errors.ListenError: "A port or socket cannot be listened on",
    errors.TargetError: "The gateway cannot reach or start what the tunnel needs",
    errors.APIError: "A request to a service behind the gateway failed",
    errors.SettingsError: "A setting or a file is wrong",
    errors.TunnelError: "An error occurred",
}
_BY_TARGET_REASON: dict[errors.TargetReason, str] = {
    "refused": "refused the connection",
    "timeout": "timed out",
    "prohibited": "is prohibited by the gateway",
    "unreachable": "cannot be reached",
}


def summary(error: errors.TunnelError, forward: ForwardSpec | None = None) -> str:
    """Name the cause of `error` without quoting it. `forward` is the forward that it kept from being set up, if any."""
    if forward is not None and isinstance(error, errors.TargetError):
        cause = f"The target {forward.target} {_BY_TARGET_REASON[error.reason]}"
    elif forward is not None and isinstance(error, errors.ListenError):
        cause = f"The gateway will not listen on {forward.listen.path or f'port {forward.listen.port}'}"
    else:
        cause = next(_BY_TYPE[kind] for kind in type(error).__mro__ if kind in _BY_TYPE)
    return f"{cause}{_system_cause(error.__cause__)}. The log has the details."


def _system_cause(error: BaseException | None) -> str:
    """Describe the first error of the operating system in a chain of causes, or return "" if there is none."""
    match error:
        case None:
            return ""
        case socket.gaierror():
            return ": its name cannot be resolved (DNS)"
        case TimeoutError():
            return ": timed out"
        case OSError(errno=int(number)):
            return f": {os.strerror(number).lower()}"
    return _system_cause(error.__cause__)
