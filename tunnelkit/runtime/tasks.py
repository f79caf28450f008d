"""Where tunnelkit's tasks live. Every one is in an anyio task group, so none is lost and no exception is dropped."""

import asyncio
import contextlib
import logging
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from functools import partial
from typing import TypeVarTuple

import anyio

log = logging.getLogger(__name__)

Arguments = TypeVarTuple("Arguments")

CrashHandler = Callable[[Exception], object]
"""A function that is given a bug in background work, and fails whatever depends on that work: usually a tunnel."""


@contextlib.asynccontextmanager
async def alongside(*jobs: Callable[[], Coroutine[None, None, object]]) -> AsyncIterator[None]:
    """Run `jobs` for as long as the block runs, and cancel them when it ends.

    If a job raises, the block is cancelled and that exception is raised from it, not wrapped in a group.
    """
    try:
        async with anyio.create_task_group() as group:
            for job in jobs:
                group.create_task(job())
            yield
            group.cancel_scope.cancel()
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from errors.exceptions[0].__cause__


class Notifier:
    """Wakes every task that is waiting for some state to change. The state itself is kept by whoever notifies."""

    def __init__(self) -> None:
        self._event = asyncio.Event()

    def notify(self) -> None:
        self._event.set()
        self._event.clear()

    async def wait(self) -> None:
        await self._event.wait()

    async def until(self, condition: Callable[[], object]) -> None:
        """Return once `condition` is true, testing it now and after each `notify`."""
        while not condition():
            await self._event.wait()


class Job:
    """One task of a TaskScope. Even if cancelled at once, it runs as far as its first await, so it can clean up."""

    __slots__ = ("cancelled", "handle", "work")

    def __init__(self, work: Callable[[], Awaitable[object]]) -> None:
        self.work = work
        self.cancelled = False
        self.handle: anyio.TaskHandle[None] | None = None

    def cancel(self) -> None:
        self.cancelled = True
        if self.handle is not None:
            self.handle.cancel()


class TaskScope:
    """Owns an anyio task group, inside a task of its own that lasts for as long as there are jobs.

    Unlike a bare task group it may be filled from a callback, and closed from another task than the one that made
    it. A job's exception is logged and given to `on_crash`; it does not end the other jobs.
    """

    def __init__(self, on_crash: CrashHandler) -> None:
        self._on_crash = on_crash
        self._jobs: set[Job] = set()
        self._unstarted: deque[Job] = deque()
        self._changes = Notifier()
        self._owner: asyncio.Task[None] | None = None
        self._cancelled = False

    def __len__(self) -> int:
        return len(self._jobs)

    def spawn(self, function: Callable[[*Arguments], Awaitable[object]], *arguments: *Arguments) -> Job:
        job = Job(partial(function, *arguments))
        job.cancelled = self._cancelled
        self._jobs.add(job)
        self._unstarted.append(job)
        self._changes.notify()
        if self._owner is None:
            self._start_owner()
        return job

    def cancel(self) -> None:
        """Cancel every job, and any that is spawned from now on."""
        self._cancelled = True
        for job in list(self._jobs):
            job.cancel()

    async def wait(self) -> None:
        """Return once there is no job. A job of this scope must not call it."""
        while self._owner is not None:
            await asyncio.wait([self._owner])

    async def aclose(self) -> None:
        self.cancel()
        await self.wait()

    def _start_owner(self) -> None:
        self._owner = asyncio.get_running_loop().create_task(self._own(), name="tunnelkit")
        self._owner.add_done_callback(self._owner_ended)

    async def _own(self) -> None:
        # Jobs are started here and not in `spawn`, because anyio cannot find its loop from a plain callback.
        async with anyio.create_task_group() as group:
            while self._jobs:
                while self._unstarted:
                    job = self._unstarted.popleft()
                    job.handle = group.create_task(self._run(job))
                    if job.cancelled:
                        job.cancel()
                await self._changes.wait()

    def _owner_ended(self, owner: asyncio.Task[None]) -> None:
        self._owner = None
        if owner.cancelled() or owner.exception():  # The program is cancelling every task, or is exiting.
            for job in self._jobs:
                if job.handle is not None and owner.cancelled():  # It never began, and Python would warn of that.
                    job.handle.coro.close()
            self._jobs.clear()
            self._unstarted.clear()
        elif self._jobs:
            self._start_owner()

    async def _run(self, job: Job) -> None:
        try:
            await job.work()
        except Exception as error:
            log.exception("A background task failed. This is a bug in tunnelkit: please report it.")
            self._on_crash(error)
        finally:
            job.handle = None
            self._jobs.discard(job)
            if not self._jobs:
                self._changes.notify()


class ClientSet:
    """Owns the clients of one small stream server: at most `limit` of them, each served by a task of its own.

    A client beyond the limit is hung up on. With `evict`, the oldest one is hung up on instead.
    """

    def __init__(
        self,
        serve: Callable[[asyncio.StreamReader, asyncio.StreamWriter], Awaitable[None]],
        limit: int,
        on_crash: CrashHandler,
        *,
        evict: bool = False,
    ) -> None:
        self._serve = serve
        self._limit = limit
        self._evict = evict
        self._tasks = TaskScope(on_crash)
        self._clients: dict[asyncio.StreamWriter, Job] = {}

    def accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """The callback to give to `asyncio.start_server`."""
        if len(self._clients) >= self._limit:
            if not self._evict:
                writer.close()
                return
            oldest = next(iter(self._clients))
            self._clients.pop(oldest).cancel()
        self._clients[writer] = self._tasks.spawn(self._serve_one, reader, writer)

    def close(self) -> None:
        self._tasks.cancel()

    async def _serve_one(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            with contextlib.suppress(OSError, EOFError):  # The client has gone.
                await self._serve(reader, writer)
        finally:
            self._clients.pop(writer, None)
            writer.close()
