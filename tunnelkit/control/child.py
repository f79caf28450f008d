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
    """The worker's end of the connection to its parent.

    On the parent's `start` call it makes an engine, and passes it to the `start` function, which must return once the
    engine is ready. A `Host` answers all later calls. The tunnel's events and prompts go to the parent, and so do its
    log records, which is why this is a logging handler.

    Making a Child takes over stdin, and replaces it with the null device. Whoever made the Child closes `engine`.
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
        # Watch the parent's pid as well as the socket. If C code in the parent has forked, the fork holds the socket
        # open, and no end of file comes when the parent dies.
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
        # The parent set PYTHONPATH so that this process finds its packages. Put the user's own value back, for a
        # ProxyCommand to inherit.
        os.environ.pop("PYTHONPATH", None)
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
    # Ignore SIGTERM, which a service manager sends to all of a service's processes. The parent may need the tunnel
    # while it shuts down, and the tunnel ends when the parent does.
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, lambda: None)
    await child.serve()
    if child.engine is not None:
        with contextlib.suppress(UndeliveredError):  # The parent died without closing, so nobody is left to tell.
            await child.engine.close()


if __name__ == "__main__":
    loops.run(_main())
    os._exit(0)  # The parent is waiting, and nothing is left that needs the interpreter's slow clean-up.
