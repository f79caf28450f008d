"""The program that `--detach` starts: a worker process that runs a named tunnel, and outlives its parent once ready.

Its first argument is the inherited descriptor of the lock on the tunnel's name. Any other is only for `ps` to show.
"""

import contextlib
import os
import sys
from collections.abc import Callable

import anyio
import anyio.abc

from tunnelkit.control.child import Child
from tunnelkit.engine.engine import Engine
from tunnelkit.engine.lifecycle import Phase
from tunnelkit.model.status import Status
from tunnelkit.named.foreground import Stopper
from tunnelkit.named.service import keep_named
from tunnelkit.named.state import Claim, Identity, StateFiles
from tunnelkit.runtime import loops, signals

_TICK = 0.1


async def _at_first_delay(engine: Engine, call: Callable[[Status], None]) -> None:
    """Make the call once the start has met a failure that it will retry. A script at boot must not wait for that."""
    was_troubled = False
    while engine.lifecycle.phase in (Phase.NEW, Phase.STARTING):
        if was_troubled:  # A failure that is final has ended the start by now.
            return call(engine.status())
        was_troubled = bool(engine.pool.error) or any(forward.problem for forward in engine.forwards.waiting)
        await anyio.sleep(_TICK)


async def _main(lock: int) -> None:
    """Answer the parent until it hangs up, and return when the tunnel has ended. `lock` is the name's locked file."""

    async def keep(engine: Engine, task_status: anyio.abc.TaskStatus[Status]) -> None:
        claim = Claim(StateFiles(Identity.of(engine.plan.name or "", engine.plan.project)), lock)
        is_parent_waiting = True

        def release_parent(status: Status) -> None:
            nonlocal is_parent_waiting
            if is_parent_waiting:
                task_status.started(status)
            is_parent_waiting = False

        if engine.plan.as_ssh and engine.plan.as_ssh.keeps_trying:
            engine.tasks.spawn(_at_first_delay, engine, release_parent)
        with signals.handling(signals.STOP_SIGNALS, Stopper([engine])):
            await keep_named(engine, claim, release_parent)

    async def start(engine: Engine) -> None:
        # If the parent gives up or is killed, this call is cancelled, which cancels the tunnel's start too.
        await group.start(keep, engine)
        os.setsid()  # Leave the terminal's session only now, as a ProxyCommand may prompt there during the login.

    os.set_inheritable(lock, False)
    async with anyio.create_task_group() as group:
        await Child(start).serve()


if __name__ == "__main__":
    with contextlib.suppress(ExceptionGroup):  # The tunnel has failed after its start, and its log says why.
        loops.run(_main(int(sys.argv[1])))
    # Skip the interpreter's slow clean-up, or the process would linger after `tunnelkit close` has returned.
    os._exit(0)
