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
from tunnelkit.relay.upstream import UNREPORTED, Upstream
from tunnelkit.relay.window import STREAM_GROWTH, Window
from tunnelkit.resume.lanes import LaneSet
from tunnelkit.resume.protocol.frames import CLOSE, EOF, NO_DESCRIPTOR, NO_SLOT, RESET, TIMED_OUT
from tunnelkit.resume.protocol.streams import FIRST_CREDIT
from tunnelkit.ssh.chain import Hop

_FAREWELL = 64
"""A target may send this many bytes after its client's EOF and still only be saying goodbye, as TLS does."""
_SHORTAGES = {
    NO_DESCRIPTOR: "is at its limit of open file descriptors. Raise the hard limit (`ulimit -Hn`) for this user there",
    NO_SLOT: "holds as many connections as max_connections allows. Raise that setting",
}


class Home(Protocol):
    """The near end, as its connections see it. Their windows use it as their path."""

    lanes: LaneSet
    budget: Budget
    hop: Hop
    writes: int

    @property
    def round_trip(self) -> float: ...

    def add(self, connection: "Connection") -> None: ...

    def remove(self, connection: "Connection") -> None: ...


class Connection(Upstream):
    """One stream to a far end, with its receive window.

    An `eager` connection is used before its target has been reached, which saves a round trip. Nobody waits to hear
    of a refusal then, so the connection counts that failure itself.
    """

    def __init__(self, home: Home, target: Endpoint, counters: Counters, eager: bool) -> None:
        super().__init__(counters)
        self.refusal: TargetError | None = None
        """Why the target was not reached."""
        self.eager = eager
        self._target = target
        self._error = GatewayError("The connection was cut.")
        self._counted = 0
        self._arrived_before_eof: int | None = None
        """How much the target had sent when the client's EOF came, or None if that has not come."""
        self._closing = False
        self._written_at = 0.0
        """When data that is still owed to the target was last written, or 0 if there is none."""
        self._replied_at = 0.0
        self._early: list[bytes] = []
        """What was written before the target was reached. The first credit limits it to about 512 KiB."""
        self._open_on(home)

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

    @property
    def is_delivered(self) -> bool:
        """Receipts decide this. They lag by up to a heartbeat, so during an outage a reply stands in for the last."""
        stream = self._stream
        if not self._written_at or stream.closed:
            return True
        if not stream.is_open or stream.unsent:
            return False
        is_answered = self._replied_at - self._home.round_trip >= self._written_at and stream.unconfirmed <= UNREPORTED
        return not stream.unconfirmed or (is_answered and (self.cut or not self._home.lanes.is_answering))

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
        self._written_at = time.monotonic()
        if not self._stream.is_open:
            data = bytes(data)
            self._early.append(data)
        self._stream.write(data)

    def write_eof(self) -> None:
        if self.accepts_data and self._arrived_before_eof is None:
            self._arrived_before_eof = self._counted
            self._stream.say(EOF)

    def close(self) -> None:
        # After an EOF in each direction, the far end closes without being asked.
        if self.accepts_data and not (self._arrived_before_eof is not None and self.eof):
            self._stream.say(CLOSE)
        self._closing = True

    def move_to(self, home: Home) -> None:
        """Start again on a new far end, because the present one has stalled before reaching the target.

        The caller has made sure that the stalled far end will not pass the data on later. It may have done so already,
        though, if its OPENED could have been held up or lost. The connection is then cut, and not repeated.
        """
        if not self._home.lanes.is_quiet_since(self._mark):
            return self.cut_off(GatewayError(f"The far end on {self._home.hop} has stopped answering."))
        self._reset()
        self._leave_home()
        self._open_on(home)
        self._stream.write(b"".join(self._early))
        if self._arrived_before_eof is not None:
            self._stream.say(EOF)
        if self._closing:
            self._stream.say(CLOSE)
        self._tell_owner()

    def cut_off(self, error: GatewayError) -> None:
        """End the connection, because its far end cannot be reached any more."""
        self._error = error
        self.cut = True
        if not self.is_delivered:
            self.counters.lost_upload()
        self._end()
        self._tell_owner()

    def _open_on(self, home: Home) -> None:
        target = self._target
        self._home = home
        self._mark = home.lanes.mark
        self._stream = home.lanes.streams.open(json.dumps([target.host, target.port, target.path]).encode())
        self._stream.on_change = self._sync
        self.backlog = self._stream.backlog
        self._window = Window(home.budget, home, STREAM_GROWTH)
        self._window.grant = self._stream.grant
        self._stream.grant(self._window.size - FIRST_CREDIT)
        home.add(self)

    def _let_go(self, flush: bool) -> None:
        self._drop(self._window.buffered if flush else 0)
        self._window.buffered = 0
        self._window.release()
        if flush:
            self.close()
        elif not self.closed:
            self._written_at = 0.0
            self._reset()
            self._end()

    def _reset(self) -> None:
        self._stream.drop_unsent()
        self._stream.say(RESET)

    def _sync(self) -> None:
        """Bring the upstream's state in line with the stream's."""
        stream = self._stream
        size = stream.arrived - self._counted
        self._counted = stream.arrived
        if stream.is_open:
            self._early.clear()
        if self.is_orphan:
            self._drop(size)
        elif size:
            self._replied_at = time.monotonic()
            self.counters.bytes_received += size
            self._window.received(size)
        self.eof = stream.eof
        if stream.reset is not None:
            self._note_reset(stream.reset)
        if stream.closed or self.was_reset:
            self._end()
        self._tell_owner()

    def _drop(self, size: int) -> None:
        """Throw away a reply that nobody will read, but let more come: a target that cannot send may stop reading."""
        self.backlog.clear()
        if self.unsent:
            self._stream.grant(size)

    def _note_reset(self, cause: bytes) -> None:
        self.was_reset = True
        if cause:
            self.refusal = self._refusal(cause)
            if self.eager:
                count_failure(self.counters, self._target, self.refusal)
        elif not self.eof and not self._closing and not self._has_said_goodbye():
            self.counters.failed("target_reset")
        if not cause and not self.unsent:  # The target chose to end, with at most a window's worth of data unread.
            self._written_at = 0.0

    def _has_said_goodbye(self) -> bool:
        """Tell whether the client ended a conversation, and was not waiting for a reply.

        A server that closes with its client's last bytes unread, as Postgres does over TLS, sends a reset for that.
        """
        return bool(self._arrived_before_eof) and self._counted - (self._arrived_before_eof or 0) <= _FAREWELL

    def _refusal(self, cause: bytes) -> TargetError:
        hop = self._home.hop
        if cause == TIMED_OUT:
            return refusals.timed_out(self._target, hop, hop.settings.target_timeout)
        if cause in _SHORTAGES:
            return TargetError(
                f"A connection to {self._target} was given up. The far end on {hop} {_SHORTAGES[cause]}."
            )
        return refusals.not_reached(self._target, hop, printable(cause.decode(errors="replace")))

    def _end(self) -> None:
        self.closed = True
        self._leave_home()

    def _leave_home(self) -> None:
        self._home.lanes.streams.forget(self._stream)
        self._home.remove(self)
        self._window.grant = None
        if not self._window.buffered:
            self._window.release()
