"""Looking up names and connecting sockets, in the same way on every event loop.

The loop's own `getaddrinfo` and `sock_connect` are not used. In uvloop they start libuv's thread pool, which crashes a
forked child as it exits, and they lose the zone of a link-local address.
"""

import asyncio
import errno
import os
import socket
import sys
from collections.abc import Sequence
from typing import NamedTuple

import anyio

from tunnelkit.runtime.fork import keep_from_forks
from tunnelkit.runtime.threads import in_thread

STAGGER = 0.25
"""The head start in seconds that each address gets over the next, as RFC 8305 advises."""


class Address(NamedTuple):
    """Somewhere that a stream socket can connect to. `place` is what `socket.connect` takes."""

    family: int
    place: str | tuple[object, ...]

    @property
    def host(self) -> str:
        return self.place if isinstance(self.place, str) else str(self.place[0])


async def look_up(host: str, port: int, family: int = socket.AF_UNSPEC) -> list[Address]:
    """Return the addresses of a host, in the system's order of preference. Raises OSError."""
    try:
        try:  # A numeric address needs no thread.
            found = socket.getaddrinfo(host, port, family, socket.SOCK_STREAM, flags=socket.AI_NUMERICHOST)
        except socket.gaierror:
            found = await in_thread(socket.getaddrinfo, host, port, family, socket.SOCK_STREAM)
    except UnicodeError:
        raise socket.gaierror(socket.EAI_NONAME, "not a valid name") from None
    return list(dict.fromkeys(Address(entry[0], entry[4]) for entry in found))


async def connect(addresses: Sequence[Address], sources: Sequence[str] = ()) -> socket.socket:
    """Return a non-blocking socket, connected to whichever address answers first. Raises OSError; has no timeout.

    Each address is tried as soon as the one before has failed, or has had STAGGER to itself. With `sources`, the socket
    is bound to the first of those local addresses that is of the right family.
    """
    connected: list[socket.socket] = []
    failures: list[OSError] = []

    async def try_one(address: Address, failed: anyio.Event) -> None:
        try:
            connected.append(await _connect_one(address, sources))
            race.cancel_scope.cancel()
        except OSError as error:
            failures.append(error)
            failed.set()

    try:
        async with anyio.create_task_group() as race:
            for address in _alternating(addresses):
                failed = anyio.Event()
                race.start_soon(try_one, address, failed)
                with anyio.move_on_after(STAGGER):
                    await failed.wait()
        if connected:
            return connected.pop(0)
    finally:
        for loser in connected:
            loser.close()
    # A refusal says the most: the host is there, whatever became of its other addresses.
    raise next((failure for failure in failures if isinstance(failure, ConnectionRefusedError)), failures[-1])


def _alternating(addresses: Sequence[Address]) -> list[Address]:
    """Order addresses so that their families take turns, and dead IPv6 ones do not hold up the first IPv4 one."""

    def rank_in_family(index: int) -> int:
        return sum(earlier.family == addresses[index].family for earlier in addresses[:index])

    return [addresses[index] for index in sorted(range(len(addresses)), key=rank_in_family)]


async def _connect_one(address: Address, sources: Sequence[str]) -> socket.socket:
    sock = socket.socket(address.family, socket.SOCK_STREAM)
    try:
        keep_from_forks(sock)
        sock.setblocking(False)
        if address.family in (socket.AF_INET, socket.AF_INET6):
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if sources:
            await _bind(sock, sources)
        await _finish_connecting(sock, address)
    except BaseException:
        sock.close()
        raise
    return sock


async def _bind(sock: socket.socket, sources: Sequence[str]) -> None:
    for source in sources:
        for local in await look_up(source, 0):
            if local.family == sock.family:
                sock.bind(local.place)
                return
    raise OSError(errno.EADDRNOTAVAIL, os.strerror(errno.EADDRNOTAVAIL))


async def _finish_connecting(sock: socket.socket, address: Address) -> None:
    if sys.platform == "win32":  # Windows' default loop cannot watch a socket, and there is no fork there.
        await asyncio.get_running_loop().sock_connect(sock, address.place)
        return
    problem = sock.connect_ex(address.place)
    if problem in (errno.EINPROGRESS, errno.EINTR):
        await anyio.wait_writable(sock.fileno())
        problem = sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
    if problem:
        raise OSError(problem, os.strerror(problem))
