"""Keeping what is logged of an outage to a few lines, however many links, gateways and dials it involves."""

import logging

_MAX_OPENING_LINES = 2


class OutageLog:
    """Chooses the log level of each line about an outage. Lines that add little get DEBUG."""

    def __init__(self) -> None:
        self._told: dict[object, int] = {}

    @property
    def has_begun(self) -> bool:
        """Whether the start of an outage has been logged, and its end has not."""
        return bool(self._told)

    def trouble(self, topic: object, level: int = logging.WARNING, is_grave: bool = False) -> int:
        """Return the level at which to log a line about trouble.

        It is `level` for the first line on each `topic`, up to two in an outage, and DEBUG for the rest. A grave line
        is one that the user must act on, so the limit of two does not apply to it.
        """
        if topic in self._told or (len(self._told) >= _MAX_OPENING_LINES and not is_grave):
            return logging.DEBUG
        self._told[topic] = level
        return level

    def end(self, otherwise: int = logging.DEBUG) -> int:
        """End the outage, and return the level at which to log that, or `otherwise` if there was no outage.

        It is the highest level that the outage was logged at, so that whoever saw it begin also sees it end.
        """
        level = max(self._told.values(), default=otherwise)
        self._told.clear()
        return level
