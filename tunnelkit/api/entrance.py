"""`tunnelkit.open`, `tunnelkit.start` and `tunnelkit.attach`.

This module imports inside its functions on purpose, because asyncssh takes a quarter of a second to load. A program
that attaches to a running tunnel, or runs its tunnel in a worker process, never needs asyncssh. An async program that
does need it loads it in a thread, so that its event loop does not stall.
"""

import contextlib
import importlib
import os
from collections.abc import AsyncIterator, Iterator, Sequence
from functools import partial
from types import TracebackType
from typing import TYPE_CHECKING, Literal, Unpack

from tunnelkit.config.options import Options, Path
from tunnelkit.errors import SettingsError, TunnelError
from tunnelkit.model.events import EventHandler, PromptHandler
from tunnelkit.model.names import check_tunnel_name
from tunnelkit.runtime.threads import in_thread, loading_meanwhile

if TYPE_CHECKING:
    from tunnelkit.api.blocking import BlockingTunnel, HandleSource
    from tunnelkit.api.tunnel import Tunnel
    from tunnelkit.config.plan import Plan
    from tunnelkit.config.settings import TunnelSettings
    from tunnelkit.control.handle import TunnelHandle

WorkerKind = Literal["thread", "process"]


class Entrance:
    """The context manager that `open` and `attach` return.

    `with` gives a BlockingTunnel and `async with` gives a Tunnel, and leaving the block closes it. An Entrance can be
    entered again after it has been left. Entering it while it is open raises SettingsError.
    """

    _blocking: "BlockingTunnel"

    def __init__(self, source: "HandleSource", on_event: EventHandler | None = None, is_blocking: bool = False) -> None:
        self._source = source
        self._on_event = on_event
        self._is_blocking = is_blocking
        self._is_entered = False
        self._held = contextlib.AsyncExitStack()

    def __enter__(self) -> "BlockingTunnel":
        from tunnelkit.api.blocking import BlockingTunnel

        with self._entering():
            self._blocking = BlockingTunnel(self._source, self._on_event)
        return self._blocking

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        self._is_entered = False
        self._blocking.__exit__(kind, error, traceback)

    async def __aenter__(self) -> "Tunnel":
        if self._is_blocking:
            raise SettingsError("worker='process' is for blocking code. Use `with`, not `async with`.")
        with self._entering():
            await in_thread(importlib.import_module, "tunnelkit.api.tunnel")
            from tunnelkit.api.tunnel import Tunnel

            return Tunnel(await self._held.enter_async_context(self._source(self._on_event)))

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._is_entered = False
        await self._held.__aexit__(kind, error, traceback)

    @contextlib.contextmanager
    def _entering(self) -> Iterator[None]:
        if self._is_entered:
            raise SettingsError("This tunnel is already open. Call tunnelkit.open() or attach() again for a second.")
        self._is_entered = True
        try:
            yield
        except BaseException:
            self._is_entered = False
            raise


def open(
    gateway: str | Sequence[str],
    *targets: str,
    on_event: EventHandler | None = None,
    on_prompt: PromptHandler | None = None,
    worker: WorkerKind = "thread",
    file: Path | None = None,
    settings: "TunnelSettings | None" = None,
    **options: Unpack[Options],
) -> Entrance:
    """Return a tunnel through `gateway` to `targets`, for `with` (a BlockingTunnel) or `async with` (a Tunnel).

    Entering returns once the link is up and every listener is bound, or raises a TunnelError having bound nothing.
    Leaving closes the tunnel, and raises UndeliveredError if that cut off an upload which its client had finished.

    Args:
        gateway: `[user@]host[:port]`, an ssh_config alias, or `@NAME` for an entry of `file`. A list, or a text with
            commas, gives several in order of preference.
        targets: `[NAME=][[ADDRESS:]PORT:]HOST:PORT`, with a unix socket's path allowed on either side, and
            `consul://SERVICE` in place of HOST:PORT.
        on_event: Called with each Event. An error in it is logged and harms nothing.
        on_prompt: Answers each Prompt. Without it nobody is asked, and an unknown host is an error.
        worker: "process" runs a blocking tunnel in its own process, for drivers that hold the GIL while they wait.
        file: The path of the tunnelkit.toml. By default it is found as the `tunnelkit` command finds it.
        settings: Settings as one object. Only fields that were set explicitly apply, and `options` override them.
        options: Any setting, by its name.
    """
    if worker not in ("thread", "process"):
        raise SettingsError("worker is either 'thread' or 'process'.")
    with loading_meanwhile("asyncssh" if worker == "thread" else None):
        from tunnelkit.config.sources import make_plan

    make = partial(
        make_plan, gateway, targets, options, settings=settings, file=None if file is None else os.fspath(file)
    )
    if (plan := make()).entry:
        from tunnelkit.named.exported import check_not_exported

        check_not_exported(plan, lambda environ: make(environ=environ))
    return Entrance(partial(_opened, plan, worker, on_prompt), on_event, is_blocking=worker == "process")


def start(
    gateway: str | Sequence[str],
    *targets: str,
    on_event: EventHandler | None = None,
    on_prompt: PromptHandler | None = None,
    worker: WorkerKind = "thread",
    file: Path | None = None,
    settings: "TunnelSettings | None" = None,
    **options: Unpack[Options],
) -> "BlockingTunnel":
    """Open a tunnel for blocking code without a `with` block, and return it once it is ready. Raises TunnelError.

    The arguments are those of `open`. The tunnel lasts until the caller calls its `close()`, or the program exits.
    """
    entrance = open(
        gateway,
        *targets,
        on_event=on_event,
        on_prompt=on_prompt,
        worker=worker,
        file=file,
        settings=settings,
        **options,
    )
    return entrance.__enter__()


def attach(name: str, *, file: Path | None = None) -> Entrance:
    """Return the running tunnel of that name, for `with` (a BlockingTunnel) or `async with` (a Tunnel).

    The name is looked up as the `tunnelkit` command does it: first among the tunnels of `file`, or of the
    tunnelkit.toml that is found, and then among the user's tunnels that belong to no file.

    Entering never logs in, and returns once the tunnel is ready. It raises TunnelError if the tunnel is not running,
    and SettingsError if the tunnel differs from its entry in the file. Leaving, or closing, ends only the streams and
    forwards that were made through this object, and the tunnel keeps running.
    """
    check_tunnel_name(name := name.removeprefix("@"))
    return Entrance(partial(_attached, name, None if file is None else os.fspath(file)))


@contextlib.asynccontextmanager
async def _opened(
    plan: "Plan", worker: WorkerKind, on_prompt: PromptHandler | None, on_event: EventHandler | None
) -> AsyncIterator["TunnelHandle"]:
    if worker == "process":
        from tunnelkit.control.worker import WorkerHandle

        tunnel: TunnelHandle = await WorkerHandle.open(plan, on_event, on_prompt)
    else:
        await in_thread(importlib.import_module, "tunnelkit.control.local")
        from tunnelkit.control.local import LocalHandle

        tunnel = await LocalHandle.open(plan, on_event, on_prompt)
    async with tunnel:
        yield tunnel


@contextlib.asynccontextmanager
async def _attached(name: str, file: str | None, on_event: EventHandler | None) -> AsyncIterator["TunnelHandle"]:
    await in_thread(importlib.import_module, "tunnelkit.named.acquire")
    from tunnelkit.named.acquire import acquire
    from tunnelkit.named.request import Need, Request

    async with acquire(Request(f"@{name}", file=file), Need.RUNNING) as tunnel:
        if not await tunnel.wait_ready():
            raise TunnelError(f"The tunnel {name} has just ended.")
        yield tunnel
