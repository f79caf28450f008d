"""The entry point of the far end, the process on the gateway that holds a tunnel's resumable connections.

The process forks, so that the child can outlive the SSH session that started it. The parent stays in the session,
joined to the child by a socket pair called the leash. If the tunnel gives up before it has connected to the child and
proved its token, the session ends, the leash hangs up, and the child exits. A start that fails therefore leaves nothing
running.
"""

import asyncio
import contextlib
import json
import os
import select
import socket
import sys

from tunnelkit.resume.far.folder import Folder, new_folder
from tunnelkit.resume.far.server import FarEnd
from tunnelkit.resume.far.targets import Limits
from tunnelkit.runtime.limits import keep_heap, raise_descriptor_limit

ANSWER = "tunnelkit far end:"
"""The start of the line that tells the tunnel where the socket is. The user's shell may print other lines."""


def main() -> None:
    """Read one line of JSON settings from stdin, start the far end, and print where its socket is."""
    settings = json.loads(sys.stdin.buffer.readline())
    predecessor = settings.pop("predecessor")
    has_superseded = predecessor is not None and Folder(predecessor).supersede()
    folder, listener = new_folder()
    leash, parents_end = socket.socketpair()
    try:
        is_parent = os.fork() != 0
    except OSError:
        folder.remove()
        raise
    if is_parent:
        leash.close()
        listener.close()
        print(f"\n{ANSWER}{json.dumps([folder.path, has_superseded])}", flush=True)
        return _wait_in_session(parents_end)

    async def serve() -> None:
        token = bytes.fromhex(settings.pop("token"))
        await FarEnd(token, Limits(**settings), folder, leash).serve(listener)

    try:
        parents_end.close()
        _leave_session()
        raise_descriptor_limit()
        keep_heap()
        asyncio.run(serve())
    finally:
        folder.remove()
        os._exit(0)  # A look-up may still hang in its thread. The kernel resets what is left of the connections.


def _wait_in_session(leash: socket.socket) -> None:
    """Return once the child has closed the leash, because the tunnel has reached it or it has exited.

    If stdin ends first, the tunnel has given up, and shutting the leash down tells the child to exit.
    """
    select.select([sys.stdin, leash], [], [])
    with contextlib.suppress(OSError):
        leash.shutdown(socket.SHUT_WR)
        leash.recv(1)


def _leave_session() -> None:
    os.setsid()
    os.chdir("/")
    with open(os.devnull, "r+b", buffering=0) as nothing:
        for descriptor in (0, 1, 2):
            os.dup2(nothing.fileno(), descriptor)
