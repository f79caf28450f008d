"""What Windows does in its own way: pipes, which no event loop can watch there, signals, and ending a process."""

import asyncio
import contextlib
import errno
import io
import signal
import socket
import subprocess
import threading
import time
from collections.abc import Callable, Iterator
from typing import IO, Self

from tunnelkit.runtime.threads import in_thread

_CHUNK = 64 * 1024
_BUSY_TRIES = 20
_BUSY_WAIT = 0.05


def join_pipes(sock: socket.socket, to_program: IO[bytes], from_program: IO[bytes]) -> None:
    """Copy between a socket and a program's unbuffered pipes, in two threads that own all three and end by themselves.

    On Windows a program cannot be given a socket as its stdin.
    """
    sending = sock.dup()

    def feed() -> None:
        with contextlib.suppress(OSError), sock, io.BufferedWriter(to_program) as pipe:
            while data := sock.recv(_CHUNK):
                pipe.write(data)
                pipe.flush()

    def drain() -> None:
        with contextlib.suppress(OSError), sending, from_program:
            while data := from_program.read(_CHUNK):
                sending.sendall(data)
            sending.shutdown(socket.SHUT_WR)

    for work in (feed, drain):
        threading.Thread(target=work, name="tunnelkit", daemon=True).start()


class AgentPipe:
    """The named pipe of an ssh-agent, as asyncssh takes an agent's connection, its reader and its writer.

    asyncssh's own would block the event loop while the agent asks its owner.
    """

    def __init__(self, path: str) -> None:
        self._path = path
        self._pipe: IO[bytes] | None = None
        self._request = b""

    async def open_agent_connection(self) -> tuple[Self, Self]:
        """Open the pipe. Raises OSError."""
        self._pipe = await in_thread(self._open)
        return self, self

    def write(self, data: bytes) -> None:
        """Keep a request until its reply is read."""
        self._request += data

    async def readexactly(self, size: int) -> bytes:
        """Send any request, and return so many bytes of its reply. Raises OSError or EOFError."""
        pipe, request, self._request = self._pipe, self._request, b""
        assert pipe is not None

        def exchange() -> bytes:
            if request:
                pipe.write(request)
            data = b""
            while len(data) < size and (more := pipe.read(size - len(data))):
                data += more
            return data

        if len(reply := await in_thread(exchange)) < size:
            raise asyncio.IncompleteReadError(reply, size)
        return reply

    def close(self) -> None:
        """Close the pipe, in a thread, because that waits for a read which is under way."""
        pipe, self._pipe = self._pipe, None
        if pipe is not None:
            threading.Thread(target=pipe.close, name="tunnelkit", daemon=True).start()

    async def wait_closed(self) -> None:
        """Return at once."""

    def _open(self) -> IO[bytes]:
        for _ in range(_BUSY_TRIES):
            try:
                return open(self._path, "r+b", buffering=0)
            except OSError as error:
                if error.errno != errno.EINVAL:  # That means that the agent is taking another client just now.
                    raise
            time.sleep(_BUSY_WAIT)
        raise OSError(errno.EBUSY, "the agent is busy")


@contextlib.contextmanager
def calling_on_signals(numbers: list[int], handler: Callable[[int], None]) -> Iterator[None]:
    """Call `handler` on the running selector loop for each of these signals. A signal alone would not wake the loop."""
    loop = asyncio.get_running_loop()
    woken, waker = socket.socketpair()
    with woken, waker:
        waker.setblocking(False)
        loop.add_reader(woken, woken.recv, _CHUNK)
        before = signal.set_wakeup_fd(waker.fileno())
        for number in numbers:
            signal.signal(number, lambda number, _: loop.call_soon_threadsafe(handler, number))
        try:
            yield
        finally:
            signal.set_wakeup_fd(before)
            loop.remove_reader(woken)


def end_with_descendants(pid: int) -> None:
    """End a process and all that it has started, as far as they can be found. Blocks."""
    with contextlib.suppress(OSError, subprocess.TimeoutExpired):
        words = ["taskkill", "/F", "/T", "/PID", str(pid)]
        subprocess.run(words, stdin=subprocess.DEVNULL, capture_output=True, timeout=5, check=False)
