"""Dials that race each other take turns at logging in, so that a person gets one question or push at a time."""

import anyio

from tunnelkit.runtime.tasks import Changes


class Turns:
    """Owns the one turn that a race's dials share. Whoever has it may take it again, and must give it back as often."""

    def __init__(self) -> None:
        self._holder: object = None
        self._depth = 0
        self._changes = Changes()

    async def take(self, taker: object) -> None:
        await self._changes.until(lambda: self.try_to_take(taker))

    def try_to_take(self, taker: object) -> bool:
        if self._depth and self._holder is not taker:
            return False
        self._holder = taker
        self._depth += 1
        self._changes.notify()
        return True

    def give_back(self, taker: object, wholly: bool = False) -> None:
        if self._depth and self._holder is taker:
            self._depth = 0 if wholly else self._depth - 1
            self._changes.notify()

    async def free_for(self, seconds: float) -> None:
        """Return once nobody has had the turn for so long."""
        while True:
            await self._changes.until(lambda: not self._depth)
            with anyio.move_on_after(seconds) as quiet:
                await self._changes.wait()
            if quiet.cancelled_caught:
                return
