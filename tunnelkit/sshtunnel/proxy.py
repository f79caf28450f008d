"""The ways to a gateway that `ssh_proxy` can name: a command, another address, or a socket-like object."""

import contextlib
import shlex
import socket
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol, TypeVar, runtime_checkable

from tunnelkit.sshtunnel.addresses import SSH_PORT, HostPort, check_address

Argument = TypeVar("Argument")
Result = TypeVar("Result")

_CHUNK = 64 * 1024
"""The most to copy at once: a couple of SSH packets."""


@runtime_checkable
class SocketLike(Protocol):
    """What paramiko asks of a proxy. A socket, a paramiko `Channel` and a `ProxyCommand` all have it."""

    def send(self, data: bytes, /) -> int: ...

    def recv(self, size: int, /) -> bytes: ...

    def close(self) -> None: ...


ProxyArgument = SocketLike | HostPort | str
"""What `ssh_proxy` takes: an object to send and receive through, or another address to connect to."""


@dataclass(frozen=True)
class Detour:
    """How tunnelkit is to reach the gateway: at another address, through a command, or over a connected socket."""

    address: HostPort | None = None
    command: str | None = None
    connection: socket.socket | None = None


def check_proxy(proxy: object) -> None:
    """Raise ValueError for a value that names no way to a gateway."""
    if isinstance(proxy, tuple):
        check_address(proxy)
    elif proxy and not isinstance(proxy, str | SocketLike):
        raise ValueError(
            f"ssh_proxy must be a (host, port) tuple, a ProxyCommand or a socket, not {type(proxy).__name__}."
        )


def open_detour(proxy: ProxyArgument | None, gateway: HostPort, owned: contextlib.ExitStack) -> Detour:
    """Prepare the way through `proxy`, leaving to `owned` whatever must be closed later. Raises OSError."""
    if not proxy:
        return Detour()
    if isinstance(proxy, tuple):
        return Detour(proxy)
    if isinstance(proxy, str):
        host, _, port = proxy.partition(":")
        if port and not port.isdecimal():
            raise OSError("As a string, ssh_proxy must be host or host:port. Put a command in a ProxyCommand.")
        return Detour((host, int(port or SSH_PORT)))

    words = getattr(proxy, "cmd", None)
    if isinstance(words, list):
        # A ProxyCommand's own process is good for one connection, so tunnelkit runs the command anew for each.
        with contextlib.suppress(OSError):
            proxy.close()
        return Detour(command=shlex.join(words).replace("%", "%%"))

    owned.callback(_hang_up, proxy)
    if isinstance(proxy, socket.socket):  # sshtunnel takes it unconnected, which suits a SOCKS client's socket.
        proxy.connect(gateway)
    # An event loop needs a real socket, so two threads copy between the object and one end of a pair.
    ours, theirs = map(owned.enter_context, socket.socketpair())
    owned.callback(_hang_up, theirs)
    for source, sink in ((proxy, theirs), (theirs, proxy)):
        threading.Thread(target=_copy, args=[source, sink], name="tunnelkit-proxy", daemon=True).start()
    return Detour(connection=ours)


def _copy(source: SocketLike, sink: SocketLike) -> None:
    """Copy until either side ends, then hang up on the sink, which also ends the copy in the other direction."""
    with contextlib.suppress(OSError, EOFError):
        while data := _patiently(source.recv, _CHUNK):
            while data:
                if not (sent := _patiently(sink.send, data)):  # This is how a Channel says that it is closed.
                    raise EOFError
                data = data[sent:]
    _hang_up(sink)


def _patiently(call: Callable[[Argument], Result], argument: Argument) -> Result:
    """Repeat a call that times out. The program may have given its object a timeout, but a quiet link is no failure."""
    while True:
        with contextlib.suppress(TimeoutError):
            return call(argument)


def _hang_up(end: SocketLike) -> None:
    if isinstance(end, socket.socket):  # Closing alone would not wake a thread that is in `recv`.
        with contextlib.suppress(OSError):
            end.shutdown(socket.SHUT_RDWR)
    with contextlib.suppress(OSError, EOFError):
        end.close()
