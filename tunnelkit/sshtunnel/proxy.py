"""The ways to a gateway that `ssh_proxy` can name: a command, another address, or a socket-like object."""

import contextlib
import shlex
import socket
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

from tunnelkit.sshtunnel.acceptor import Acceptor
from tunnelkit.sshtunnel.addresses import ANY_PORT, LOOPBACK, SSH_PORT, HostPort, check_address

_CHUNK = 64 * 1024
"""The most to copy at once: a couple of SSH packets."""


@runtime_checkable
class SocketLike(Protocol):
    """What paramiko asks of a proxy. A socket, a paramiko `Channel` and a `ProxyCommand` all have it."""

    def send(self, data: bytes, /) -> int: ...

    def recv(self, size: int, /) -> bytes: ...

    def close(self) -> None: ...


Proxy = SocketLike | HostPort | str


@dataclass(frozen=True)
class Detour:
    """How tunnelkit is to reach the gateway: ssh_config lines, and a port to dial in place of the gateway's."""

    options: tuple[str, ...] = ()
    port: int | None = None


def check_proxy(proxy: object) -> None:
    """Raise ValueError for a value that names no way to a gateway."""
    if isinstance(proxy, tuple):
        check_address(proxy)
    elif proxy and not isinstance(proxy, str | SocketLike):
        raise ValueError(
            f"ssh_proxy must be a (host, port) tuple, a ProxyCommand or a socket, not {type(proxy).__name__}."
        )


def open_detour(proxy: Proxy | None, gateway: HostPort, owned: contextlib.ExitStack) -> Detour:
    """Prepare the way through `proxy`, leaving to `owned` whatever must be closed later. Raises OSError."""
    if not proxy:
        return Detour()
    if isinstance(proxy, tuple):
        return _dial_instead(proxy, gateway)
    if isinstance(proxy, str):
        host, _, port = proxy.partition(":")
        if port and not port.isdecimal():
            raise OSError("As a string, ssh_proxy must be host or host:port. Put a command in a ProxyCommand.")
        return _dial_instead((host, int(port or SSH_PORT)), gateway)

    words = getattr(proxy, "cmd", None)
    if isinstance(words, list):
        # A ProxyCommand's own process is good for one connection, so tunnelkit runs the command anew for each.
        with contextlib.suppress(OSError):
            proxy.close()
        command = shlex.join(words).replace("%", "%%")
        return Detour((f"ProxyCommand={command}",))

    owned.callback(_hang_up, proxy)
    if isinstance(proxy, socket.socket):  # sshtunnel takes it unconnected, which suits a SOCKS client's socket
        proxy.connect(gateway)
    listener = owned.enter_context(socket.socket())
    listener.bind((LOOPBACK, ANY_PORT))
    owned.callback(Acceptor(listener, _Bridge(proxy).serve).close)
    return _dial_instead(listener.getsockname(), gateway)


def _dial_instead(address: HostPort, gateway: HostPort) -> Detour:
    """The host key is still recorded under the gateway's name, as the proxy's address may differ on each run."""
    host, port = gateway
    name = host if port == SSH_PORT else f"[{host}]:{port}"
    return Detour((f"HostName={address[0]}", f"HostKeyAlias={name}", "ProxyCommand=none"), address[1])


class _Bridge:
    """Joins a socket-like object to the first client. The object carries one connection, so later ones are closed."""

    def __init__(self, proxy: SocketLike) -> None:
        self._proxy = proxy
        self._taken = threading.Lock()

    def serve(self, client: socket.socket) -> None:
        if not self._taken.acquire(blocking=False):
            return
        client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        threading.Thread(target=_copy, args=[self._proxy, client], name="tunnelkit-bridge", daemon=True).start()
        _copy(client, self._proxy)


def _copy(source: SocketLike, sink: SocketLike) -> None:
    """Copy until either side ends, then hang up on the sink, which also ends the copy in the other direction."""
    with contextlib.suppress(OSError, EOFError):
        while data := _receive(source):
            _send_all(sink.send, data)
    _hang_up(sink)


def _receive(source: SocketLike) -> bytes:
    while True:
        try:
            return source.recv(_CHUNK)
        except TimeoutError:  # the program gave its object a timeout, but a quiet link is no failure
            continue


def _send_all(send: Callable[[bytes], int], data: bytes) -> None:
    while data:
        try:
            sent = send(data)
        except TimeoutError:
            continue
        if not sent:  # this is how a Channel says that it is closed
            raise EOFError
        data = data[sent:]


def _hang_up(end: SocketLike) -> None:
    if isinstance(end, socket.socket):  # `close` alone would not wake a thread that is in `recv`
        with contextlib.suppress(OSError):
            end.shutdown(socket.SHUT_RDWR)
    with contextlib.suppress(OSError, EOFError):
        end.close()
