"""Calling a blocking program's `on_event`."""

import asyncio
import inspect
import logging
import queue
import threading

from tunnelkit.model.events import Event, EventHandler

log = logging.getLogger(__name__)

MAX_QUEUED_EVENTS = 10_000
_PATIENCE = 0.3
"""How many seconds opening or closing a tunnel waits for the handler. It is short, as the handler may wait for them."""


class EventThread:
    """A thread that calls `on_event`, so that the handler may block, or use the tunnel, without stalling the tunnel.

    The thread starts when this is made, and its maker calls `stop`. An exception from the handler is only logged.
    """

    def __init__(self, handler: EventHandler) -> None:
        self._handler = handler
        self._queue: queue.SimpleQueue[Event | threading.Event | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._deliver, name="tunnelkit-events", daemon=True)
        self._thread.start()

    def put(self, event: Event) -> None:
        """Queue an event. It is dropped if the handler is MAX_QUEUED_EVENTS behind."""
        if self._queue.qsize() < MAX_QUEUED_EVENTS:
            self._queue.put(event)

    def catch_up(self) -> None:
        """Wait until the handler has had the events that are queued now, but for at most _PATIENCE."""
        reached = threading.Event()
        self._queue.put(reached)
        reached.wait(_PATIENCE)

    def stop(self) -> None:
        """Tell the thread to end after the events that are queued now, and wait at most _PATIENCE for that."""
        self._queue.put(None)
        if threading.current_thread() is not self._thread:
            self._thread.join(_PATIENCE)

    def _deliver(self) -> None:
        while (item := self._queue.get()) is not None:
            if isinstance(item, threading.Event):
                item.set()
                continue
            try:
                result = self._handler(item)
                if inspect.iscoroutine(result):
                    asyncio.run(result)
            except Exception:
                log.exception("on_event failed.")
