"""Calls in both directions over one stream socket, as length-prefixed JSON.

    {"v": 1, "id": 7, "call": "status", "args": []}   →   {"v": 1, "id": 7, "result": …}  or  "error": …

A message without an id wants no answer. A background tunnel may be older than the command that talks to it, so
calls and keys are only ever added, and a new field of a record needs a default.
"""

import asyncio
import base64
import contextlib
import dataclasses
import itertools
import json
import logging
import socket
from collections.abc import Awaitable, Callable
from typing import Any, Self

from tunnelkit import errors
from tunnelkit.errors import TunnelError
from tunnelkit.events import Event, Prompt
from tunnelkit.status import ForwardStatus, RemoteResult, Status

log = logging.getLogger(__name__)

VERSION = 1
MAX_MESSAGE = 1024 * 1024 * 1024
MAX_UNSENT_NOTICES = 1024 * 1024

_TYPES: dict[str, Any] = {kind.__name__: kind for kind in (Event, Prompt, Status, ForwardStatus, RemoteResult)}

Handler = Callable[..., Awaitable[Any]]
"""Answers a call: it is given the name, then the arguments."""


class PeerLost(TunnelError):
    """The other process went away."""


class Peer:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, handler: Handler) -> None:
        self._reader, self._writer, self._handler = reader, writer, handler
        self._ids = itertools.count(1)
        self._calls: dict[int, asyncio.Future[Any]] = {}
        self._answers: dict[object, asyncio.Task[None]] = {}
        self._reading = asyncio.create_task(self._read())

    @classmethod
    async def over(cls, sock: socket.socket, handler: Handler) -> Self:
        return cls(*await asyncio.open_unix_connection(sock=sock), handler)

    async def call(self, name: str, *args: object) -> Any:
        """Raises what the other side raised, or PeerLost. Cancelling this cancels the work there."""
        number = next(self._ids)
        future = self._calls[number] = asyncio.get_running_loop().create_future()
        try:
            self._send({"id": number, "call": name, "args": args})
            await asyncio.wait([future, self._reading], return_when=asyncio.FIRST_COMPLETED)
        except asyncio.CancelledError:
            self._send({"cancel": number})
            future.cancel()
            raise
        finally:
            del self._calls[number]
        if not future.done():
            raise PeerLost("The tunnel's process has ended.")
        return future.result()

    def notify(self, name: str, *args: object) -> None:
        """Send without waiting. Dropped if the other side is far behind: it may be blocked on the tunnel itself."""
        if not self._writer.is_closing() and self._writer.transport.get_write_buffer_size() < MAX_UNSENT_NOTICES:
            self._send({"call": name, "args": args})

    async def wait_closed(self) -> None:
        await asyncio.wait([self._reading])

    def close(self) -> None:
        self._writer.close()

    def _send(self, message: dict[str, object]) -> None:
        if not self._writer.is_closing():
            data = json.dumps({"v": VERSION, **message}, default=_encode).encode()
            if len(data) > MAX_MESSAGE:
                raise TunnelError(f"More than {MAX_MESSAGE} bytes cannot pass between processes. Use worker='thread'.")
            self._writer.write(len(data).to_bytes(4) + data)

    async def _read(self) -> None:
        try:
            with contextlib.suppress(OSError, EOFError, ValueError, KeyError, TypeError, RecursionError):
                while (size := int.from_bytes(await self._reader.readexactly(4))) <= MAX_MESSAGE:
                    self._receive(json.loads(await self._reader.readexactly(size), object_hook=_decode))
        finally:
            self._writer.close()
            for answer in self._answers.values():
                answer.cancel()

    def _receive(self, message: dict[str, Any]) -> None:
        if "call" in message:
            key = message.get("id", object())
            self._answers[key] = asyncio.create_task(self._answer(message.get("id"), message["call"], message["args"]))
            self._answers[key].add_done_callback(lambda _: self._answers.pop(key, None))
        elif "cancel" in message:
            if answer := self._answers.get(message["cancel"]):
                answer.cancel()
        elif (future := self._calls.get(message["id"])) and not future.done():
            future.set_exception(message["error"]) if "error" in message else future.set_result(message["result"])

    async def _answer(self, number: int | None, name: str, args: list[object]) -> None:
        def reply(**outcome: object) -> None:
            if number is not None:
                self._send({"id": number, **outcome})

        try:
            reply(result=await self._handler(name, *args))
        except TunnelError as error:
            reply(error=error)
        except Exception as error:
            log.exception("The call %s failed.", name)
            reply(error=TunnelError(f"The tunnel's process failed unexpectedly: {type(error).__name__}."))


def _encode(value: Any) -> dict[str, object]:
    if isinstance(value, bytes | bytearray | memoryview):
        return {"$bytes": base64.b64encode(value).decode()}
    if isinstance(value, TunnelError):
        public = next(kind for kind in type(value).__mro__ if kind.__module__ == errors.__name__)
        return {"$error": public.__name__, "message": str(value), "reason": getattr(value, "reason", None)}
    if type(value).__name__ not in _TYPES:
        raise errors.SettingsError(f"A {type(value).__name__} was given where text was expected.")
    return {"$type": type(value).__name__} | {f.name: getattr(value, f.name) for f in dataclasses.fields(value)}


def _decode(data: dict[str, Any]) -> object:
    if "$bytes" in data:
        return base64.b64decode(data["$bytes"])
    if "$error" in data:
        if data["$error"] == "TargetError":
            return errors.TargetError(data["message"], data["reason"])
        kind = getattr(errors, data["$error"], None)
        return (kind if isinstance(kind, type) and issubclass(kind, TunnelError) else TunnelError)(data["message"])
    if "$type" in data:
        record = _TYPES[data["$type"]]
        return record(**{f.name: data[f.name] for f in dataclasses.fields(record) if f.name in data})
    return data
