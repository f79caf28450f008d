"""The supervisor's process: `python -m tunnelkit.run.routing.supervisor DESCRIPTOR`, which launcher.py starts.

It starts the command under the filter, and answers the calls of all its descendants until the last has ended. Without
a supervisor those calls would fail, so it outlives `run` if they do, and no signal but SIGKILL ends it: it is started
with all of them blocked. It adopts orphans, because Yama lets a process read only its own descendants' memory.
"""

import asyncio
import contextlib
import errno
import json
import logging
import os
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from tunnelkit.model.addresses import parse_endpoint
from tunnelkit.model.routes import Routes
from tunnelkit.run.routing import kernel
from tunnelkit.run.routing.answers import RoutedNames
from tunnelkit.run.routing.call_filter import ABIS, build_filter
from tunnelkit.run.routing.connections import Junction, RoutedConnections
from tunnelkit.run.routing.decisions import Decisions
from tunnelkit.run.routing.pipe import MessagePipe, Orders
from tunnelkit.run.routing.resolver import read_resolver_config
from tunnelkit.run.routing.responder import DnsResponder
from tunnelkit.run.routing.stand_ins import StandIns
from tunnelkit.run.routing.takeover import Takeover
from tunnelkit.runtime import loops
from tunnelkit.runtime.limits import raise_descriptor_limit

_MAX_LOG_LINE = 2000


class Unable(Exception):
    """Why this machine cannot route."""


class PipeLog(logging.Handler):
    """Sends log records to `run`, as the supervisor has no stream of its own."""

    def __init__(self, pipe: MessagePipe) -> None:
        super().__init__()
        self._pipe = pipe

    def emit(self, record: logging.LogRecord) -> None:
        if not self._pipe.is_full:
            self._pipe.send("log", record.levelno, self.format(record)[-_MAX_LOG_LINE:])


class Supervisor:
    """Owns the pipe to `run`, the filter's listener and the command."""

    def __init__(self, sock: socket.socket) -> None:
        self._abi = ABIS[os.uname().machine]
        self._pipe = MessagePipe(sock, self._on_message, self._on_hang_up)
        self._orders: asyncio.Future[Orders | None] = asyncio.get_running_loop().create_future()
        self._has_no_children = asyncio.Event()
        self._connections: RoutedConnections | None = None
        # A filter applies to the thread that installs it, and to the processes which that thread starts. This thread
        # does both and nothing else, so the supervisor's own calls are never trapped. It stays, because a child may ask
        # for a signal when the thread that started it ends.
        self._filtered_thread = ThreadPoolExecutor(1)

    async def serve(self) -> None:
        """Wait for orders, and carry them out."""
        orders = await self._orders
        if orders is None:
            return
        try:
            self._connections = self._set_up(orders)
        except (Unable, OSError) as why:
            return self._pipe.send("unable", str(why))
        try:
            command = self._filtered_thread.submit(_start_command, orders).result()
        except OSError as error:
            return self._pipe.send("not_run", error.errno)
        self._pipe.send("started", command.pid, descriptor=kernel.open_process(command.pid))
        _step_aside()
        endings = kernel.watch_children()
        asyncio.get_running_loop().add_reader(endings, self._reap, command, endings)
        await self._has_no_children.wait()
        await self._pipe.flushed.wait()

    def _on_message(self, message: list[Any], descriptor: int | None) -> None:
        if descriptor is not None:
            with open(descriptor, "rb") as file:
                self._orders.set_result(json.load(file))
        elif self._connections is not None:
            self._connections.note_outcome(*message[1:])

    def _on_hang_up(self) -> None:
        if not self._orders.done():
            self._orders.set_result(None)
        elif self._connections is not None:
            self._connections.note_end()

    def _set_up(self, orders: Orders) -> RoutedConnections:
        """Install the filter, and begin to answer its calls."""
        logging.basicConfig(level=orders["log_level"], format="%(message)s", handlers=[PipeLog(self._pipe)])
        logging.getLogger("asyncio").setLevel(logging.ERROR)
        routes = Routes(orders["routes"])
        may_copy = _try_access()
        kernel.adopt_orphans()
        program = build_filter(self._abi, answers_names=bool(routes.names), swaps_sockets=not may_copy)
        try:
            listener = self._filtered_thread.submit(kernel.install_filter, self._abi, program).result()
        except OSError as error:
            if error.errno == errno.EBUSY:
                raise Unable(
                    "another program already supervises this one's system calls, and Linux allows only one. That may "
                    "be an outer `run --route`, the container runtime, or WSL2's mirrored network"
                ) from None
            raise Unable(f"this system does not allow a seccomp filter ({error.strerror})") from None

        stand_ins = StandIns()
        takeover = Takeover(may_copy)
        junction = Junction()
        connections = RoutedConnections(self._pipe, takeover, junction)
        responder = None
        if routes.names:
            search = read_resolver_config(orders["environment"]).search
            server = parse_endpoint(orders["dns"]) if orders["dns"] else None
            responder = DnsResponder(RoutedNames(routes, search, server, stand_ins, connections), takeover, junction)
        decisions = Decisions(self._abi, routes, stand_ins, takeover, connections, responder)

        def serve_call() -> None:
            with contextlib.suppress(FileNotFoundError, InterruptedError):  # The caller has stopped waiting already.
                decisions.decide(kernel.TrappedCall.receive(listener))

        asyncio.get_running_loop().add_reader(listener, serve_call)
        return connections

    def _reap(self, command: subprocess.Popen[bytes], endings: int) -> None:
        """Collect every child that has ended, and tell `run` if the command is among them."""
        os.read(endings, 1024)
        status = None
        try:
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] == command.pid and command.returncode is None:
                    status = command.returncode = os.waitstatus_to_exitcode(ended[1])
        except ChildProcessError:
            self._has_no_children.set()
        if status is not None:
            self._pipe.send("ended", status, self._has_no_children.is_set())


def _try_access() -> bool:
    """See on a child whether its memory can be read, and return whether its descriptors can be duplicated too."""
    if not os.path.exists("/proc/self") or os.readlink("/proc/self") != str(os.getpid()):
        raise Unable("/proc is not mounted, or belongs to another PID namespace")
    readable, writable = os.pipe()
    if not (child := os.fork()):
        os.close(writable)
        os.read(readable, 1)
        os._exit(0)
    try:
        try:
            os.close(os.open(f"/proc/{child}/mem", os.O_RDWR))
        except OSError:
            raise Unable(
                "a process may not read its children's memory here. Usually the sysctl kernel.yama.ptrace_scope is "
                "above 1"
            ) from None
        with contextlib.suppress(OSError):
            os.close(kernel.copy_descriptor(child, readable))
            return True
        return False
    finally:
        os.close(readable)
        os.close(writable)
        os.waitpid(child, 0)


def _start_command(orders: Orders) -> subprocess.Popen[bytes]:
    def unblock_signals() -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, orders["blocked_signals"])

    # The descriptors that `run` inherited are meant for the command. The supervisor's own are not inheritable.
    return subprocess.Popen(orders["words"], env=orders["environment"], close_fds=False, preexec_fn=unblock_signals)


def _step_aside() -> None:
    """Let go of all that was inherited for the command's sake: the terminal, the folder and every stream."""
    os.setsid()
    os.chdir("/")
    raise_descriptor_limit()
    with open(os.devnull, "r+b") as nothing:
        for number in map(int, os.listdir("/proc/self/fd")):
            with contextlib.suppress(OSError):
                if os.get_inheritable(number):
                    os.dup2(nothing.fileno(), number, inheritable=False)


async def _main() -> None:
    sock = socket.socket(fileno=int(sys.argv[1]))
    sock.set_inheritable(False)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # If it is ignored, the kernel discards the command's status.
    await Supervisor(sock).serve()


if __name__ == "__main__":
    loops.run(_main())
    os._exit(0)  # `run` may be waiting, and there is nothing to clean up.
