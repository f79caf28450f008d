"""The far end as a process: its folder, and how it leaves the session that started it.

It forks. The parent stays in the session, so that the child learns if the near end gives up before any lane has been
proved. The child then ends at once, and a start that fails leaves nothing running.
"""

import asyncio
import contextlib
import errno
import json
import os
import select
import shutil
import socket
import sys
import tempfile

from tunnelkit.resume.far.server import FarEnd
from tunnelkit.resume.far.targets import Limits
from tunnelkit.runtime.limits import raise_descriptor_limit

ANSWER = "tunnelkit far end:"
"""It starts the line that gives the socket's path. The user's shell may print others."""
_BACKLOG = 128


def main() -> None:
    """Takes one line of JSON from stdin."""
    settings = json.loads(sys.stdin.buffer.readline())
    _clear_up_after(settings.pop("predecessor"))
    listener = _listen()
    path = listener.getsockname()
    leash, parents_end = socket.socketpair()
    try:
        is_parent = os.fork() != 0
    except OSError:
        shutil.rmtree(os.path.dirname(path))
        raise
    if is_parent:
        leash.close()
        listener.close()
        print(f"\n{ANSWER}{json.dumps(path)}", flush=True)
        return _wait_in_session(parents_end)
    try:
        parents_end.close()
        _leave_session()
        raise_descriptor_limit()
        token = bytes.fromhex(settings.pop("token"))
        asyncio.run(_serve(token, Limits(**settings), listener, leash))
    finally:
        shutil.rmtree(os.path.dirname(path), ignore_errors=True)
        os._exit(0)  # A look-up may still hang in its thread. The kernel resets what is left of the connections.


async def _serve(token: bytes, limits: Limits, listener: socket.socket, leash: socket.socket) -> None:
    await FarEnd(token, limits, leash).serve(listener)


def _listen() -> socket.socket:
    """In TMPDIR, or in /tmp if that is unwritable or too long for a socket's address."""
    for base in (os.environ.get("TMPDIR") or "/tmp", "/tmp"):
        try:
            with contextlib.ExitStack() as undo:
                folder = tempfile.mkdtemp(prefix="tunnelkit-", dir=os.path.abspath(base))
                undo.callback(shutil.rmtree, folder)
                listener = undo.enter_context(socket.socket(socket.AF_UNIX))
                listener.bind(os.path.join(folder, "socket"))
                listener.listen(_BACKLOG)
                undo.pop_all()
                return listener
        except OSError as error:
            problem = error
    sys.exit(f"cannot make a socket in TMPDIR or /tmp: {problem}")


def _clear_up_after(path: "str | None") -> None:
    """A far end that was killed has left its folder. Another user may have made that path since."""
    if path is not None:
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as probe:
            probe.setblocking(False)
            if os.lstat(os.path.dirname(path)).st_uid == os.getuid() and probe.connect_ex(path) == errno.ECONNREFUSED:
                os.unlink(path)
                os.rmdir(os.path.dirname(path))


def _wait_in_session(leash: socket.socket) -> None:
    """Return once the child has let go: it has a lane, or it has ended."""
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
