"""A TCP relay in front of a gateway that a test can cut, freeze and delay."""

import asyncio
import time
from collections import deque

from tests.lab.background import Background


class FaultyLink(Background):
    """`delay` is each way, in seconds. `rate` caps each way in bytes per second, behind a `queue` of so many bytes."""

    def __init__(self, port, delay=0.0, rate=None, queue=128 << 20, host="127.0.0.1"):
        self.gateway_host = host
        self.gateway_port, self.delay, self.rate = port, delay, rate
        self.queue = queue
        self.rates = []
        """Rates that new connections are given in turn, in place of `rate`."""
        self.other_ports = []
        """Further gateways, which take turns with the first as they would behind a balancer."""
        self.frozen = self.down = False
        self.accepted = 0
        self.ends = {}

    def cut(self):
        """Close every connection. New ones work."""
        self.call(self._cut)

    def take_down(self):
        """Cut, and hang up on new connections until `restore`."""
        self.down = True
        self.cut()

    def freeze(self, only_open=False):
        """Pass nothing on, not even a close, until `restore`. With `only_open`, new connections work."""
        self.call(self._freeze, only_open)

    def cut_oldest(self):
        self.call(lambda: [end.transport.abort() for end in list(self.ends)[:1]])

    def freeze_oldest(self):
        """Freeze only the first connection that is still open."""
        self.call(self._set_oldest, True)

    def thaw_oldest(self):
        """Let the first connection that is still open work again."""
        self.call(self._set_oldest, False)

    def abandon(self):
        """Cut the tunnel's side only: to the gateway the old connections look alive until the next `cut`."""
        self.call(self._abandon)

    def restore(self):
        self.call(self._restore)

    async def start(self):
        self.server = await self.loop.create_server(lambda: _End(self), "127.0.0.1", 0)
        self.port = self.server.sockets[0].getsockname()[1]

    async def stop(self):
        self.server.close()
        self._cut()

    def _cut(self):
        for end in list(self.ends):
            end.queue.clear()
            end.transport.abort()

    def _abandon(self):
        for end in [end for end in self.ends if end.accepted]:
            end.abandoned = True
            end.transport.abort()

    def _freeze(self, only_open):
        self.frozen = not only_open
        for end in self.ends:
            end.frozen = True

    def _set_oldest(self, frozen):
        for oldest in list(self.ends)[:1]:
            for end in filter(None, (oldest, oldest.other)):
                end.frozen = frozen
                end.pump()

    def _restore(self):
        self.frozen = self.down = False
        for end in list(self.ends):
            end.frozen = False
            end.pump()


class _End(asyncio.Protocol):
    """What it reads waits in `queue` until it is due at `other`. None there stands for the close."""

    def __init__(self, link, other=None):
        self.link, self.other, self.accepted = link, other, other is None
        self.queue, self.queued, self.busy_until = deque(), 0, 0.0
        self.transport = self.timer = self.dialling = None
        self.carried = 0
        self.rate = other.rate if other else link.rates and link.rates[link.accepted % len(link.rates)]
        self.blocked = self.paused = self.abandoned = False

    def connection_made(self, transport):
        self.transport = transport
        self.link.ends[self] = None
        self.frozen = self.link.frozen
        if not self.accepted:
            self.other.other = self
            self.other.pump()
            if self.other.transport.is_closing():
                transport.close()
        elif self.link.down:
            transport.abort()
        else:
            self.link.accepted += 1
            self.dialling = self.link.loop.create_task(self._dial())

    async def _dial(self):
        ports = [self.link.gateway_port, *self.link.other_ports]
        port = ports[(self.link.accepted - 1) % len(ports)]
        try:
            await self.link.loop.create_connection(lambda: _End(self.link, self), self.link.gateway_host, port)
        except OSError:
            self.transport.abort()

    def data_received(self, data):
        now = time.monotonic()
        rate = self.rate or self.link.rate
        step = 16384 if rate else len(data)
        for start in range(0, len(data), step):
            piece = data[start : start + step]
            if rate:
                now = self.busy_until = max(now, self.busy_until) + len(piece) / rate
            self.queue.append((now + self.link.delay, piece))
        self.queued += len(data)
        self.carried += len(data)
        self.pump()

    def connection_lost(self, exc):
        if self.abandoned:
            self.link.ends.pop(self, None)
        else:
            self.queue.append((time.monotonic() + self.link.delay, None))
            self.pump()
            if self.other is None:
                self.link.ends.pop(self, None)

    def pause_writing(self):
        self.other.blocked = True

    def resume_writing(self):
        self.other.blocked = False
        self.link.loop.call_soon(self.other.pump)

    def _wake(self):
        self.timer = None
        self.pump()

    def pump(self):
        while self.queue and self.other and not self.frozen and self.timer is None:
            due, data = self.queue[0]
            if (wait := due - time.monotonic()) > 0.0005:
                self.timer = self.link.loop.call_later(wait, self._wake)
            elif data is None:
                self.queue.clear()
                self.link.ends.pop(self, None)
                self.other.transport.close()
            elif self.blocked and not self.other.transport.is_closing():
                break
            else:
                self.queue.popleft()
                self.queued -= len(data)
                if not self.other.transport.is_closing():
                    self.other.transport.write(data)
        if self.paused != (self.queued > self.link.queue) and not self.transport.is_closing():
            self.paused = not self.paused
            self.transport.pause_reading() if self.paused else self.transport.resume_reading()
