"""Every error that tunnelkit raises. A message says what failed, why, and what to do next."""

import copy
from typing import ClassVar, Literal, TypeVar

TargetReason = Literal["refused", "timeout", "prohibited", "unreachable"]
Failure = TypeVar("Failure", bound="TunnelError")


class TunnelError(Exception):
    """The base of all tunnelkit errors. `exit_code` is the status that the command exits with."""

    exit_code: ClassVar[int] = 1


class UndeliveredError(TunnelError):
    """A tunnel or a forward was closed while data that its clients had sent was still on the way.

    The close itself has happened, and everything is released. The message says which targets may lack data.
    """


class SettingsError(TunnelError):
    """Bad usage, or a bad setting or file."""

    exit_code = 2


class GatewayError(TunnelError):
    """A hop could not be reached, or the link to it was lost."""

    exit_code = 10


class ProxyCommandError(GatewayError):
    """A hop's ProxyCommand ended, or stayed silent, before any SSH server answered through it."""


class HostKeyError(TunnelError):
    """A hop did not prove to be the host that was asked for. No credential was sent to it."""

    exit_code = 11


class UnknownHostKeyError(HostKeyError):
    """Nothing is on record for this host."""


class ChangedHostKeyError(HostKeyError):
    """The host showed a key other than the recorded or pinned one."""


class RevokedHostKeyError(HostKeyError):
    """The host's key, or the authority that signed it, is revoked."""


class AuthError(TunnelError):
    """A key could not be used, or a hop rejected the login."""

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
    """What to raise for an exception that nothing expected. Its text is left out, as that may quote a secret."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    failure = TunnelError(f"Unexpected {type(error).__name__}. This is a bug in tunnelkit: please report it.")
    failure.__cause__ = error
    return failure


def reworded(error: Failure, message: str) -> Failure:
    """The same error, with the same exit code, in other words."""
    other = copy.copy(error)
    other.args = (message,)
    other.__cause__ = error.__cause__
    return other


def tunnel_closed() -> GatewayError:
    return GatewayError("The tunnel is closed. Use it inside its `with` block.")


def tunnel_forked(pid: int) -> GatewayError:
    return GatewayError(
        f"The tunnel belongs to process {pid}, from which this one was forked. Its ports work from here, but only "
        "that process can ask about it or change it. For more, open a tunnel after the fork."
    )
