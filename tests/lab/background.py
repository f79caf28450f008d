"""An event loop in a thread, so that the lab's servers serve blocking tests, async tests and subprocesses alike."""

import asyncio

from tunnelkit.runtime.loops import LoopThread


class Background:
    def __enter__(self):
        self._thread = LoopThread()
        self.loop = self._thread.loop
        self.run(self.start())
        return self

    def __exit__(self, *error):
        self.run(self.stop())
        self._thread.stop()

    def run(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self.loop).result(30)

    def call(self, function, *args):
        async def call():
            result = function(*args)
            await asyncio.sleep(0)  # let aborted transports close
            return result

        return self.run(call())
