"""`tunnelkit.open` and `tunnelkit.start`."""

import importlib
import os
from collections.abc import Sequence
from types import TracebackType
from typing import TYPE_CHECKING, Literal, Unpack

from tunnelkit.config.options import Options, Path
from tunnelkit.errors import SettingsError
from tunnelkit.model.events import EventHandler, PromptHandler
from tunnelkit.runtime.threads import in_thread, loading_meanwhile

if TYPE_CHECKING:  # Each form loads only its own machinery.
    from tunnelkit.api.blocking import BlockingTunnel
    from tunnelkit.api.tunnel import Tunnel
    from tunnelkit.config.plan import Plan
    from tunnelkit.config.settings import TunnelSettings
    from tunnelkit.engine.engine import Engine

WorkerKind = Literal["thread", "process"]


class Opening:
    """A tunnel that is about to be opened, by `with` or `async with`. It can be entered again once it was left."""

    _blocking: "BlockingTunnel"
    _engine: "Engine"

    def __init__(
        self, plan: "Plan", on_event: EventHandler | None, on_prompt: PromptHandler | None, worker: WorkerKind
    ) -> None:
        if worker not in ("thread", "process"):
            raise SettingsError("worker is either 'thread' or 'process'.")
        self._plan = plan
        self._on_event = on_event
        self._on_prompt = on_prompt
        self._worker = worker
        self._entered = False

    def __enter__(self) -> "BlockingTunnel":
        from tunnelkit.api.blocking import BlockingTunnel

        self._claim()
        try:
            self._blocking = BlockingTunnel(self._plan, self._on_event, self._on_prompt, self._worker == "process")
        except BaseException:
            self._entered = False
            raise
        return self._blocking

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        self._entered = False
        self._blocking.__exit__(kind, error, traceback)

    async def __aenter__(self) -> "Tunnel":
        if self._worker == "process":
            raise SettingsError("worker='process' is for blocking code. Use `with`, not `async with`.")
        self._claim()
        try:
            # Loading asyncssh takes a quarter of a second, for which the program's loop must not stand still.
            await in_thread(importlib.import_module, "tunnelkit.api.tunnel")
            from tunnelkit.api.tunnel import Tunnel
            from tunnelkit.engine.engine import Engine

            self._engine = Engine(self._plan, self._on_event, self._on_prompt)
            await self._engine.start()
        except BaseException:
            self._entered = False
            raise
        return Tunnel(self._engine)

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        self._entered = False
        if isinstance(error, Exception) and (note := self._engine.reporter.note_for(str(error))):
            error.add_note(note)
        await self._engine.close()

    def _claim(self) -> None:
        if self._entered:
            raise SettingsError("This tunnel is already open. Call tunnelkit.open() again for a second one.")
        self._entered = True


def open(
    gateway: str | Sequence[str],
    *targets: str,
    on_event: EventHandler | None = None,
    on_prompt: PromptHandler | None = None,
    worker: WorkerKind = "thread",
    file: Path | None = None,
    settings: "TunnelSettings | None" = None,
    **options: Unpack[Options],
) -> Opening:
    """A tunnel through `gateway` to `targets`, for `with` (a BlockingTunnel) or `async with` (a Tunnel).

    Entering returns once the link is up and every listener is bound, or raises a TunnelError having bound nothing.

    gateway: `[user@]host[:port]`, an ssh_config alias, or `@NAME` for an entry of `file` (./tunnelkit.toml).
        A list, or a text with commas, gives several in order of preference.
    targets: `[NAME=][[ADDRESS:]PORT:]HOST:PORT`, with a unix socket's path allowed on either side, and
        `consul://SERVICE` in place of HOST:PORT.
    on_event: called with each Event. An error in it is logged and harms nothing.
    on_prompt: answers each Prompt. Without it nobody is asked, and an unknown host is an error.
    worker: "process" runs a blocking tunnel in its own process, for drivers that hold the GIL while they wait.
    settings: the fields that were set in it count, unless a keyword gives the same setting.
    """
    with loading_meanwhile("asyncssh" if worker == "thread" else None):
        from tunnelkit.config.sources import make_plan

    plan = make_plan(gateway, targets, options, settings=settings, file=None if file is None else os.fspath(file))
    return Opening(plan, on_event, on_prompt, worker)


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
    """Like `with open(...)`, for a tunnel that outlives a block. It lasts until `close()`, or until exit."""
    opening = open(
        gateway,
        *targets,
        on_event=on_event,
        on_prompt=on_prompt,
        worker=worker,
        file=file,
        settings=settings,
        **options,
    )
    return opening.__enter__()
