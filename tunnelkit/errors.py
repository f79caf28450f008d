"""Every error that tunnelkit raises. A message says what failed, why, and what to do next."""

import copy
from typing import ClassVar, Literal, TypeVar

TargetReason = Literal["refused", "timeout", "prohibited", "unreachable"]
"""Why a gateway did not reach a target."""
Failure = TypeVar("Failure", bound="TunnelError")


class TunnelError(Exception):
    """The base of all tunnelkit errors. `exit_code` is the status that the command exits with."""

    exit_code: ClassVar[int] = 1


class UndeliveredError(TunnelError):
    """A tunnel or a forward was closed while data that its clients had sent was still on the way.

    The close itself has happened, and everything is released. The message says which targets may lack data.
    """


class SettingsError(TunnelError):
    """The command or a function was called wrongly, or a setting or a file is invalid."""

    exit_code = 2


class GatewayError(TunnelError):
    """The gateway or a jump host could not be reached, or the SSH connection to it was lost."""

    exit_code = 10


class ProxyCommandError(GatewayError):
    """A ProxyCommand ended, or stayed silent, before any SSH server answered through it."""


class HostKeyError(TunnelError):
    """The gateway or a jump host did not prove to be the host that was asked for. No credential was sent to it."""

    exit_code = 11


class UnknownHostKeyError(HostKeyError):
    """No pin, known_hosts line or trusted authority vouches for the host's key."""


class ChangedHostKeyError(HostKeyError):
    """The host showed a key other than the recorded or pinned one."""


class RevokedHostKeyError(HostKeyError):
    """The host's key, or the authority that signed it, is revoked."""


class AuthError(TunnelError):
    """A key could not be used, or the gateway or a jump host rejected the login."""

    exit_code = 12


class ListenError(TunnelError):
    """A port or socket could not be listened on, here or on the gateway."""

    exit_code = 13


class AddressInUse(ListenError):
    """Another program listens at `address`: a port on this machine, or the path of a socket."""

    def __init__(self, message: str, address: int | str = 0) -> None:
        super().__init__(message)
        self.address = address


class TargetError(TunnelError):
    """The gateway could not, or would not, reach a target. `reason` says which."""

    exit_code = 14

    def __init__(self, message: str, reason: TargetReason = "unreachable") -> None:
        super().__init__(message)
        self.reason = reason


class APIError(TunnelError):
    """A request to a service behind the gateway failed. `status` is its HTTP status, if it answered."""

    exit_code = 15

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class ConsulError(APIError):
    """A Consul request failed."""


class FleetError(APIError):
    """A fleet request failed."""


def our_bug(error: BaseException) -> TunnelError:
    """Return the error to raise for an exception that nothing expected. It omits the text, which may quote a secret."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    failure = TunnelError(f"Unexpected {type(error).__name__}. This is a bug in tunnelkit: please report it.")
    failure.__cause__ = error
    return failure


def reworded(error: Failure, message: str) -> Failure:
    """Return a copy of `error` with another message, and the same class, exit code and cause."""
    other = copy.copy(error)
    other.args = (message,)
    other.__cause__ = error.__cause__
    return other


def tunnel_closed() -> GatewayError:
    """Return the error to raise when a tunnel is used after it has closed."""
    return GatewayError("The tunnel is closed. Use it inside its `with` block.")


def tunnel_forked(pid: int) -> GatewayError:
    """Return the error to raise when a forked child uses a tunnel that belongs to the process `pid`."""
    return GatewayError(
        f"The tunnel belongs to process {pid}, from which this one was forked. Its ports work from here, but only "
        "that process can ask about it or change it. For more, open a tunnel after the fork."
    )
