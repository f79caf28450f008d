"""An event loop in a thread, so that the lab's servers serve blocking tests, async tests and subprocesses alike."""

import asyncio
import threading

from tunnelkit import offload


class Background:
    def __enter__(self):
        self.loop, self._stop = offload.new_loop(), asyncio.Event()
        self._thread = threading.Thread(target=offload.run, args=(self._stop.wait(), self.loop), daemon=True)
        self._thread.start()
        self.run(self.start())
        return self

    def __exit__(self, *error):
        self.run(self.stop())
        self.loop.call_soon_threadsafe(self._stop.set)
        self._thread.join()

    def run(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self.loop).result(30)

    def call(self, function, *args):
        async def call():
            result = function(*args)
            await asyncio.sleep(0)  # let aborted transports close
            return result

        return self.run(call())
