"""`tunnelkit.open` and `tunnelkit.start`."""

import os
from types import TracebackType
from typing import TYPE_CHECKING, Literal, Unpack

from tunnelkit.config.options import Options, Path
from tunnelkit.config.request import Request, make_request
from tunnelkit.errors import SettingsError
from tunnelkit.events import EventHandler, PromptHandler

if TYPE_CHECKING:  # each form loads only its own machinery: the parent of a worker never needs asyncssh
    from tunnelkit.blocking import BlockingTunnel
    from tunnelkit.tunnel import Tunnel

WorkerKind = Literal["thread", "process"]


class Opening:
    """A tunnel that is about to be opened, by `with` or `async with`. It can be entered again once it was left."""

    def __init__(
        self, request: Request, on_event: EventHandler | None, on_prompt: PromptHandler | None, worker: WorkerKind
    ) -> None:
        if worker not in ("thread", "process"):
            raise SettingsError("worker is either 'thread' or 'process'.")
        self._request, self._on_event, self._on_prompt, self._worker = request, on_event, on_prompt, worker
        self._blocking: BlockingTunnel
        self._tunnel: Tunnel
        self._entered = False

    def __enter__(self) -> "BlockingTunnel":
        from tunnelkit.blocking import BlockingTunnel

        self._claim()
        try:
            self._blocking = BlockingTunnel(self._request, self._on_event, self._on_prompt, self._worker == "process")
        except BaseException:
            self._entered = False
            raise
        return self._blocking

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        self._entered = False
        self._blocking.__exit__(kind, error, traceback)

    async def __aenter__(self) -> "Tunnel":
        from tunnelkit.tunnel import Tunnel

        if self._worker == "process":
            raise SettingsError("worker='process' is for blocking code. Use `with`, not `async with`.")
        self._claim()
        try:
            self._tunnel = Tunnel(self._request, self._on_event, self._on_prompt)
            await self._tunnel._start()
        except BaseException:
            self._entered = False
            raise
        return self._tunnel

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        self._entered = False
        if isinstance(error, Exception) and (note := self._tunnel._latest_failure(str(error))):
            error.add_note(note)
        await self._tunnel.aclose()

    def _claim(self) -> None:
        if self._entered:
            raise SettingsError("This tunnel is already open. Call tunnelkit.open() again for a second one.")
        self._entered = True


def open(
    gateway: str,
    *targets: str,
    on_event: EventHandler | None = None,
    on_prompt: PromptHandler | None = None,
    worker: WorkerKind = "thread",
    file: Path | None = None,
    **settings: Unpack[Options],
) -> Opening:
    """A tunnel through `gateway` to `targets`, for `with` (a BlockingTunnel) or `async with` (a Tunnel).

    Entering returns once the link is up and every listener is bound, or raises a TunnelError having bound nothing.

    gateway: `[user@]host[:port]`, an ssh_config alias, or `@NAME` for an entry of `file` (./tunnelkit.toml).
    targets: `[NAME=][[ADDRESS:]PORT:]HOST:PORT`, with a unix socket's path allowed on either side.
    on_event: called with each Event. An error in it is logged and harms nothing.
    on_prompt: answers each Prompt. Without it nobody is asked, and an unknown host is an error.
    worker: "process" runs a blocking tunnel in its own process, for drivers that hold the GIL while they wait.
    """
    request = make_request(gateway, targets, settings, file=None if file is None else os.fspath(file))
    return Opening(request, on_event, on_prompt, worker)


def start(
    gateway: str,
    *targets: str,
    on_event: EventHandler | None = None,
    on_prompt: PromptHandler | None = None,
    worker: WorkerKind = "thread",
    file: Path | None = None,
    **settings: Unpack[Options],
) -> "BlockingTunnel":
    """Like `with open(...)`, for a tunnel that outlives a block. It lasts until `close()`, or until exit."""
    opening = open(gateway, *targets, on_event=on_event, on_prompt=on_prompt, worker=worker, file=file, **settings)
    return opening.__enter__()
