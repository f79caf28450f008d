"""The side of `run`: it has the supervisor start a command, and gives that command's connections to the tunnel."""

import contextlib
import errno
import json
import logging
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Mapping, Sequence
from typing import Any, Self

import anyio

from tunnelkit.config.settings import TunnelSettings
from tunnelkit.control.handle import TunnelHandle
from tunnelkit.errors import TargetError, TunnelError, our_bug
from tunnelkit.model.addresses import Endpoint
from tunnelkit.model.routes import describe_way, routes_of
from tunnelkit.model.secrets import public_environ
from tunnelkit.run.routing import kernel
from tunnelkit.run.routing.checks import CannotRoute, check_names, check_system
from tunnelkit.run.routing.pipe import MessagePipe, Orders
from tunnelkit.runtime.tasks import Notifier, TaskScope

log = logging.getLogger(__name__)

_CLOSE_ON_EXEC = 1
_KILLED = "tunnelkit's supervisor was killed. The command has no network without it, and is ended."
_ERRNOS = {
    "refused": errno.ECONNREFUSED,
    "timeout": errno.ETIMEDOUT,
    "prohibited": errno.EACCES,
    "unreachable": errno.EHOSTUNREACH,
}


class RoutedProcess:
    """A Process that runs under a supervisor, with the `route` and `dns` of some settings.

    Making it starts the supervisor, which can then load while the tunnel logs in, and raises SettingsError if the
    routes cannot be applied on this machine. Its maker calls `through` before `start`, and `close` in the end.
    """

    _tunnel: TunnelHandle

    def __init__(self, settings: TunnelSettings) -> None:
        check_system()
        check_names(routes_of(settings.route), settings.dns is not None, os.environ)
        self.pid = 0
        self._settings = settings
        self._status: int | None = None
        self._pidfd: int | None = None
        self._failure: Exception | None = None
        self._is_last = False
        self._changes = Notifier()
        self._tasks = TaskScope(self._on_crash)
        ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        with theirs:
            self._supervisor = _start_supervisor(theirs)
        self._pipe = MessagePipe(ours, self._on_message, self._changes.notify)

    def through(self, tunnel: TunnelHandle) -> Self:
        """Name the tunnel that is to carry the command's connections."""
        self._tunnel = tunnel
        return self

    async def start(self, words: Sequence[str], environment: Mapping[str, str]) -> None:
        """Start the command. Raises CannotRoute, or OSError if it cannot be executed."""
        orders = Orders(
            words=list(words),
            environment=dict(environment),
            blocked_signals=list(signal.pthread_sigmask(signal.SIG_BLOCK, [])),
            routes=list(self._settings.route),
            dns=self._settings.dns,
            log_level=max(log.getEffectiveLevel(), logging.INFO),
        )
        with open(kernel.call_libc("memfd_create", b"orders", _CLOSE_ON_EXEC), "w") as file:
            json.dump(orders, file)
            file.seek(0)
            self._pipe.send("start", descriptor=os.dup(file.fileno()))
        with anyio.CancelScope(shield=True):  # The command is on its way, and `close` can end it only once it is known.
            await self._changes.until(lambda: self.pid or self._pipe.is_closed)
        if not self.pid:
            raise self._failure or CannotRoute("tunnelkit's supervisor could not start")

    def send_signal(self, number: int) -> None:
        """Signal the command, unless it has ended. It is not our child, so its id alone might be another's by now."""
        if self._pidfd is not None:
            with contextlib.suppress(ProcessLookupError):
                kernel.signal_process(self._pidfd, number)

    async def wait(self) -> int:
        """Return the command's status, once the tunnel has all the connections that it made.

        Raises TunnelError if the supervisor has been killed.
        """
        await self._changes.until(lambda: self._status is not None or self._pipe.is_closed)
        self._pipe.close()
        await self._tasks.aclose()
        if self._status is None:
            raise self._failure or TunnelError(_KILLED)
        return self._status

    def close(self) -> None:
        """Stop routing, and end the command if it still runs. The supervisor stays for any process that it leaves."""
        self._pipe.close()
        self._tasks.cancel()
        if self._pidfd is not None:
            self.send_signal(signal.SIGTERM)
            os.close(self._pidfd)
            self._pidfd = None
        if not self.pid:
            self._supervisor.kill()  # It may still be loading.
        if not self.pid or self._is_last:
            self._supervisor.wait()  # It is exiting. In a container, nobody else might collect it.

    def _on_crash(self, error: Exception) -> None:
        self._failure = our_bug(error)
        self._pipe.close()

    def _on_message(self, message: list[Any], descriptor: int | None) -> None:
        match message:
            case ["connection", host, port, number]:
                self._hand_over(descriptor, Endpoint(host, port), number)
            case ["log", level, text]:
                log.log(level, "%s", text)
            case ["started", pid]:
                self.pid, self._pidfd = pid, descriptor
            case ["ended", status, is_last]:
                self._status, self._is_last = status, is_last
            case ["unable", why]:
                self._failure = CannotRoute(why)
            case ["not_run", code]:
                self._failure = OSError(code, os.strerror(code))
        if message[0] != "connection":  # Those are many, and change nothing that is waited for.
            self._changes.notify()

    def _hand_over(self, descriptor: int | None, target: Endpoint, number: int | None) -> None:
        log.info("%s", describe_way(target, is_routed=True))
        if descriptor is None:  # The kernel has dropped the socket, as this process had no descriptor to spare.
            log.warning("The connection to %s was reset, as tunnelkit is out of descriptors.", target)
            if number is not None:
                self._pipe.send("answered", number, errno.EMFILE)
        elif number is None:
            self._tunnel.carry(socket.socket(fileno=descriptor), target)
        else:
            self._tasks.spawn(self._answer, socket.socket(fileno=descriptor), target, number)

    async def _answer(self, sock: socket.socket, target: Endpoint, number: int) -> None:
        code = 0
        try:
            await self._tunnel.carry_and_wait(sock, target)
        except TunnelError as error:  # The tunnel has counted and logged it.
            code = _ERRNOS[error.reason] if isinstance(error, TargetError) else errno.ENETUNREACH
        self._pipe.send("answered", number, code)


def _start_supervisor(sock: socket.socket) -> subprocess.Popen[bytes]:
    """Start the supervisor with every signal blocked, and with all that the command is to inherit from `run`."""
    words = [sys.executable, "-P", "-m", "tunnelkit.run.routing.supervisor", str(sock.fileno())]
    environment = public_environ() | {"PYTHONPATH": os.pathsep.join(sys.path)}
    sock.set_inheritable(True)
    before = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    try:
        return subprocess.Popen(words, env=environment, close_fds=False)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
