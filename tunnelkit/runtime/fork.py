"""What happens to a tunnel in a forked child, such as a prefork server's worker.

The tunnel stays its parent's. The child may connect to its ports like any other program, but it must neither hold
its sockets open nor, as it exits, clean up what the parent is still using.
"""

import asyncio
import contextlib
import os
import selectors
import socket
import sys
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")

_sockets: weakref.WeakSet[socket.socket] = weakref.WeakSet()
_loops: weakref.WeakSet[asyncio.AbstractEventLoop] = weakref.WeakSet()
_callbacks: weakref.WeakKeyDictionary[Any, Callable[[Any], None]] = weakref.WeakKeyDictionary()
_replaced: list[object] = []
"""The parts of a loop that a child has set aside. Collecting them would print a warning for each socket."""


class Owner:
    """The process that made some object, so that the object can tell when it is in a forked child."""

    def __init__(self) -> None:
        self.pid = os.getpid()

    @property
    def was_forked(self) -> bool:
        """Whether the current process is a forked child of the owner."""
        return os.getpid() != self.pid


def keep_from_forks(sock: socket.socket) -> None:
    """Take a socket from any forked child, whose copy would keep a port open and hold back every reset and close."""
    _sockets.add(sock)


def keep_loop_from_forks() -> None:
    """Keep a child that is forked from a coroutine, and then exits, from breaking the running loop in its parent."""
    loop = asyncio.get_running_loop()
    if isinstance(loop, asyncio.SelectorEventLoop):
        _loops.add(loop)


def when_forked(subject: T, function: Callable[[T], None]) -> None:
    """Call `function(subject)` in each forked child, for as long as the subject lives."""
    _callbacks[subject] = function


def _in_child() -> None:
    with contextlib.suppress(OSError):
        _let_go_of_sockets()
        for loop in _loops:
            _give_own_selector(loop)
    for subject, function in list(_callbacks.items()):
        function(subject)
    _sockets.clear()
    _loops.clear()
    _callbacks.clear()


def _let_go_of_sockets() -> None:
    """Point each socket's descriptor at /dev/null. Closing it would free a number that its object may close later."""
    if _sockets:
        with open(os.devnull, "r+b", buffering=0) as nothing:
            for sock in _sockets:
                if sock.fileno() >= 0:
                    os.dup2(nothing.fileno(), sock.fileno(), inheritable=False)


def _give_own_selector(loop: asyncio.AbstractEventLoop) -> None:
    """Give a forked child's copy of a loop an epoll set of its own, for which asyncio has no public way.

    With a shared set, a child that closes the loop removes the parent's wake-up socket from it, and the parent never
    hears from a thread again.
    """
    make_self_pipe = getattr(loop, "_make_self_pipe", None)
    if loop.is_running() and make_self_pipe and "_selector" in vars(loop):
        _replaced.extend(vars(loop).values())
        vars(loop)["_selector"] = selectors.DefaultSelector()
        make_self_pipe()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_in_child)
