"""A test that takes `package` runs twice: against the real sshtunnel, and against ours.

This folder has no `__init__.py` and is never on `sys.path`, so it does not hide the real package.
"""

import logging

import pytest
import sshtunnel

import tunnelkit.sshtunnel
from tests.lab.quiz import Quiz

PACKAGES = {"real": sshtunnel, "ours": tunnelkit.sshtunnel}


def stop_if_connected(forwarder):
    """The real package's `stop()` never returns after a rejected login."""
    if forwarder.is_active or forwarder.is_alive:
        forwarder.stop(force=True)


@pytest.fixture(params=PACKAGES)
def package(request):
    if request.param == "real":
        logging.captureWarnings(True)  # or it would do this inside `pytest.warns`, and take the warnings away
    return PACKAGES[request.param]


@pytest.fixture(autouse=True)
def restore_logging():
    """Undo what the real package does to the process's logging, and what both do to the logger that they share."""
    yield
    logging.captureWarnings(False)
    for name in ("sshtunnel.SSHTunnelForwarder", "paramiko.transport", "py.warnings"):
        logging.getLogger(name).handlers = []
        logging.getLogger(name).setLevel(logging.NOTSET)


@pytest.fixture
def arguments(sshd, echo):
    """What reaches the echo target through the lab's server. The real package too is kept to loopback."""
    return {
        "ssh_address_or_host": ("127.0.0.1", sshd.port),
        "ssh_username": sshd.user,
        "ssh_pkey": str(sshd.key),
        "remote_bind_address": ("127.0.0.1", echo.port),
        "local_bind_address": ("127.0.0.1", 0),
    }


@pytest.fixture
def make(package, arguments, stack):
    """Make a forwarder that is stopped when the test ends. Keywords override `arguments`."""

    def make(**changes):
        forwarder = package.SSHTunnelForwarder(**arguments | changes)
        stack.callback(stop_if_connected, forwarder)
        return forwarder

    return make


@pytest.fixture
def quiz(stack):
    """A gateway whose password is "s3cret". sshd could take one only for a real account."""
    return stack.enter_context(Quiz("s3cret"))
