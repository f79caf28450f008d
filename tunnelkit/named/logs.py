"""Log lines: their two formats, and the name of the tunnel that each is about."""

import contextvars
import json
import logging
import time

TRACE = 5
"""The level of `-vv`, at which errors come with their traceback."""

current_tunnel: contextvars.ContextVar[str | None] = contextvars.ContextVar("tunnelkit_name", default=None)
"""The name of the tunnel that a log line is about. The task that starts a tunnel sets it, and its tasks inherit it."""


class TextFormat(logging.Formatter):
    """Formats a log record as a line for a person. `times` adds the time, and `names` adds the tunnel's name."""

    def __init__(self, times: bool, names: bool) -> None:
        super().__init__()
        self._times = times
        self.names = names

    def format(self, record: logging.LogRecord) -> str:
        name = current_tunnel.get()
        return "".join(
            [
                time.strftime("%Y-%m-%d %H:%M:%S ", time.localtime(record.created)) if self._times else "",
                f"[{name}] " if name and self.names else "",
                f"{record.levelname.lower()}: " if record.levelno != logging.INFO else "",
                super().format(record),
            ]
        )


class JsonFormat(logging.Formatter):
    """Formats a log record as one line of JSON, with the keys `time` (in UTC), `level`, `tunnel` and `message`."""

    def format(self, record: logging.LogRecord) -> str:
        stamp = time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(record.created)) + f".{int(record.msecs):03d}Z"
        level = record.levelname.lower()
        message = super().format(record)
        return json.dumps({"time": stamp, "level": level, "tunnel": current_tunnel.get(), "message": message})
