"""Connecting a program's TCP socket to the tunnel, and answering its `connect` as the kernel would."""

import asyncio
import contextlib
import errno
import itertools
import os
import select
import socket
import struct
import time
from typing import NamedTuple

from tunnelkit.model.addresses import Endpoint
from tunnelkit.run.routing.kernel import TrappedCall, call_libc
from tunnelkit.run.routing.pipe import MessagePipe
from tunnelkit.run.routing.takeover import LOOPBACK, Recent, SocketFacts, Takeover, inode_of, loopback_for
from tunnelkit.runtime import sockets

_ACCEPT_TIMEOUT = 2.0
"""A connection over loopback is there at once, unless a firewall drops it."""
_SIGNAL_POLL = 0.05
_TCP_FASTOPEN_CONNECT = 30
_ERESTARTSYS = 512
"""The kernel's own errno for a call that a signal cut short. It becomes a restart or EINTR, as the handler asks."""


class Junction:
    """Owns the loopback port that programs' sockets are connected to. It serves no connection that it did not make."""

    def __init__(self) -> None:
        self._listener = socket.create_server((LOOPBACK, 0), backlog=socket.SOMAXCONN)
        self._listener.setblocking(False)
        self._port = self._listener.getsockname()[1]
        # Accepted sockets inherit these. Whichever process dies with one, its client sees a reset and not an end.
        sockets.reset_on_close(self._listener)
        sockets.limit_unsent(self._listener)
        asyncio.get_running_loop().add_reader(self._listener.fileno(), self._turn_away)

    def join(self, sock: socket.socket) -> socket.socket:
        """Connect a program's socket, and return the other end, which the caller closes. Raises OSError."""
        with contextlib.suppress(OSError):  # With this option, `connect` would send nothing until the first write.
            sock.setsockopt(socket.IPPROTO_TCP, _TCP_FASTOPEN_CONNECT, False)
        if is_blocking := os.get_blocking(sock.fileno()):
            os.set_blocking(sock.fileno(), False)
        code = sock.connect_ex(loopback_for(sock, self._port))
        if is_blocking:
            os.set_blocking(sock.fileno(), True)
        if code not in (0, errno.EINPROGRESS):
            raise OSError(code, os.strerror(code))
        host, port = sock.getsockname()[:2]
        while select.select([self._listener], [], [], _ACCEPT_TIMEOUT)[0]:
            accepted, peer = self._listener.accept()
            if peer == (host.removeprefix("::ffff:"), port):
                return accepted
            accepted.close()
        raise OSError(errno.ETIMEDOUT, "loopback does not answer")

    def _turn_away(self) -> None:
        with contextlib.suppress(OSError):
            self._listener.accept()[0].close()


class Attempt(NamedTuple):
    """A socket's connection to a target."""

    target: Endpoint
    outcome: asyncio.Future[int]
    """The result is an errno, or 0 once the target has answered. It is 0 at once if nobody waits for the target."""


class RoutedConnections:
    """Hands connections to `run`, and tells each program how its own went."""

    def __init__(self, pipe: MessagePipe, takeover: Takeover, junction: Junction) -> None:
        self._pipe = pipe
        self._takeover = takeover
        self._junction = junction
        self._numbers = itertools.count()
        self._unanswered: dict[int, asyncio.Future[int]] = {}
        self._attempts: Recent[int, Attempt] = Recent()
        self._no_wait: asyncio.Future[int] = asyncio.Future()
        self._no_wait.set_result(0)
        self._waits: set[asyncio.Task[None]] = set()

    def check_tunnel(self) -> None:
        """Raise OSError if the tunnel cannot take a connection."""
        if self._pipe.is_closed or self._pipe.is_full:
            raise OSError(errno.ECONNREFUSED, "the tunnel has ended, or is not taking connections")

    def hand_over(self, sock: socket.socket, target: Endpoint, is_awaited: bool) -> asyncio.Future[int]:
        """Give a socket to the tunnel, to be relayed to a target. The result is as `Attempt.outcome`."""
        number, outcome = None, self._no_wait
        if is_awaited:
            number = next(self._numbers)
            outcome = self._unanswered[number] = asyncio.Future()
        self._pipe.send("connection", target.host, target.port, number, descriptor=sock.detach())
        return outcome

    def note_outcome(self, number: int, code: int) -> None:
        """Take `run`'s answer for one connection."""
        self._unanswered.pop(number).set_result(code)

    def note_end(self) -> None:
        """Fail the connections that `run` has not answered for, now that it has gone."""
        for number in list(self._unanswered):
            self.note_outcome(number, errno.ECONNREFUSED)

    def connect(self, call: TrappedCall, facts: SocketFacts, target: Endpoint) -> None:
        """Answer a `connect` of a TCP socket to a routed target, now or later. Raises OSError instead of answering."""
        if facts.inode in self._attempts:
            return self._connect_again(call, facts.inode, target)
        self.check_tunnel()
        with self._takeover.take(call, facts) as sock:
            is_blocking = os.get_blocking(sock.fileno())
            outcome = self.hand_over(self._junction.join(sock), target, is_blocking)
            self._attempts[inode_of(sock)] = Attempt(target, outcome)
            if is_blocking:
                self._answer_later(call, outcome, socket.socket(fileno=sock.detach()))
            else:
                call.fail(errno.EINPROGRESS)  # The socket is writable at once, and a refusal will be a reset.

    def _connect_again(self, call: TrappedCall, inode: int, target: Endpoint) -> None:
        """A program repeats `connect` to learn how it went, and the kernel repeats one that a signal interrupted."""
        attempt = self._attempts[inode]
        if attempt.outcome.done() and attempt.outcome.result():
            del self._attempts[inode]
            call.fail(attempt.outcome.result())
        elif attempt.target != target:
            call.fail(errno.EISCONN)
        elif attempt.outcome.done() or call.descriptor_flags(call.descriptor) & os.O_NONBLOCK:
            call.succeed()
        else:
            self._answer_later(call, attempt.outcome, None)

    def _answer_later(self, call: TrappedCall, outcome: asyncio.Future[int], sock: socket.socket | None) -> None:
        task = asyncio.create_task(self._wait_for_target(call, outcome, sock))
        self._waits.add(task)
        task.add_done_callback(self._waits.discard)

    async def _wait_for_target(
        self, call: TrappedCall, outcome: asyncio.Future[int], sock: socket.socket | None
    ) -> None:
        """Keep a blocking `connect` waiting, so that it gets the true error. Takes over `sock`."""
        with sock or contextlib.nullcontext(), contextlib.suppress(FileNotFoundError, ProcessLookupError):
            deadline = time.monotonic() + _send_timeout(sock)
            was_signalled = False
            while not (await asyncio.wait([outcome], timeout=_SIGNAL_POLL))[0]:
                # No signal wakes the thread while it waits for us, so Ctrl-C and alarms would seem to be ignored.
                # One that is seen twice is not about to be taken by another thread.
                is_signalled = _has_signal(call)
                if is_signalled and was_signalled:
                    return call.fail(_ERESTARTSYS)
                if time.monotonic() > deadline:
                    return call.fail(errno.EINPROGRESS)
                was_signalled = is_signalled
            if not outcome.result():
                return call.succeed()
            if sock is not None:  # After a `connect` that failed, a program may try the same socket again.
                self._attempts.pop(inode_of(sock), None)
                with contextlib.suppress(OSError):
                    call_libc("connect", sock.fileno(), bytes(16), 16)  # AF_UNSPEC disconnects it.
                sockets.was_reset(sock)  # This clears its error.
            call.fail(outcome.result())


def _send_timeout(sock: socket.socket | None) -> float:
    """Return the socket's SO_SNDTIMEO, which also limits a blocking `connect`."""
    seconds, microseconds = struct.unpack(
        "qq", sock.getsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, 16) if sock else bytes(16)
    )
    return float(seconds + microseconds / 1e6 or "inf")


def _has_signal(call: TrappedCall) -> bool:
    """Whether a signal waits for the call's thread. The kernel gives one for the whole process to its first thread."""
    own, shared, blocked = (int(call.status(name), 16) for name in ("SigPnd", "ShdPnd", "SigBlk"))
    is_first = call.process() == call.thread
    call.check_waiting()
    return bool((own | shared * is_first) & ~blocked)
