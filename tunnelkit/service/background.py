"""The process behind `--detach`. It is a worker that, once ready, outlives its parent."""

import os
import sys
from collections.abc import Sequence

from tunnelkit.control import commands
from tunnelkit.control.child import Child
from tunnelkit.engine.engine import Engine
from tunnelkit.errors import TunnelError, our_bug
from tunnelkit.model.status import Status
from tunnelkit.runtime import loops
from tunnelkit.runtime.tasks import Changes, TaskScope
from tunnelkit.service import signals
from tunnelkit.service.foreground import Stopper
from tunnelkit.service.named import keep_named
from tunnelkit.service.state import Claim, StateFiles


class Background(Child):
    """Keeps its tunnel as a named one. `lock` is the descriptor that holds the name, which the parent took."""

    def __init__(self, lock: int) -> None:
        super().__init__()
        self._lock = lock
        self._keeping = TaskScope(on_crash=lambda error: self._started(our_bug(error)))
        self._outcome: Status | TunnelError | None = None
        self._changes = Changes()

    async def answer(self, name: str, arguments: Sequence[object]) -> object:
        if name != commands.start.name or self.engine is None:
            return await super().answer(name, arguments)
        self._keeping.spawn(self._keep, self.engine)
        await self._changes.until(lambda: self._outcome)
        if isinstance(self._outcome, TunnelError):
            raise self._outcome
        os.setsid()  # Until now, its ProxyCommand may have needed the terminal.
        return self._outcome

    async def run(self) -> None:
        await self.serve()
        if self._outcome is None and self.engine is not None:  # The parent gave up, or was killed.
            await self.engine.close()
        await self._keeping.wait()

    async def _keep(self, engine: Engine) -> None:
        claim = Claim(StateFiles(engine.plan.name or ""), self._lock)
        try:
            with signals.handling(signals.STOP_SIGNALS, Stopper([engine])):
                await keep_named(engine, claim, self._started)
        except TunnelError as error:
            self._started(error)

    def _started(self, outcome: Status | TunnelError) -> None:
        self._outcome = self._outcome or outcome
        self._changes.notify()


async def _main(lock: int) -> None:
    os.set_inheritable(lock, False)
    await Background(lock).run()


if __name__ == "__main__":
    loops.run(_main(int(sys.argv[1])))
    os._exit(0)  # `close` has returned by now, and the interpreter's own clean-up would outlast it.
