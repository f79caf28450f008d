"""Dials that race each other take turns at logging in, so that a person gets one question or push at a time."""

import anyio

from tunnelkit.runtime.tasks import Notifier


class Turns:
    """A lock that the dials of one race share. Any object may stand for a dial, which may take the lock repeatedly."""

    def __init__(self) -> None:
        self.holder: object = None
        self._changes = Notifier()

    async def take(self, taker: object) -> None:
        """Wait until `taker` has the turn."""
        await self._changes.until(lambda: self.try_to_take(taker))

    def try_to_take(self, taker: object) -> bool:
        """Take the turn if it is free, and return whether `taker` has it."""
        if self.holder is None:
            self.holder = taker
            self._changes.notify()
        return self.holder is taker

    def give_back(self, taker: object) -> None:
        """Free the turn, if `taker` has it."""
        if self.holder is taker:
            self.holder = None
            self._changes.notify()

    async def free_for(self, seconds: float) -> None:
        """Return once the turn has been free for `seconds` without a break."""
        while True:
            await self._changes.until(lambda: self.holder is None)
            with anyio.move_on_after(seconds) as quiet:
                await self._changes.wait()
            if quiet.cancelled_caught:
                return
