"""Telling the program, and the log, what happens to a tunnel."""

import inspect
import logging
import time
from collections.abc import Awaitable

from tunnelkit.errors import TunnelError
from tunnelkit.links.keeper import LinkChange
from tunnelkit.model.events import Event, EventHandler, EventKind, Notice, log_notice
from tunnelkit.model.status import Cause, State
from tunnelkit.runtime.tasks import CrashHandler, TaskScope

log = logging.getLogger(__name__)
connections_log = logging.getLogger("tunnelkit.connections")
"""The log of connections that failed. A program that gets these as exceptions anyway can silence it."""

_LOG_INTERVAL = 5.0
"""The log gets at most one line in this time for each forward and cause."""
_EVENT_KINDS: dict[Cause, EventKind] = {
    "target_refused": "target_error",
    "target_timeout": "target_error",
    "target_unreachable": "target_error",
    "target_prohibited": "target_error",
    "no_instance": "target_error",
    "not_allowed": "client_rejected",
    "bad_request": "client_rejected",
}


class Reporter:
    """Writes a tunnel's log, at a limited rate, and calls the program's `on_event`."""

    def __init__(self, on_event: EventHandler | None, on_crash: CrashHandler) -> None:
        self._on_event = on_event
        self._callbacks = TaskScope(on_crash)
        """Running async `on_event` calls. They are the program's, so closing the tunnel does not cancel them."""
        self.down_since: float | None = None
        self._state: State | None = None
        self._latest_failure: tuple[float, str] | None = None
        self._logged_at: dict[tuple[str | None, Cause], float] = {}
        self._unlogged: dict[tuple[str | None, Cause], int] = {}

    def announce(self, state: State, change: LinkChange, cause: TunnelError | None = None) -> None:
        """Log a change to the links or the tunnel. A new `state`, a new link and a failover are events."""
        message = change.message
        self.down_since = (self.down_since or time.time()) if state == "reconnecting" else None
        if "failed" in (state, self._state):  # Whoever waits for the tunnel gets the error, and tells of it.
            log.debug("%s", message)
        else:
            log.log(change.level, "%s", message)
        if cause is not None and (change.is_trouble or state == "failed"):
            self._latest_failure = (time.monotonic(), str(cause))
        if change.is_failover:
            self._emit(Event("failover", message, gateway=change.gateway))
        if state != self._state or change.gateway is not None:
            self._state = state
            self._emit(Event(state, message, gateway=change.gateway))

    def connection_failed(self, forward: str | None, cause: Cause, message: str) -> None:
        """Log a failed connection, unless one like it was logged just now, and send an event if its cause has one."""
        now = time.monotonic()
        key = (forward, cause)
        self._latest_failure = (now, message)
        if key in self._logged_at and now - self._logged_at[key] < _LOG_INTERVAL:
            self._unlogged[key] = self._unlogged.get(key, 0) + 1
        else:
            self._logged_at[key] = now
            more = self._unlogged.pop(key, 0)
            connections_log.warning("%s%s", message, f" ({more} more like it were not logged.)" if more else "")
        if cause in _EVENT_KINDS:
            self._emit(Event(_EVENT_KINDS[cause], message, forward))

    def agent_signed(self, fingerprint: str) -> None:
        message = f"The gateway used the forwarded agent to sign with {fingerprint}."
        log.info("%s", message)
        self._emit(Event("agent_sign", message))

    def notice(self, notice: Notice) -> None:
        log_notice(notice)
        if not notice.is_ours:
            self._emit(Event("notice", notice.text))

    def note_for(self, error_text: str) -> str | None:
        """Return the tunnel's latest failure, as a note for an exception that leaves the `with` block.

        A database driver can only say that its connection closed, and the note says why.
        """
        if self._latest_failure is None:
            return None
        when, message = self._latest_failure
        return None if message == error_text else f"tunnelkit, {time.monotonic() - when:.1f} s earlier: {message}"

    def _emit(self, event: Event) -> None:
        try:
            result = self._on_event(event) if self._on_event else None
        except Exception:
            log.exception("on_event failed.")
        else:
            if inspect.isawaitable(result):
                self._callbacks.spawn(_finish_callback, result)


async def _finish_callback(call: Awaitable[object]) -> None:
    try:
        await call
    except Exception:
        log.exception("on_event failed.")
