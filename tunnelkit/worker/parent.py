"""Starting a tunnel's process. The request and its secrets go over a socket pair, not argv or the environment."""

import contextlib
import logging
import os
import socket
import subprocess
import sys
import threading
from collections.abc import Sequence
from typing import Any

from tunnelkit.config.request import Request
from tunnelkit.config.secrets import public_environ
from tunnelkit.errors import GatewayError, SettingsError, TunnelError
from tunnelkit.events import EventHandler, PromptHandler, ask
from tunnelkit.offload import in_thread
from tunnelkit.worker.peer import Peer, PeerLost

_EXIT_PATIENCE = 3.0


class Worker:
    def __init__(self, on_event: EventHandler | None, on_prompt: PromptHandler | None) -> None:
        self._on_event, self._on_prompt = on_event, on_prompt
        self._process: subprocess.Popen[bytes] | None = None
        self._socket: socket.socket | None = None
        self._peer: Peer | None = None

    async def spawn(self, module: str, request: Request, keep: Sequence[int] = (), detached: bool = False) -> None:
        """Run `module` with the request. It inherits the descriptors in `keep`, and stderr unless `detached`."""
        if sys.platform == "win32":
            raise SettingsError("A tunnel in its own process needs a Unix system.")
        if not sys.executable or getattr(sys, "frozen", False):  # it would start the program itself again
            raise SettingsError("A tunnel in its own process needs a Python interpreter, and this program has none.")
        # It must find the packages that we found, however our path came about.
        path = os.pathsep.join(entry or os.curdir for entry in sys.path if isinstance(entry, str))
        ours, theirs = socket.socketpair()
        with theirs:
            try:
                self._process = subprocess.Popen(
                    [sys.executable, "-P", "-m", module, *map(str, keep)],
                    stdin=theirs.fileno(),
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL if detached else None,
                    env=public_environ() | {"PYTHONPATH": path},
                    pass_fds=keep,
                    start_new_session=True,  # out of reach of the terminal's Ctrl-C
                )
            except OSError as error:
                ours.close()
                raise TunnelError(f"Cannot start {sys.executable} for the tunnel: {error.strerror}.") from error
        self._socket = ours
        self._peer = await Peer.over(ours.dup(), self._answer)
        level = logging.getLogger("tunnelkit").getEffectiveLevel()
        await self.call(
            "configure", request.to_json(), self._on_prompt is not None, level, os.environ.get("PYTHONPATH")
        )

    async def call(self, name: str, *args: object) -> Any:
        assert self._peer is not None and self._process is not None
        try:
            return await self._peer.call(name, *args)
        except PeerLost:
            with contextlib.suppress(subprocess.TimeoutExpired):
                await in_thread(self._process.wait, _EXIT_PATIENCE)
            code = self._process.returncode or 0
            how = f"was killed by signal {-code}" if code < 0 else f"ended with status {code}"
            raise GatewayError(f"The tunnel's process {how}. Open the tunnel again.") from None

    def let_go(self) -> None:
        """Leave a background tunnel to itself. It is reaped if it ends before we do."""
        assert self._process is not None
        self._hang_up()
        threading.Thread(target=self._process.wait, name="tunnelkit", daemon=True).start()

    def _hang_up(self) -> None:
        """A worker ends when this happens; a background tunnel that is ready goes on."""
        if self._socket is not None:
            with self._socket, contextlib.suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)  # closing is not enough if we have forked since
            self._socket = None
        if self._peer is not None:
            self._peer.close()

    async def stop(self) -> None:
        self._hang_up()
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
