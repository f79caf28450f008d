"""A clock that only a test moves, with the timers of an event loop."""

import heapq
import itertools


class SteppedClock:
    def __init__(self):
        self.now, self._due, self._order = 1000.0, [], itertools.count()

    def time(self):
        return self.now

    def call_soon(self, callback):
        self.call_later(0, callback)

    def call_later(self, delay, callback):
        heapq.heappush(self._due, (self.now + delay, next(self._order), callback))

    def advance(self, seconds):
        """Run the callbacks that fall due in so many seconds, and return how many there were."""
        end, calls = self.now + seconds, 0
        while self._due and self._due[0][0] <= end:
            self.now, _, callback = heapq.heappop(self._due)
            callback()
            calls += 1
        self.now = end
        return calls
