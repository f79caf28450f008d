"""The program of a worker process, which holds a tunnel for its parent. Its stdin is the socket to that parent."""

import asyncio
import contextlib
import logging
import os
import signal
import socket
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any

import anyio

from tunnelkit.config.plan import Plan
from tunnelkit.control.host import Host, prompt_through
from tunnelkit.control.peer import Peer
from tunnelkit.control.worker import StartOrder
from tunnelkit.engine.engine import Engine
from tunnelkit.errors import UndeliveredError
from tunnelkit.runtime import loops
from tunnelkit.runtime.limits import raise_descriptor_limit

_PARENT_POLL = 0.5


class Child(logging.Handler):
    """Makes the engine that the parent orders, and sends the parent that tunnel's log, events and prompts.

    `start` is given the engine, and returns once it is ready. Whoever made the Child closes the engine.
    """

    _host: Host

    def __init__(self, start: Callable[[Engine], Awaitable[None]]) -> None:
        super().__init__()
        self.engine: Engine | None = None
        self._start = start
        self._loop = asyncio.get_running_loop()
        self._parent = Peer(socket.socket(fileno=os.dup(0)), self._answer)
        with open(os.devnull) as nothing:
            os.dup2(nothing.fileno(), 0)
        raise_descriptor_limit()

    async def serve(self) -> None:
        """Answer the parent until it hangs up or dies."""
        parent_pid = os.getppid()
        # A process that the parent forked from C code holds the socket open too, so its end of file is not enough.
        while os.getppid() == parent_pid and not self._parent.is_lost:
            with anyio.move_on_after(_PARENT_POLL):
                await self._parent.wait_closed()
        self._parent.close()

    def emit(self, record: logging.LogRecord) -> None:
        """Send a log record to the parent. Any thread may call this."""
        if not hasattr(record, "file_only"):
            line = (record.name, record.levelno, self.format(record))
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                self._loop.call_soon_threadsafe(self._parent.notify, "log", *line)

    async def _answer(self, name: str, arguments: Sequence[Any]) -> object:
        if name != "start":
            return await self._host.answer(name, arguments)
        self.engine = self._make_engine(arguments[0])
        self._host = Host(self.engine, self._parent)
        await self._start(self.engine)
        return self.engine.status()

    def _make_engine(self, order: StartOrder) -> Engine:
        os.environ.pop("PYTHONPATH", None)  # A ProxyCommand gets the user's, not the one that started this process.
        if order["python_path"]:
            os.environ["PYTHONPATH"] = order["python_path"]
        self.setLevel(order["log_level"])
        logger = logging.getLogger("tunnelkit")
        logger.setLevel(min(self.level, logging.INFO) or logging.DEBUG)  # A named tunnel's log file gets INFO.
        logger.addHandler(self)
        on_prompt = partial(prompt_through, self._parent) if order["can_ask"] else None
        return Engine(Plan.from_json(order["plan"]), partial(self._parent.notify, "event"), on_prompt)


async def _main() -> None:
    child = Child(Engine.start)
    # A service manager signals the whole group. The parent may still need the tunnel, which ends with the parent.
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, lambda: None)
    await child.serve()
    if child.engine is not None:
        with contextlib.suppress(UndeliveredError):  # The parent died without closing, so nobody is left to tell.
            await child.engine.close()


if __name__ == "__main__":
    loops.run(_main())
    os._exit(0)  # The parent is waiting, and nothing is left that needs the interpreter's slow clean-up.
