"""This process's standard streams, read and written in threads: they may be files, which no loop can watch."""

import os
import select
import sys

from tunnelkit.errors import TunnelError
from tunnelkit.relay.upstream import READ_SIZE
from tunnelkit.runtime.threads import in_thread

SIGPIPE = 13


async def read_stdin() -> bytes:
    """The next chunk, or nothing at the end."""
    return await in_thread(_read) if sys.stdin else b""  # If stdin was closed, descriptor 0 is another file.


async def write(descriptor: int, data: bytes) -> None:
    """Raises BrokenPipeError or TunnelError. A reader that stalls does not stall the loop, and so the keepalives."""
    await in_thread(_write, descriptor, data)


def _read() -> bytes:
    while True:
        try:
            return os.read(0, READ_SIZE)
        except BlockingIOError:  # whoever shares the descriptor has made it non-blocking
            select.select([0], [], [])
        except OSError:
            return b""


def _write(descriptor: int, data: bytes) -> None:
    rest = memoryview(data)
    while rest:
        try:
            rest = rest[os.write(descriptor, rest) :]
        except BlockingIOError:
            select.select([], [descriptor], [])
        except BrokenPipeError:
            raise
        except OSError as error:
            raise TunnelError(f"Cannot write the output: {error.strerror}.") from None
