"""Calls in both directions over one stream socket. Each message is four bytes of length, and then that much JSON.

    {"v": 1, "id": 7, "call": "status", "args": []}   →   {"v": 1, "id": 7, "result": …}  or  "error": …

A call without an id wants no answer, and {"cancel": 7} gives one up.
"""

import asyncio
import contextlib
import itertools
import logging
import socket
from collections.abc import Awaitable, Callable, Sequence
from typing import ParamSpec, Self, TypeVar, cast

from tunnelkit.control import messages
from tunnelkit.control.commands import Command
from tunnelkit.control.messages import Message
from tunnelkit.errors import TunnelError, our_bug
from tunnelkit.model.events import Prompt
from tunnelkit.runtime.fork import keep_from_forks
from tunnelkit.runtime.tasks import Changes, Job, TaskScope

log = logging.getLogger(__name__)

P = ParamSpec("P")
T = TypeVar("T")

VERSION = 1
MAX_MESSAGE = 1024 * 1024 * 1024
MAX_UNSENT_NOTICES = 1024 * 1024

Handler = Callable[[str, Sequence[object]], Awaitable[object]]
"""Answers a call, given its name and arguments."""


class PeerLost(TunnelError):
    """The other process went away."""


async def answer_nothing(name: str, arguments: Sequence[object]) -> None:
    """The Handler of a side that only calls."""


class Peer:
    """Owns one end of the socket, the calls that wait for an answer, and the tasks that are answering.

    It is a Controller, if the other side has a tunnel.
    """

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, handler: Handler) -> None:
        self._reader = reader
        self._writer = writer
        self._handler = handler
        self._ids = itertools.count(1)
        self._replies: dict[int, Message | None] = {}
        self._answers: dict[int, Job] = {}
        self._changes = Changes()
        self._is_lost = False
        self._tasks = TaskScope()
        self._tasks.spawn(self._read)

    @classmethod
    async def over(cls, sock: socket.socket, handler: Handler = answer_nothing) -> Self:
        keep_from_forks(sock)
        return cls(*await asyncio.open_unix_connection(sock=sock), handler)

    async def call(self, command: Command[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        assert not kwargs, "only arguments by position can travel"
        return cast(T, await self.ask(command.name, *args))

    async def ask(self, name: str, *arguments: object) -> object:
        """Raises what the other side raised, or PeerLost. Cancelling this cancels the work there."""
        number = next(self._ids)
        self._send({"id": number, "call": name, "args": arguments})
        self._replies[number] = None
        try:
            await self._changes.until(lambda: self._replies[number] or self._is_lost)
        except asyncio.CancelledError:
            self._send({"cancel": number})
            raise
        finally:
            reply = self._replies.pop(number)
        if reply is None:
            raise PeerLost("The tunnel's process has ended.")
        if "error" in reply:
            raise reply["error"]
        return reply["result"]

    async def prompt(self, prompt: Prompt) -> str | None:
        """An `on_prompt` that puts the question to the other side. Once that has gone, nobody can answer."""
        with contextlib.suppress(PeerLost):
            return cast(str | None, await self.ask("prompt", prompt))
        return None

    def notify(self, name: str, *arguments: object) -> None:
        """Send without waiting. It is dropped if the other side is far behind, as that may be blocked on us."""
        if not self._writer.is_closing() and self._writer.transport.get_write_buffer_size() < MAX_UNSENT_NOTICES:
            self._send({"call": name, "args": arguments})

    async def wait_closed(self) -> None:
        await self._changes.until(lambda: self._is_lost)

    def close(self) -> None:
        self._writer.close()

    def _send(self, message: Message) -> None:
        if not self._writer.is_closing():
            data = messages.encode({"v": VERSION, **message})
            if len(data) > MAX_MESSAGE:
                raise TunnelError(f"More than {MAX_MESSAGE} bytes cannot pass between processes. Use worker='thread'.")
            self._writer.write(len(data).to_bytes(4) + data)

    async def _read(self) -> None:
        try:
            with contextlib.suppress(OSError, EOFError, ValueError, KeyError, TypeError, RecursionError):
                while (size := int.from_bytes(await self._reader.readexactly(4))) <= MAX_MESSAGE:
                    self._receive(messages.decode(await self._reader.readexactly(size)))
        finally:
            self._writer.close()
            self._is_lost = True
            self._changes.notify()
            self._tasks.cancel()

    def _receive(self, message: Message) -> None:
        if "call" in message:
            job = self._tasks.spawn(self._answer, message.get("id"), message["call"], message["args"])
            if "id" in message:
                self._answers[message["id"]] = job
        elif "cancel" in message:
            if message["cancel"] in self._answers:
                self._answers[message["cancel"]].cancel()
        elif message["id"] in self._replies:
            self._replies[message["id"]] = message
            self._changes.notify()

    async def _answer(self, number: int | None, name: str, arguments: Sequence[object]) -> None:
        def reply(**outcome: object) -> None:
            if number is not None:
                self._send({"id": number, **outcome})

        try:
            reply(result=await self._handler(name, arguments))
        except TunnelError as error:
            reply(error=error)
        except Exception as error:
            log.exception("The call %s failed.", name)
            reply(error=our_bug(error))
        finally:
            if number is not None:
                self._answers.pop(number, None)
