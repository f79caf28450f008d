"""Calls in both directions over one unix socket. messages.py encodes each message.

    {"v": 2, "id": 7, "call": "status", "args": []}   →   {"v": 2, "id": 7, "result": …}  or  "error": …

A call without an id gets no answer, and {"cancel": 7} cancels call 7. A call with "sockets": N has that many
descriptors attached to its first byte. {"goodbye": true} says that the sender is about to hang up on purpose.

`v` is the version of the calls. Two processes of different versions exchange only `status` and `close`, whose
messages never change, so that a tunnel which outlives an upgrade can still be listed and closed.
"""

import asyncio
import contextlib
import itertools
import logging
import socket
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

import anyio

from tunnelkit.control import messages
from tunnelkit.control.messages import VERSION, Message
from tunnelkit.errors import TunnelError, our_bug
from tunnelkit.runtime.fork import keep_from_forks
from tunnelkit.runtime.tasks import Job, Notifier, TaskScope

log = logging.getLogger(__name__)

MAX_UNSENT_NOTICES = 1000
"""`notify` drops its message if this many are already waiting to be sent."""

_CALLS_OF_EVERY_VERSION = ("status", "close")
_MAX_SOCKETS = 2
_READ_SIZE = 64 * 1024
_LAST_ANSWERS_PATIENCE = 1.0

Handler = Callable[[str, Sequence[Any]], Awaitable[object]]
"""Answers a call, given its name and arguments. Sockets that were passed come last, and the handler closes them."""


class PeerLost(TunnelError):
    """The connection to the other process has closed, so a call cannot be answered."""


async def answer_nothing(name: str, arguments: Sequence[object]) -> None:
    """Ignore a call, and answer None. This is the Handler for a side that only makes calls."""


class Peer:
    """One end of a connection, which makes calls and has `handler` answer those of the other end.

    It owns the socket, and a task for each call that it is answering. Whoever made it calls `close` or `finish`. It
    uses the socket directly, because asyncio's streams cannot carry descriptors.
    """

    def __init__(self, sock: socket.socket, handler: Handler = answer_nothing) -> None:
        self.is_lost = False
        """Whether either side has hung up."""
        self.has_vanished = False
        """Whether the other side went without calling `finish`, as a process that is killed does."""
        self._has_said_goodbye = False
        self.version = VERSION
        """The version of the other side, once it has sent anything."""
        self._sock = sock
        self._handler = handler
        self._loop = asyncio.get_running_loop()
        self._ids = itertools.count(1)
        self._replies: dict[int, Message | None] = {}
        self._answers: dict[int, Job] = {}
        self._changes = Notifier()
        self._tasks = TaskScope(on_crash=lambda error: self.close())  # The other side must not wait for ever.
        self._unsent: deque[tuple[memoryview, list[socket.socket]]] = deque()
        self._received = bytearray()
        self._passed: deque[list[socket.socket]] = deque()
        keep_from_forks(sock)
        sock.setblocking(False)
        self._loop.add_reader(sock.fileno(), self._read)

    async def ask(self, name: str, *arguments: object, sockets: Sequence[socket.socket] = ()) -> Any:
        """Make a call, and return its result. Raises what the other side raised, or PeerLost.

        Cancelling this cancels the work there. The `sockets` are passed to the other side, and closed here.
        """
        number = next(self._ids)
        self._send({"id": number, "call": name, "args": arguments}, sockets)
        self._replies[number] = None
        try:
            await self._changes.until(lambda: self._replies[number] or self.is_lost)
        except asyncio.CancelledError:
            self._send({"cancel": number})
            raise
        finally:
            reply = self._replies.pop(number)
        if reply is None:
            raise PeerLost("The tunnel's process has ended.")
        return messages.result_of(reply)

    def notify(self, name: str, *arguments: object, sockets: Sequence[socket.socket] = ()) -> None:
        """Make a call that gets no answer. The `sockets` are passed to the other side, and closed here.

        The call is dropped if MAX_UNSENT_NOTICES messages are waiting to be sent. Waiting for room instead could
        deadlock, because the other side may itself be waiting for this one.
        """
        if len(self._unsent) < MAX_UNSENT_NOTICES:
            self._send({"call": name, "args": arguments}, sockets)
        else:
            _close_all(sockets)

    async def wait_closed(self) -> None:
        """Return once either side has hung up."""
        await self._changes.until(lambda: self.is_lost)

    async def finish(self) -> None:
        """Give the calls that are being answered a moment to finish, and hang up. An answer may report lost data."""
        self._send({"goodbye": True})
        with contextlib.closing(self), anyio.move_on_after(_LAST_ANSWERS_PATIENCE):
            await self._tasks.wait()

    def close(self) -> None:
        """Hang up, and cancel the calls that are being answered. It may be called again."""
        if self.is_lost:
            return
        self.is_lost = True
        self._loop.remove_reader(self._sock.fileno())
        self._loop.remove_writer(self._sock.fileno())
        with contextlib.suppress(OSError):  # Closing is not enough if C code has forked, and so holds a copy.
            self._sock.shutdown(socket.SHUT_RDWR)
        _close_all([self._sock], *self._passed, *(sockets for _, sockets in self._unsent))
        self._changes.notify()
        self._tasks.cancel()

    def _send(self, message: Message, sockets: Sequence[socket.socket] = ()) -> None:
        if self.is_lost:
            return _close_all(sockets)
        data = messages.pack(message | ({"sockets": len(sockets)} if sockets else {}))
        self._unsent.append((memoryview(data), list(sockets)))
        self._write()

    def _write(self) -> None:
        while self._unsent:
            data, sockets = self._unsent[0]
            try:
                descriptors = [each.fileno() for each in sockets]
                sent = socket.send_fds(self._sock, [data], descriptors) if sockets else self._sock.send(data)
            except BlockingIOError:
                return self._loop.add_writer(self._sock.fileno(), self._write)
            except ConnectionError:  # The other side has gone. Its last messages are still to be read.
                sent = len(data)
            except OSError:
                return self.close()
            _close_all(sockets)
            self._unsent.popleft()
            if sent < len(data):
                self._unsent.appendleft((data[sent:], []))
        self._loop.remove_writer(self._sock.fileno())

    def _read(self) -> None:
        try:
            data, descriptors, flags, _ = socket.recv_fds(self._sock, _READ_SIZE, _MAX_SOCKETS)
            if descriptors or flags & socket.MSG_CTRUNC:  # That flag means that this process is out of descriptors.
                self._passed.append([*map(_adopted, descriptors)])
            self._received += data
            for message in messages.unpack(self._received):
                self._dispatch(message)
            if data:
                return
        except BlockingIOError:
            return
        except (OSError, *messages.MALFORMED):
            pass  # The connection was reset, or what arrived is not our protocol.
        self.has_vanished = not self._has_said_goodbye
        self.close()

    def _dispatch(self, message: Message) -> None:
        self.version = message["v"]
        if "call" in message:
            job = self._tasks.spawn(self._answer, message, self._passed.popleft() if "sockets" in message else [])
            if "id" in message:
                self._answers[message["id"]] = job
        elif "goodbye" in message:
            self._has_said_goodbye = True
        elif "cancel" in message:
            if message["cancel"] in self._answers:
                self._answers[message["cancel"]].cancel()
        elif message["id"] in self._replies:
            self._replies[message["id"]] = message
            self._changes.notify()

    async def _answer(self, call: Message, sockets: list[socket.socket]) -> None:
        def reply(**outcome: object) -> None:
            if "id" in call:
                self._send({"id": call["id"], **outcome})

        try:
            if call["v"] != VERSION and call["call"] not in _CALLS_OF_EVERY_VERSION:
                raise TunnelError(
                    "The running tunnel is of another release of tunnelkit. Close it, and start it again."
                )
            if len(sockets) != call.get("sockets", 0):
                _close_all(sockets)
                raise TunnelError("The running tunnel is out of descriptors. Raise `ulimit -n`, and restart it.")
            reply(result=await self._handler(call["call"], [*call["args"], *sockets]))
        except TunnelError as error:
            reply(error=error)
        except Exception as error:  # A bug in one call fails that call, and its caller is told.
            log.exception("The call %s failed.", call["call"])
            reply(error=our_bug(error))
        finally:
            self._answers.pop(call.get("id", 0), None)


def _adopted(descriptor: int) -> socket.socket:
    sock = socket.socket(fileno=descriptor)
    sock.set_inheritable(False)
    sock.setblocking(False)
    keep_from_forks(sock)
    return sock


def _close_all(*groups: Sequence[socket.socket]) -> None:
    for sock in itertools.chain(*groups):
        sock.close()
