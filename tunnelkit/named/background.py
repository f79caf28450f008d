"""The program behind `--detach`: a worker that runs its tunnel under a name, and outlives its parent once ready."""

import contextlib
import os
import sys

import anyio
import anyio.abc

from tunnelkit.control.child import Child
from tunnelkit.engine.engine import Engine
from tunnelkit.model.status import Status
from tunnelkit.named.foreground import Stopper
from tunnelkit.named.service import keep_named
from tunnelkit.named.state import Claim, Identity, StateFiles
from tunnelkit.runtime import loops, signals


async def _main(lock: int) -> None:
    """Serve the parent while it is there, and return when the tunnel has ended. `lock` holds its name."""

    async def keep(engine: Engine, task_status: anyio.abc.TaskStatus[Status]) -> None:
        claim = Claim(StateFiles(Identity.of(engine.plan.name or "", engine.plan.project)), lock)
        with signals.handling(signals.STOP_SIGNALS, Stopper([engine])):
            await keep_named(engine, claim, task_status.started)

    async def start(engine: Engine) -> None:
        await group.start(keep, engine)  # A parent that gives up, or is killed, cancels this and so the start.
        os.setsid()  # Until now, a ProxyCommand may have needed the terminal.

    os.set_inheritable(lock, False)
    async with anyio.create_task_group() as group:
        await Child(start).serve()


if __name__ == "__main__":
    with contextlib.suppress(ExceptionGroup):  # The tunnel has failed after its start, and its log says why.
        loops.run(_main(int(sys.argv[1])))
    os._exit(0)  # `close` has returned by now, and the interpreter's own clean-up would outlast it.
