"""Starting a tunnel's process. The request and its secrets go over a socket pair, not argv or the environment."""

import contextlib
import logging
import os
import socket
import subprocess
import sys
from collections.abc import Sequence
from typing import Any

from tunnelkit.config.request import Request
from tunnelkit.config.secrets import public_environ
from tunnelkit.errors import SettingsError, TunnelError
from tunnelkit.events import EventHandler, PromptHandler, ask
from tunnelkit.offload import in_thread
from tunnelkit.worker.peer import Peer

_EXIT_PATIENCE = 3.0


class Worker:
    def __init__(self, on_event: EventHandler | None, on_prompt: PromptHandler | None) -> None:
        self._on_event, self._on_prompt = on_event, on_prompt
        self._process: subprocess.Popen[bytes] | None = None
        self._peer: Peer | None = None

    async def spawn(self, module: str, request: Request, keep: Sequence[int] = (), detached: bool = False) -> None:
        """Run `module` with the request. It inherits the descriptors in `keep`, and stderr unless `detached`."""
        if sys.platform == "win32":
            raise SettingsError("A tunnel in its own process needs a Unix system.")
        ours, theirs = socket.socketpair()
        with theirs:
            try:
                self._process = subprocess.Popen(
                    [sys.executable, "-P", "-m", module, *map(str, keep)],
                    stdin=theirs.fileno(),
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL if detached else None,
                    # It must find the packages that we found, however our path came about.
                    env=public_environ() | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
                    pass_fds=keep,
                    start_new_session=True,  # out of reach of the terminal's Ctrl-C
                )
            except OSError as error:
                ours.close()
                raise TunnelError(f"Cannot start {sys.executable} for the tunnel: {error.strerror}.") from error
        self._peer = await Peer.over(ours, self._answer)
        level = logging.getLogger("tunnelkit").getEffectiveLevel()
        await self.call(
            "configure", request.to_json(), self._on_prompt is not None, level, os.environ.get("PYTHONPATH")
        )

    async def call(self, name: str, *args: object) -> Any:
        assert self._peer is not None
        return await self._peer.call(name, *args)

    def let_go(self) -> None:
        """Hang up. A worker ends when that happens; a background tunnel that is ready goes on."""
        if self._peer is not None:
            self._peer.close()

    async def stop(self) -> None:
        self.let_go()
        if self._process is not None:
            await in_thread(self._reap, self._process)

    @staticmethod
    def _reap(process: "subprocess.Popen[bytes]") -> None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(_EXIT_PATIENCE)
        process.kill()
        process.wait()

    async def _answer(self, name: str, *args: Any) -> object:
        if name == "prompt":
            return await ask(self._on_prompt, args[0])
        if name == "event" and self._on_event is not None:
            self._on_event(args[0])
        elif name == "log":
            logging.getLogger(args[0]).log(args[1], "%s", args[2])
        return None
