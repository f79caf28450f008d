"""Keeping a socket in its epoll sets when the supervisor has to replace it.

An epoll set watches a socket, not a descriptor's number. A program that registers its socket before it connects, as
nginx, Netty and Boost.Asio do, would therefore wait for ever on the one that was replaced. Where sockets are replaced,
the supervisor creates every epoll set on the program's behalf and keeps a duplicate, so that it can add the new socket.
"""

import contextlib
import errno
import os
import re
import select
import struct
from collections.abc import Iterator
from typing import NamedTuple

from tunnelkit.run.routing.kernel import TrappedCall, call_libc

MAX_SETS = 256
"""How many sets are kept. Nothing tells when a program closes one, so the oldest that is empty makes room."""

_ADD = 1
_EVENT = struct.Struct("=IQ" if os.uname().machine == "x86_64" else "=I4xQ")
_ENTRY = re.compile(r"tfd: +(\d+) events: +(\w+) data: +(\w+)")


class Registration(NamedTuple):
    """A socket's entry in an epoll set, as the program made it."""

    number: int
    events: int
    data: int


class EpollSets:
    """Owns the supervisor's duplicates of its programs' epoll sets."""

    def __init__(self) -> None:
        self._sets: list[select.epoll] = []

    def create(self, call: TrappedCall, flags: int) -> None:
        """Answer a call of `epoll_create1` with these flags."""
        if flags & ~os.O_CLOEXEC:
            return call.fail(errno.EINVAL)
        if len(self._sets) >= MAX_SETS:
            spare = next((each for each in self._sets if "tfd:" not in _describe("self", each.fileno())), self._sets[0])
            self._sets.remove(spare)
            spare.close()
        self._sets.append(select.epoll())
        call.succeed_with(self._sets[-1].fileno(), flags)

    def find(self, thread: int, numbers: list[int], inode: int) -> list[tuple[select.epoll, Registration]]:
        """Return a socket's entries in the sets that a thread has under these numbers.

        Raises OSError if one is in a set that the supervisor does not have, since an error is better than a hang.
        """
        wanted = {entry for number in numbers for entry in _registrations(thread, number, inode)}
        if not wanted:
            return []
        found = [(each, entry) for each in self._sets for entry in _registrations("self", each.fileno(), inode)]
        if len(found) < len(wanted):
            raise OSError(errno.EOPNOTSUPP, "its socket is in an epoll set that tunnelkit cannot reach")
        return found


def register(epoll: select.epoll, entry: Registration, descriptor: int) -> None:
    """Add our descriptor's socket to a set, as if the program had."""
    # The kernel files an entry under the number that it was added by, and the program will change it by its own.
    set_copy = call_libc("fcntl", epoll.fileno(), 0, entry.number + 1)  # F_DUPFD gives a number that is out of the way.
    try:
        with _lent_number(entry.number, descriptor):
            call_libc("epoll_ctl", set_copy, _ADD, entry.number, _EVENT.pack(entry.events, entry.data))
    finally:
        os.close(set_copy)


@contextlib.contextmanager
def _lent_number(number: int, descriptor: int) -> Iterator[None]:
    """Make `number` a duplicate of `descriptor` for the block, whatever the supervisor itself has under it."""
    with contextlib.ExitStack() as undo:
        if os.path.lexists(f"/proc/self/fd/{number}"):
            saved = os.dup(number)
            undo.callback(os.close, saved)
            undo.callback(os.dup2, saved, number)
        else:
            undo.callback(os.close, number)
        os.dup2(descriptor, number)
        yield


def _registrations(thread: int | str, number: int, inode: int) -> list[Registration]:
    # A set may have thousands of lines, so only those that end with the socket's inode are parsed.
    lines = [text.rpartition("\n")[2] for text in _describe(thread, number).split(f" ino:{inode:x} ")[:-1]]
    entries = _ENTRY.findall("\n".join(lines))
    return [Registration(int(fd), int(events, 16), int(data, 16)) for fd, events, data in entries]


def _describe(thread: int | str, number: int) -> str:
    with contextlib.suppress(FileNotFoundError), open(f"/proc/{thread}/fdinfo/{number}", "rb", 0) as file:
        return file.read().decode()
    return ""  # Another thread has just closed it.
