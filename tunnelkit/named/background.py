"""The program behind `--detach`: a worker that runs its tunnel under a name, and outlives its parent once ready."""

import os
import sys

from tunnelkit.control.child import Child
from tunnelkit.engine.engine import Engine
from tunnelkit.errors import TunnelError, our_bug
from tunnelkit.model.status import Status
from tunnelkit.named.foreground import Stopper
from tunnelkit.named.service import keep_named
from tunnelkit.named.state import Claim, Identity, StateFiles
from tunnelkit.runtime import loops, signals
from tunnelkit.runtime.tasks import Notifier, TaskScope


class Background:
    """Owns the task that keeps the tunnel. `lock` is the descriptor that holds its name, which the parent took."""

    def __init__(self, lock: int) -> None:
        os.set_inheritable(lock, False)
        self._lock = lock
        # By the time that this task crashes it has closed the engine, and the process ends with it.
        self._keeping = TaskScope(on_crash=lambda error: self._started(our_bug(error)))
        self._outcome: Status | TunnelError | None = None
        self._changes = Notifier()

    async def run(self) -> None:
        """Serve the parent while it is there, and return when the tunnel has ended."""
        child = Child(self._start)
        await child.serve()
        if self._outcome is None and child.engine is not None:  # The parent gave up, or was killed.
            await child.engine.close()
        await self._keeping.wait()

    async def _start(self, engine: Engine) -> None:
        self._keeping.spawn(self._keep, engine)
        await self._changes.until(lambda: self._outcome)
        if isinstance(self._outcome, TunnelError):
            raise self._outcome
        os.setsid()  # Until now, a ProxyCommand may have needed the terminal.

    async def _keep(self, engine: Engine) -> None:
        claim = Claim(StateFiles(Identity.of(engine.plan.name or "", engine.plan.project)), self._lock)
        try:
            with signals.handling(signals.STOP_SIGNALS, Stopper([engine])):
                await keep_named(engine, claim, self._started)
        except TunnelError as error:
            self._started(error)

    def _started(self, outcome: Status | TunnelError) -> None:
        self._outcome = self._outcome or outcome
        self._changes.notify()


if __name__ == "__main__":
    loops.run(Background(int(sys.argv[1])).run())
    os._exit(0)  # `close` has returned by now, and the interpreter's own clean-up would outlast it.
