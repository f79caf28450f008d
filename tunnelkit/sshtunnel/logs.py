"""The forwarder's logger. Nothing but that logger is changed, unless an argument asks for it."""

import logging
import secrets
import string

from tunnelkit import sshtunnel

LOGGER_NAME = "sshtunnel.SSHTunnelForwarder"
"""The logger has the same name as sshtunnel's, so that a program's logging configuration still applies."""

_FORMAT = "%(asctime)s %(levelname)s %(message)s"


def create_logger(
    logger: logging.Logger | None = None,
    loglevel: int | str | None = None,
    capture_warnings: bool = False,
    add_paramiko_handler: bool = False,
) -> logging.Logger:
    """Return `logger`, or the default one, having given it a handler for stderr if it had none.

    loglevel: set on the logger and on all its handlers.
    capture_warnings: also send the process's warnings to those handlers.
    add_paramiko_handler: also send paramiko's log to them, if that has no handler.

    The last two are on by default in sshtunnel. Here they are off, because they reach the whole process.
    """
    logger = logger or logging.getLogger(LOGGER_NAME)
    if not logger.handlers:
        console = logging.StreamHandler()
        console.setFormatter(logging.Formatter(_FORMAT))
        logger.addHandler(console)
        loglevel = loglevel or sshtunnel.DEFAULT_LOGLEVEL
    if loglevel == "TRACE":  # sshtunnel adds this name to `logging`, which would change it for the whole process.
        loglevel = sshtunnel.TRACE_LEVEL
    if loglevel:
        logger.setLevel(loglevel)
        for handler in logger.handlers:
            handler.setLevel(loglevel)

    if capture_warnings:
        logging.captureWarnings(True)
        _share_handlers(logger, "py.warnings")
    if add_paramiko_handler and not logging.getLogger("paramiko.transport").handlers:
        _share_handlers(logger, "paramiko.transport")
    return logger


def generate_random_string(length: int) -> str:
    """Return random letters and digits. sshtunnel uses them to label a connection in its log."""
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(length))


def _share_handlers(logger: logging.Logger, other_name: str) -> None:
    for handler in logger.handlers:
        logging.getLogger(other_name).addHandler(handler)
