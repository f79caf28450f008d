"""Starting and controlling a worker, which is a child process that runs one tunnel. child.py is the worker's side.

The plan holds secrets, so it is sent over a socket pair, and not in the worker's arguments or environment.
"""

import contextlib
import logging
import os
import socket
import subprocess
import sys
import threading
from collections.abc import Sequence
from functools import partial
from typing import Self, TypedDict

from tunnelkit.config.plan import CONSUL_PREFIX, Plan, PlanJson
from tunnelkit.control.client import SocketHandle
from tunnelkit.control.peer import Peer, PeerLost
from tunnelkit.errors import GatewayError, SettingsError, TunnelError
from tunnelkit.model.events import Event, EventHandler, Notice, Prompt, PromptHandler, log_notice
from tunnelkit.model.questions import ask
from tunnelkit.model.secrets import public_environ
from tunnelkit.model.status import Status
from tunnelkit.runtime.threads import in_thread

_EXIT_PATIENCE = 3.0
"""How long a worker that has been hung up on gets to exit before it is killed."""


class StartOrder(TypedDict):
    """The argument of `start`, which is the first call that a worker gets."""

    plan: PlanJson
    can_ask: bool
    log_level: int
    python_path: str | None


class WorkerHandle(SocketHandle):
    """The handle of a tunnel in a worker. It owns the process, which `close` ends and `let_go` leaves running."""

    _process: subprocess.Popen[bytes]

    @classmethod
    async def open(
        cls,
        plan: Plan,
        on_event: EventHandler | None,
        on_prompt: PromptHandler | None,
        *,
        module: str = "tunnelkit.control.child",
        lock: int | None = None,
    ) -> Self:
        """Start a tunnel in a process that runs `module`, and return its handle once it is ready.

        The caller calls `close` or `let_go` on the handle. Raises TunnelError, and then the process has ended.

        `lock` is the descriptor of the lock on a tunnel's name, for a worker that is to outlive this process. Such a
        worker inherits the lock, and none of this process's standard streams.
        """
        sock, process = _spawn(module, plan, lock)
        peer = Peer(sock, partial(answer_tunnel, on_event, on_prompt))
        order = StartOrder(
            plan=plan.to_json(),
            can_ask=on_prompt is not None,
            log_level=logging.getLogger("tunnelkit").getEffectiveLevel(),
            python_path=os.environ.get("PYTHONPATH"),
        )
        try:
            status: Status = await peer.ask("start", order)
        except BaseException as error:
            peer.close()
            await in_thread(_reap, process)
            if isinstance(error, PeerLost):
                raise _how_it_ended(process) from None
            raise
        handle = cls(peer, plan, status)
        handle._process = process
        return handle

    def let_go(self) -> Status:
        """Disconnect from a background tunnel, leaving it running, and return its latest status.

        A thread waits for the worker, so that it leaves no zombie if it ends before this process does.
        """
        self._peer.close()
        threading.Thread(target=self._process.wait, name="tunnelkit", daemon=True).start()
        return self._status

    async def close(self, *, drain: bool = False) -> None:
        try:
            await super().close(drain=drain)
        finally:
            if not self._owner.was_forked:
                await in_thread(_reap, self._process)

    async def _let_go(self, drain: bool) -> None:
        self._status = await self._peer.ask("close", drain)

    async def _why_lost(self) -> GatewayError:
        await in_thread(_reap, self._process)
        return _how_it_ended(self._process)


async def answer_tunnel(
    on_event: EventHandler | None, on_prompt: PromptHandler | None, name: str, arguments: Sequence[object]
) -> object:
    """Answer what a tunnel in another process asks of its caller: prompts, notices, events and log lines."""
    match name, arguments:
        case "prompt", [Prompt() as prompt]:
            return await ask(on_prompt, prompt)
        case "notice", [str(speaker), str(text), bool(was_prompted), *_]:
            log_notice(Notice(speaker, text, was_prompted))
        case "event", [Event() as event] if on_event is not None:
            on_event(event)
        case "log", [str(logger), int(level), str(line)]:
            logging.getLogger(logger).log(level, "%s", line)
    return None


def _spawn(module: str, plan: Plan, lock: int | None) -> tuple[socket.socket, subprocess.Popen[bytes]]:
    if sys.platform == "win32":
        raise SettingsError("A tunnel in its own process needs a Unix system.")
    if not sys.executable or getattr(sys, "frozen", False):  # A frozen program would start itself again.
        raise SettingsError("A tunnel in its own process needs a Python interpreter, and this program has none.")
    # Take Consul's variables from the plan, and not from this process, so that a restarted tunnel keeps those of its
    # first start.
    environment = {name: value for name, value in public_environ().items() if not name.startswith(CONSUL_PREFIX)}
    environment |= {name: value for name, value in plan.variables.items() if name.startswith(CONSUL_PREFIX)}
    # The worker must find the packages that this process found, however its path came about.
    environment["PYTHONPATH"] = os.pathsep.join(entry or os.curdir for entry in sys.path if isinstance(entry, str))
    inherited = [] if lock is None else [lock]
    shown_line = [plan.as_ssh.line] if plan.as_ssh else []
    ours, theirs = socket.socketpair()
    with theirs:
        try:
            return ours, subprocess.Popen(
                [sys.executable, "-P", "-m", module, *map(str, inherited), *shown_line],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL if inherited else None,
                env=environment,
                pass_fds=inherited,
                # A new session keeps Ctrl-C from reaching the worker. A background tunnel starts its own session after
                # the login, during which a ProxyCommand may need the terminal.
                start_new_session=not inherited,
            )
        except OSError as error:
            ours.close()
            raise TunnelError(f"Cannot start {sys.executable} for the tunnel: {error.strerror}.") from error


def _reap(process: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(_EXIT_PATIENCE)
    process.kill()
    process.wait()


def _how_it_ended(process: subprocess.Popen[bytes]) -> GatewayError:
    code = process.returncode
    how = f"was killed by signal {-code}" if code < 0 else f"ended with status {code}"
    return GatewayError(f"The tunnel's process {how}. Open the tunnel again.")
