"""A named tunnel's log file, whose size is bounded."""

import contextlib
import logging
from collections.abc import Iterator
from logging.handlers import RotatingFileHandler

from tunnelkit.named.logs import TextFormat, current_tunnel
from tunnelkit.named.state import Claim

MAX_FILE = 512 * 1024
"""The size in bytes at which a named tunnel's log file is rotated. One older file is kept."""


@contextlib.contextmanager
def to_file(claim: Claim) -> Iterator[None]:
    """For the length of the block, copy what is logged about the claimed tunnel to its log file."""
    handler = RotatingFileHandler(
        claim.files.path("log"), maxBytes=MAX_FILE, backupCount=1, encoding="utf-8", delay=True
    )
    handler.setFormatter(TextFormat(times=True, names=False))
    handler.addFilter(lambda record: current_tunnel.get() in (claim.files.name, None) and claim.holds)
    logger = logging.getLogger("tunnelkit")
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        handler.close()
