"""A resumable connection, as the upstream of a relay or a stream."""

import json
import time
from typing import Protocol

from tunnelkit.errors import GatewayError, TargetError
from tunnelkit.model.addresses import Endpoint
from tunnelkit.model.secrets import printable
from tunnelkit.relay import refusals
from tunnelkit.relay.budget import Budget
from tunnelkit.relay.counters import Counters
from tunnelkit.relay.opener import count_failure
from tunnelkit.relay.upstream import Upstream
from tunnelkit.relay.window import STREAM_GROWTH, Window
from tunnelkit.resume.protocol.frames import CLOSE, EOF, RESET
from tunnelkit.resume.protocol.streams import FIRST_CREDIT, Streams
from tunnelkit.ssh.chain import Hop


class Home(Protocol):
    """The near end, as its connections see it. To their windows it is the path."""

    streams: Streams
    budget: Budget
    hop: Hop
    round_trip: float
    writes: int

    def add(self, connection: "Connection") -> None: ...

    def remove(self, connection: "Connection") -> None: ...


class Connection(Upstream):
    """Owns one stream and its window.

    If it is `eager`, nobody waits to hear whether the target was reached, so it counts that failure itself.
    """

    def __init__(self, home: Home, target: Endpoint, counters: Counters, eager: bool) -> None:
        super().__init__(counters)
        self.refusal: TargetError | None = None
        self.abandoned_at: float | None = None
        """When its owner left it to deliver the rest by itself."""
        self._home = home
        self._target = target
        self._eager = eager
        self._error = GatewayError("The connection was cut.")
        self._counted = 0
        self._sent_eof = False
        self._closing = False
        self._stream = home.streams.open(json.dumps([target.host, target.port, target.path]).encode())
        self._stream.on_change = self._sync
        self.backlog = self._stream.backlog
        self._window = Window(home.budget, home, STREAM_GROWTH)
        self._window.grant = self._stream.grant
        self._stream.grant(self._window.size - FIRST_CREDIT)
        home.add(self)

    @property
    def is_open(self) -> bool:
        """Whether the target has been reached."""
        return self._stream.is_open

    @property
    def buffered(self) -> int:
        return self._window.buffered

    @property
    def unsent(self) -> int:
        return self._stream.unsent

    @property
    def accepts_data(self) -> bool:
        return not (self.closed or self._closing)

    @property
    def error(self) -> GatewayError:
        return self._error

    def delivered(self, size: int) -> None:
        self._window.drained(size)
        if self.closed and not self._window.buffered:
            self._window.release()

    def has_room(self) -> bool:
        return not self._stream.unsent or self.closed

    def write(self, data: bytes | memoryview) -> None:
        self.counters.bytes_sent += len(data)
        self._home.writes += 1
        self._window.writes += 1
        self._stream.write(data)

    def write_eof(self) -> None:
        if self.accepts_data and not self._sent_eof:
            self._sent_eof = True
            self._stream.say(EOF)

    def close(self) -> None:
        if self.accepts_data and not (self._sent_eof and self.eof):  # After both ends, the far end closes by itself.
            self._stream.say(CLOSE)
        self._closing = True

    def _let_go(self, flush: bool) -> None:
        self._drop(self._window.buffered if flush else 0)
        self._window.buffered = 0
        self._window.release()
        if flush:
            self.close()
            self.abandoned_at = self.abandoned_at or time.monotonic()
        elif not self.closed:
            self._stream.drop_unsent()
            self._stream.say(RESET)
            self._end()

    def cut_off(self, error: GatewayError) -> None:
        """The far end cannot be had any more."""
        self._error = error
        self.cut = True
        self._end()
        self._tell_owner()

    def _sync(self) -> None:
        stream = self._stream
        size = stream.arrived - self._counted
        self._counted = stream.arrived
        if self.abandoned_at is not None:
            self._drop(size)
        elif size:
            self.counters.bytes_received += size
            self._window.received(size)
        self.eof = stream.eof
        if stream.reset is not None:
            self._note_reset(stream.reset)
        if stream.closed or self.was_reset:
            self._end()
        self._tell_owner()

    def _drop(self, size: int) -> None:
        """Nobody will read the backlog. But a target that cannot send may not take the rest of what was written."""
        self.backlog.clear()
        if self.unsent:
            self._stream.grant(size)

    def _note_reset(self, payload: bytes) -> None:
        self.was_reset = True
        self._stream.drop_unsent()
        if payload:
            self.refusal = self._refusal(payload)
            if self._eager:
                count_failure(self.counters, self._target, self.refusal)
        elif not self.eof and not self._closing:
            self.counters.failed("target_reset")

    def _refusal(self, payload: bytes) -> TargetError:
        hop = self._home.hop
        if payload == b"timeout":
            return refusals.timed_out(self._target, hop, hop.settings.target_timeout)
        return refusals.not_reached(self._target, hop, printable(payload.decode(errors="replace")))

    def _end(self) -> None:
        self.closed = True
        self._home.streams.forget(self._stream)
        self._home.remove(self)
        self._window.grant = None
        if not self._window.buffered:
            self._window.release()
