"""The memory that a tunnel's downloads share.

Credit that the gateway has been granted cannot be taken back, but it is not memory until it is used. So there are
two accounts. `window_budget` is charged only for busy channels: those that hold data, or have lately received some.
An idle pool of connections therefore leaves it whole for a download. And the credit beyond ssh's fixed window is
limited for all channels, idle or not, which bounds what arrives if they all wake at once to readers that stall.
"""

import time
from typing import Protocol

FLOOR = 256 * 1024
"""Every window may have this many bytes, whatever is left of the budget."""
START = 2 * 1024 * 1024
"""This is the size of ssh's fixed window. A channel opens with it, so that a medium reply takes one round trip."""
OVERCOMMIT = 4
"""The credit beyond START, over all channels, is at most this many budgets."""

_CREDIT_SHARE = 2 * OVERCOMMIT
"""One window may have this fraction of the credit that is left, so the first can have half a budget."""
_OPENING_SHARE = 6
"""A channel opens with this fraction of what is free, so that a burst of them tapers off to the floor."""
_RESERVE_SHARE = 4
"""This fraction of the budget is kept for windows of up to START, however fast other downloads are."""
_SWEEP_INTERVAL = 0.02


class Holder(Protocol):
    """A window, as the budget sees it."""

    size: int

    def is_idle(self, now: float) -> bool:
        """Tell whether the window holds no data and has received none lately."""


class Budget:
    """The two accounts of one tunnel, which decide how large each of its windows may be."""

    def __init__(self, total: int) -> None:
        self.total = total
        self.charged = 0
        """How many bytes the windows of busy channels have beyond FLOOR."""
        self.extra_credit = 0
        """How many bytes all windows, busy or idle, have beyond START."""
        self.busy: set[Holder] = set()
        self._swept_at = 0.0

    def opening_size(self) -> int:
        """Return the size for a new window."""
        return min(START, FLOOR + self._free() // _OPENING_SHARE)

    def growth(self, holder: Holder, wanted: int) -> int:
        """Return how much of `wanted` a busy window may grow by. No window gets more than it leaves for the others."""
        free = self._free()
        ordinary = min(wanted, max(START - holder.size, 0), max(FLOOR - holder.size, 0) + free // 2)
        if holder.size + ordinary < START:
            return ordinary
        own = holder.size + ordinary - START
        credit = (OVERCOMMIT * self.total - self.extra_credit + own) // _CREDIT_SHARE - own
        memory = free - ordinary - self.total // _RESERVE_SHARE
        return ordinary + max(min(wanted - ordinary, credit, memory), 0)

    def charge(self, holder: Holder) -> None:
        """Count a new or idle window as busy. This may overdraw the budget, as its credit is already granted."""
        self.busy.add(holder)
        self.charged += _cost(holder.size)

    def resize(self, holder: Holder, size: int) -> None:
        """Set a window's size, and keep both accounts in step."""
        self.extra_credit += max(size - START, 0) - max(holder.size - START, 0)
        if holder in self.busy:
            self.charged += _cost(size) - _cost(holder.size)
        holder.size = size

    def release(self, holder: Holder) -> None:
        """Take back what a window had, because its channel has closed."""
        self.resize(holder, FLOOR)
        self.busy.discard(holder)

    def _free(self) -> int:
        """Return the uncharged bytes, having first stopped charging for windows that have gone idle."""
        now = time.monotonic()
        if now - self._swept_at > _SWEEP_INTERVAL:
            self._swept_at = now
            for holder in [holder for holder in self.busy if holder.is_idle(now)]:
                self.busy.remove(holder)
                self.charged -= _cost(holder.size)
        return max(self.total - self.charged, 0)


def _cost(size: int) -> int:
    """Return what a busy window of this size is charged."""
    return max(size - FLOOR, 0)
