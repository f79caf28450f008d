"""Keeping what is logged of an outage to a few lines, however many links, gateways and dials it involves."""

import logging

_MAX_OPENING_LINES = 2


class OutageLog:
    """Chooses the log level of each line about an outage. Lines that add little get DEBUG."""

    def __init__(self) -> None:
        self._told: dict[object, int] = {}

    @property
    def has_begun(self) -> bool:
        """Whether trouble has been told, and its end has not."""
        return bool(self._told)

    def trouble(self, topic: object, level: int = logging.WARNING, is_grave: bool = False) -> int:
        """Return the level for a line about trouble: `level` for the first on its topic, unless enough has been told.

        A grave line is one that the user must act on, so it is told however many came before it.
        """
        if topic in self._told or (len(self._told) >= _MAX_OPENING_LINES and not is_grave):
            return logging.DEBUG
        self._told[topic] = level
        return level

    def end(self, otherwise: int = logging.DEBUG) -> int:
        """End the outage, and return the level at which all who saw it begin see it end; if none began, `otherwise`."""
        level = max(self._told.values(), default=otherwise)
        self._told.clear()
        return level
