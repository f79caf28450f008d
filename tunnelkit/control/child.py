"""The process that holds a tunnel for its parent. Its stdin is the socket to that parent."""

import asyncio
import contextlib
import logging
import os
import signal
import socket
from collections.abc import Sequence
from typing import cast

import anyio

from tunnelkit.config.plan import Plan
from tunnelkit.control.commands import COMMANDS, Caller
from tunnelkit.control.peer import Peer
from tunnelkit.control.worker import Configuration
from tunnelkit.engine.engine import Engine
from tunnelkit.model.events import Event
from tunnelkit.runtime import loops
from tunnelkit.runtime.limits import raise_descriptor_limit

_PARENT_POLL = 0.5


class Child(logging.Handler):
    """Owns the engine. It answers the parent, and sends it the tunnel's log, events and prompts."""

    _parent: Peer

    def __init__(self) -> None:
        super().__init__()
        self.engine: Engine | None = None
        self._loop = asyncio.get_running_loop()
        self._parent_level = logging.WARNING

    async def serve(self) -> None:
        """Answer the parent until it hangs up or dies."""
        parent_pid = os.getppid()
        sock = socket.socket(fileno=os.dup(0))
        with open(os.devnull) as nothing:
            os.dup2(nothing.fileno(), 0)
        raise_descriptor_limit()
        self._parent = await Peer.over(sock, self.answer)
        # A process that the parent forked from C code holds the socket open too, so its end of file is not enough.
        while os.getppid() == parent_pid:
            with anyio.move_on_after(_PARENT_POLL):
                return await self._parent.wait_closed()
        self._parent.close()

    async def answer(self, name: str, arguments: Sequence[object]) -> object:
        if self.engine is None:  # The first call is always this one.
            self._configure(cast(Configuration, arguments[0]))
            return None
        return await Caller(self.engine).call(COMMANDS[name], *arguments)

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= self._parent_level and not hasattr(record, "file_only"):
            line = (record.name, record.levelno, self.format(record))
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                self._loop.call_soon_threadsafe(self._parent.notify, "log", *line)

    def _configure(self, configuration: Configuration) -> None:
        os.environ.pop("PYTHONPATH", None)  # A ProxyCommand gets the user's, not the one that we were started with.
        if configuration["python_path"]:
            os.environ["PYTHONPATH"] = configuration["python_path"]
        self._parent_level = configuration["log_level"]
        logger = logging.getLogger("tunnelkit")
        logger.setLevel(min(self._parent_level, logging.INFO) or logging.DEBUG)
        logger.addHandler(self)
        on_prompt = self._parent.prompt if configuration["can_ask"] else None
        self.engine = Engine(Plan.from_json(configuration["plan"]), self._tell, on_prompt)

    def _tell(self, event: Event) -> None:
        self._parent.notify("event", event)


async def _main() -> None:
    child = Child()
    # A service manager signals the whole group. The parent may still need the tunnel, and it ends with the parent.
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, lambda: None)
    await child.serve()
    if child.engine is not None:
        await child.engine.close()


if __name__ == "__main__":
    loops.run(_main())
    os._exit(0)  # The parent is waiting, and nothing is left that needs the interpreter's slow clean-up.
