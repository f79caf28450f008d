"""Servers to put behind a tunnel, and plain clients to reach them with."""

import asyncio
import contextlib
import socket
import struct

from tests.lab.background import Background
from tests.lab.waiting import PATIENCE


async def echo(reader, writer):
    while data := await reader.read(65536):
        writer.write(data)
        await writer.drain()


async def endless(reader, writer):
    while True:
        writer.write(bytes(65536))
        await writer.drain()
        await asyncio.sleep(0)


async def deaf(reader, writer):
    await asyncio.Event().wait()


async def web(reader, writer):
    await reader.readuntil(b"\r\n\r\n")
    writer.write(b"HTTP/1.1 200 OK\r\nContent-Length: 5\r\nConnection: close\r\n\r\nhello")


class Target(Background):
    """Runs `handler(reader, writer)` for each connection and then closes it. `open` and `total` count them."""

    def __init__(self, handler=echo, path=None, port=0):
        self.handler, self.path, self.port = handler, path and str(path), port
        self.total = 0
        self._tasks = set()

    @property
    def address(self):
        return self.path or f"127.0.0.1:{self.port}"

    @property
    def open(self):
        return len(self._tasks)

    async def start(self):
        tls = getattr(self.handler, "tls", None)
        if self.path:
            self.server = await asyncio.start_unix_server(self._accept, self.path, backlog=4096, ssl=tls)
        else:
            self.server = await asyncio.start_server(self._accept, "127.0.0.1", self.port, backlog=4096, ssl=tls)
            self.port = self.server.sockets[0].getsockname()[1]

    async def stop(self):
        self.server.close()
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _accept(self, reader, writer):
        self.total += 1
        self._tasks.add(task := asyncio.create_task(self._serve(reader, writer)))
        task.add_done_callback(self._tasks.discard)
        task.add_done_callback(lambda _: writer.transport.abort())

    async def _serve(self, reader, writer):
        with contextlib.suppress(OSError, EOFError, RuntimeError):  # uvloop's, for writing after a reset
            await self.handler(reader, writer)
            writer.close()
            await writer.wait_closed()


def dial(address):
    """A blocking socket to a port, a `host:port` or a path."""
    if str(address).startswith("/"):
        sock = socket.socket(socket.AF_UNIX)
        sock.settimeout(PATIENCE)
        sock.connect(str(address))
        return sock
    host, _, port = str(address).rpartition(":")
    return socket.create_connection((host.strip("[]") or "127.0.0.1", int(port)), PATIENCE)


def read_all(sock):
    return b"".join(iter(lambda: sock.recv(1 << 20), b""))


def exchange(address, data=b"ping"):
    """Send, half-close, and read to the end. With an echo target, that is `data` again."""
    with dial(address) as sock:
        sock.sendall(data)
        sock.shutdown(socket.SHUT_WR)
        return read_all(sock)


def has_ipv6():
    with contextlib.suppress(OSError), socket.create_server(("::1", 0), family=socket.AF_INET6):
        return True
    return False


def is_listening(port):
    with contextlib.suppress(ConnectionError), dial(port):
        return True
    return False


def is_reset(address):
    """Whether a new client is reset. That can come at any call, even at `connect`."""
    try:
        with dial(address) as sock:
            sock.recv(1)
    except ConnectionResetError:
        return True
    return False


def reset(sock):
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    sock.close()
