"""A tunnel in a process of its own. The plan and its secrets go over a socket pair, not argv or the environment."""

import contextlib
import logging
import os
import socket
import subprocess
import sys
import threading
from collections.abc import Sequence
from typing import ParamSpec, TypedDict, TypeVar

from tunnelkit.config.plan import Plan, PlanJson
from tunnelkit.control.commands import Command
from tunnelkit.control.peer import Peer, PeerLost
from tunnelkit.errors import GatewayError, SettingsError, TunnelError
from tunnelkit.model.events import Event, EventHandler, Prompt, PromptHandler, ask
from tunnelkit.model.secrets import public_environ
from tunnelkit.runtime.fork import keep_from_forks
from tunnelkit.runtime.threads import in_thread

P = ParamSpec("P")
T = TypeVar("T")

_EXIT_PATIENCE = 3.0


class Configuration(TypedDict):
    """The first thing that the process is told."""

    plan: PlanJson
    can_ask: bool
    log_level: int
    python_path: str | None


class Worker:
    """Owns the process and the socket to it. It is a Controller once `spawn` has returned."""

    def __init__(self, on_event: EventHandler | None, on_prompt: PromptHandler | None) -> None:
        self._on_event = on_event
        self._on_prompt = on_prompt
        self._process: subprocess.Popen[bytes] | None = None
        self._socket: socket.socket | None = None
        self._peer: Peer | None = None

    async def spawn(self, module: str, plan: Plan, keep: Sequence[int] = (), detached: bool = False) -> None:
        """Run `module` with the plan. It inherits the descriptors in `keep`, and stderr unless `detached`."""
        if sys.platform == "win32":
            raise SettingsError("A tunnel in its own process needs a Unix system.")
        if not sys.executable or getattr(sys, "frozen", False):  # It would start the program itself again.
            raise SettingsError("A tunnel in its own process needs a Python interpreter, and this program has none.")
        # It must find the packages that we found, however our path came about.
        path = os.pathsep.join(entry or os.curdir for entry in sys.path if isinstance(entry, str))
        self._socket, theirs = socket.socketpair()
        keep_from_forks(self._socket)
        with theirs:
            try:
                self._process = subprocess.Popen(
                    [sys.executable, "-P", "-m", module, *map(str, keep)],
                    stdin=theirs.fileno(),
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL if detached else None,
                    env=public_environ() | {"PYTHONPATH": path},
                    pass_fds=keep,
                    # This puts it out of reach of Ctrl-C. A detached one leaves by itself once it has logged in.
                    start_new_session=not detached,
                )
            except OSError as error:
                raise TunnelError(f"Cannot start {sys.executable} for the tunnel: {error.strerror}.") from error
        self._peer = await Peer.over(self._socket.dup(), self._answer)
        configuration = Configuration(
            plan=plan.to_json(),
            can_ask=self._on_prompt is not None,
            log_level=logging.getLogger("tunnelkit").getEffectiveLevel(),
            python_path=os.environ.get("PYTHONPATH"),
        )
        try:
            await self._peer.ask("configure", configuration)
        except PeerLost:
            raise await self._how_it_ended() from None

    async def call(self, command: Command[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        assert self._peer is not None
        try:
            return await self._peer.call(command, *args, **kwargs)
        except PeerLost:
            raise await self._how_it_ended() from None

    def let_go(self) -> None:
        """Leave a background tunnel to itself. It is reaped if it ends before we do."""
        assert self._process is not None
        self._hang_up()
        threading.Thread(target=self._process.wait, name="tunnelkit", daemon=True).start()

    async def stop(self) -> None:
        """End the process, by force if it takes too long. Call it also after a `spawn` that failed."""
        self._hang_up()
        if self._process is not None:
            await in_thread(_reap, self._process)

    def _hang_up(self) -> None:
        """A worker ends when this happens; a background tunnel that is ready goes on."""
        if self._socket is not None:
            with self._socket, contextlib.suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)  # Closing is not enough if C code has forked since.
            self._socket = None
        if self._peer is not None:
            self._peer.close()

    async def _how_it_ended(self) -> GatewayError:
        assert self._process is not None
        with contextlib.suppress(subprocess.TimeoutExpired):
            await in_thread(self._process.wait, _EXIT_PATIENCE)
        code = self._process.returncode or 0
        how = f"was killed by signal {-code}" if code < 0 else f"ended with status {code}"
        return GatewayError(f"The tunnel's process {how}. Open the tunnel again.")

    async def _answer(self, name: str, arguments: Sequence[object]) -> object:
        match name, arguments:
            case "prompt", [Prompt() as prompt]:
                return await ask(self._on_prompt, prompt)
            case "event", [Event() as event] if self._on_event is not None:
                self._on_event(event)
            case "log", [str(logger), int(level), str(line)]:
                logging.getLogger(logger).log(level, "%s", line)
        return None


def _reap(process: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(_EXIT_PATIENCE)
    process.kill()
    process.wait()
