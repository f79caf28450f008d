"""The process behind `--detach`. It is a worker that, once ready, outlives its parent."""

import asyncio
import contextlib
import os
import sys
from typing import Any

from tunnelkit import offload
from tunnelkit.errors import TunnelError
from tunnelkit.service import signals
from tunnelkit.service.foreground import Stopper
from tunnelkit.service.named import keep_named
from tunnelkit.service.slot import Slot
from tunnelkit.status import Status
from tunnelkit.worker.child import Child


class Background(Child):
    def __init__(self, lock: int) -> None:
        super().__init__()
        self._lock = lock
        self._ready: asyncio.Future[Status] = asyncio.get_running_loop().create_future()
        self._keeping: asyncio.Task[None] | None = None

    async def answer(self, name: str, *args: Any) -> Any:
        if name != "start":
            return await super().answer(name, *args)
        self._keeping = asyncio.create_task(self._keep())
        outcomes: list[asyncio.Future[Any]] = [self._keeping, self._ready]
        await asyncio.wait(outcomes, return_when=asyncio.FIRST_COMPLETED)
        if not self._ready.done():
            self._keeping.result()
        return self._ready.result()

    async def run(self) -> None:
        await self.serve()
        if self._keeping is not None:
            if not self._ready.done():  # the parent gave up, or was killed
                self._keeping.cancel()
            with contextlib.suppress(TunnelError, asyncio.CancelledError):
                await self._keeping

    async def _keep(self) -> None:
        assert self.tunnel is not None
        with signals.handling(signals.STOP_SIGNALS, Stopper([self.tunnel])):
            await keep_named(self.tunnel, Slot(self.tunnel._request.name or ""), self._lock, self._ready.set_result)


async def _main(lock: int) -> None:
    os.set_inheritable(lock, False)
    await Background(lock).run()


if __name__ == "__main__":
    offload.run(_main(int(sys.argv[1])))
    os._exit(0)  # `close` has returned by now, and the interpreter's own clean-up would outlast it
