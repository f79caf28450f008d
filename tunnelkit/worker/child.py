"""The process that holds a tunnel for its parent. Its stdin is the socket to that parent."""

import asyncio
import contextlib
import logging
import os
import signal
import socket
from typing import Any

from tunnelkit import offload
from tunnelkit.config.request import Request
from tunnelkit.events import Prompt
from tunnelkit.tunnel import Tunnel
from tunnelkit.worker.commands import perform
from tunnelkit.worker.limits import raise_descriptor_limit
from tunnelkit.worker.peer import Peer, PeerLost

_PARENT_POLL = 0.5


class Child(logging.Handler):
    """Answers the parent, and sends it the tunnel's log, events and prompts."""

    def __init__(self) -> None:
        super().__init__()
        self.tunnel: Tunnel | None = None
        self.parent: Peer
        self._loop: asyncio.AbstractEventLoop
        self._parent_level = logging.WARNING

    async def serve(self) -> None:
        """Answer the parent until it hangs up or dies."""
        self._loop, parent_pid = asyncio.get_running_loop(), os.getppid()
        sock = socket.socket(fileno=os.dup(0))
        with open(os.devnull) as nothing:
            os.dup2(nothing.fileno(), 0)
        raise_descriptor_limit()
        self.parent = await Peer.over(sock, self.answer)
        # A process that the parent forked holds the socket open too, so its end of file is not enough.
        while os.getppid() == parent_pid:
            with contextlib.suppress(TimeoutError):
                return await asyncio.wait_for(self.parent.wait_closed(), _PARENT_POLL)
        self.parent.close()

    async def answer(self, name: str, *args: Any) -> Any:
        if name != "configure":
            assert self.tunnel is not None
            return await perform(self.tunnel, name, *args)
        request, can_ask, self._parent_level, python_path = args
        os.environ.pop("PYTHONPATH", None)  # a ProxyCommand gets the user's, not ours
        os.environ.update({"PYTHONPATH": python_path} if python_path else {})
        logger = logging.getLogger("tunnelkit")
        logger.setLevel(min(self._parent_level, logging.INFO) or logging.DEBUG)
        logger.addHandler(self)
        self.tunnel = Tunnel(
            Request.from_json(request), lambda event: self.parent.notify("event", event), self._ask if can_ask else None
        )
        return None

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= self._parent_level and not hasattr(record, "file_only"):
            with contextlib.suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(
                    self.parent.notify, "log", record.name, record.levelno, self.format(record)
                )

    async def _ask(self, prompt: Prompt) -> str | None:
        with contextlib.suppress(PeerLost):
            answer: str | None = await self.parent.call("prompt", prompt)
            return answer
        return None


async def _main() -> None:
    child = Child()
    # A service manager signals the whole group. The parent may still need the tunnel, and it ends with the parent.
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, lambda: None)
    await child.serve()
    if child.tunnel is not None:
        await child.tunnel.aclose()


if __name__ == "__main__":
    offload.run(_main())
    os._exit(0)  # the parent is waiting, and nothing is left that needs the interpreter's slow clean-up
