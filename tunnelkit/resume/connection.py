"""The tunnel's side of one resumable connection, which outlives the SSH link that it was opened on.

The socket to the target is held by the far end, a process on the gateway. This module presents the stream of frames to
that process as an `Upstream`, so that a relay can use it in place of an SSH channel.
"""

import json
import time
from typing import TYPE_CHECKING

from tunnelkit.errors import GatewayError, TargetError
from tunnelkit.model.addresses import Endpoint
from tunnelkit.model.secrets import printable
from tunnelkit.relay import refusals
from tunnelkit.relay.counters import Counters
from tunnelkit.relay.opener import count_failure
from tunnelkit.relay.upstream import UNREPORTED, Upstream
from tunnelkit.relay.window import Window
from tunnelkit.resume.protocol.frames import CLOSE, EOF, MAX_PAYLOAD, NO_DESCRIPTOR, NO_SLOT, RESET, TIMED_OUT
from tunnelkit.resume.protocol.streams import FIRST_CREDIT

if TYPE_CHECKING:
    from tunnelkit.resume.near_end import NearEnd

_FAREWELL = 64
"""The most bytes that a target may send after its client's EOF and still count as closing, as TLS does."""
_SHORTAGES = {
    NO_DESCRIPTOR: "is at its limit of open file descriptors. Raise the hard limit (`ulimit -Hn`) for this user there",
    NO_SLOT: "holds as many connections as max_connections allows. Raise that setting",
}
"""The words that complete "The far end …" for each limit that can make it refuse a connection."""


class Connection(Upstream):
    """One connection to a target through a far end, with its receive window. `Upstream` has the methods' contracts.

    `near_end` is the tunnel's side of that far end. An `eager` connection is used before its target has been reached,
    which saves a round trip. Nobody is then waiting to hear of a refusal, so the connection counts that failure itself.
    """

    def __init__(self, near_end: "NearEnd", target: Endpoint, counters: Counters, eager: bool) -> None:
        super().__init__(counters)
        self.refusal: TargetError | None = None
        """Why the far end could not reach the target, once it has said so."""
        self.eager = eager
        self._target = target
        self._error = GatewayError("The connection was cut.")
        self._counted = 0
        """How many of the stream's incoming bytes have been added to the counters and the window."""
        self._arrived_before_eof: int | None = None
        """How much the target had sent when the client's EOF came, or None if that has not come."""
        self._closing = False
        self._written_at = 0.0
        """When the client last wrote, or 0 if nothing that it wrote is still owed to the target."""
        self._replied_at = 0.0
        self._early: list[bytes] = []
        """A copy of what was written before the target was reached, for `move_to`. It is at most about 512 KiB."""
        self._open_on(near_end)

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
    def quantum(self) -> int:
        return MAX_PAYLOAD

    @property
    def accepts_data(self) -> bool:
        return not (self.closed or self._closing)

    @property
    def error(self) -> GatewayError:
        return self._error

    @property
    def is_delivered(self) -> bool:
        """Whether the far end has all that was written.

        The far end's receipts decide this, but they lag by up to a heartbeat. So during an outage, a reply that came at
        least a round trip after the last write counts as the receipt for a small remainder.
        """
        stream = self._stream
        if not self._written_at or stream.closed:
            return True
        if not stream.is_open or stream.unsent:
            return False
        is_answered = (
            self._replied_at - self._near_end.round_trip >= self._written_at and stream.unconfirmed <= UNREPORTED
        )
        return not stream.unconfirmed or (is_answered and (self.cut or not self._near_end.lanes.is_answering))

    def delivered(self, size: int) -> None:
        self._window.drained(size)
        if self.closed and not self._window.buffered:
            self._window.release()

    def has_room(self) -> bool:
        return not self._stream.unsent or self.closed

    def write(self, data: bytes | memoryview) -> None:
        self.counters.bytes_sent += len(data)
        self._near_end.writes += 1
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

    def move_to(self, near_end: "NearEnd") -> None:
        """Start again on a new far end, because the present one stalled before it reported reaching the target.

        The caller has made sure that the stalled far end will not pass the data on later. It may have done so already,
        though, if its report (the OPENED frame) could have been delayed or lost. The connection is then cut instead, so
        that the target never gets the data twice.
        """
        if not self._near_end.lanes.is_quiet_since(self._mark):
            return self.cut_off(GatewayError(f"The far end on {self._near_end.hop} has stopped answering."))
        self._reset()
        self._leave_near_end()
        self._open_on(near_end)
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

    def _open_on(self, near_end: "NearEnd") -> None:
        target = self._target
        self._near_end = near_end
        self._mark = near_end.lanes.mark
        self._stream = near_end.lanes.streams.open(json.dumps([target.host, target.port, target.path]).encode())
        self._stream.on_change = self._sync
        self.backlog = self._stream.backlog
        near_end.add(self)  # This counts as a write, which the window must not take for another connection's.
        self._window = Window(near_end.budget, near_end)
        self._window.grant = self._stream.grant
        self._window.open_with(FIRST_CREDIT)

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
        """Copy what the far end has said on the stream into the upstream's state, and tell the relay."""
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
        """Handle a RESET frame. `cause` says why the target was not reached, and is empty if the target reset."""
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
        """Whether the target had replied before the client's EOF, and has sent next to nothing since.

        A reset is then no failure. A server that closes with its client's last bytes unread, as Postgres does over TLS,
        causes one at the end of every connection.
        """
        return bool(self._arrived_before_eof) and self._counted - (self._arrived_before_eof or 0) <= _FAREWELL

    def _refusal(self, cause: bytes) -> TargetError:
        hop = self._near_end.hop
        if cause == TIMED_OUT:
            return refusals.timed_out(self._target, hop, hop.settings.target_timeout)
        if cause in _SHORTAGES:
            return TargetError(
                f"A connection to {self._target} was given up. The far end on {hop} {_SHORTAGES[cause]}."
            )
        return refusals.not_reached(self._target, hop, printable(cause.decode(errors="replace")))

    def _end(self) -> None:
        self.closed = True
        self._leave_near_end()

    def _leave_near_end(self) -> None:
        self._near_end.lanes.streams.forget(self._stream)
        self._near_end.remove(self)
        self._window.grant = None
        if not self._window.buffered:
            self._window.release()
