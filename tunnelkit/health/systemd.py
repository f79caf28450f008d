"""Telling systemd how a `Type=notify` service is doing."""

import logging
import os
import socket
import sys

log = logging.getLogger(__name__)


def notify(state: str) -> None:
    """Send systemd a line such as READY=1, or do nothing if NOTIFY_SOCKET names no socket. A failure is only logged."""
    address = os.environ.get("NOTIFY_SOCKET", "")
    if sys.platform == "win32" or not address.startswith(("/", "@")):
        return
    try:
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sock:
            sock.sendto(state.encode(), socket.MSG_DONTWAIT, "\0" + address[1:] if address[0] == "@" else address)
    except OSError as error:
        log.warning("Cannot tell systemd %s through NOTIFY_SOCKET: %s.", state, error.strerror)
