"""Fixtures for tests of the command and of named tunnels."""

import contextlib
import json
import logging
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.lab.processes import started_with
from tunnelkit.named import connection, registry
from tunnelkit.named.detach import detach
from tunnelkit.named.identity import identify
from tunnelkit.named.request import Request
from tunnelkit.named.state import StateFiles
from tunnelkit.runtime import signals
from tunnelkit.runtime.threads import in_thread
from tunnelkit_cli.main import main


def files_of(name):
    """The state files of the tunnel that a name means in the current folder."""
    return StateFiles(identify(name, None))


async def status_of(name):
    return await in_thread(registry.status, identify(name, None))


async def close_tunnel(name):
    losses = []
    assert await connection.close(identify(name, None), losses.append)
    if losses:
        raise losses[0]


@pytest.fixture(autouse=True)
def own_folder(home, monkeypatch):
    """Work in the scratch HOME, and leave no tunnel running."""
    monkeypatch.chdir(home)
    yield
    for pid in started_with(home, "tunnelkit.named.background"):
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)


@pytest.fixture
def cli(monkeypatch, capfd):
    """Run the command in this process, which costs far less. It sets no signal handlers."""
    monkeypatch.setattr(signals, "handling", lambda *arguments: contextlib.nullcontext())
    logger = logging.getLogger("tunnelkit")

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["tunnelkit", *map(str, arguments)])
        level, handlers = logger.level, list(logger.handlers)
        capfd.readouterr()
        with ThreadPoolExecutor() as threads:  # an async test's own thread has a loop already
            code = threads.submit(main).exception().code
        logger.setLevel(level)
        logger.handlers[:] = handlers
        return subprocess.CompletedProcess(arguments, code, *capfd.readouterr())

    return run


@pytest.fixture
def state_folder(home):
    return home / ".local/state/tunnelkit"


@pytest.fixture
def background(sshd, echo):
    """What `open --detach --name NAME` does, without the cost of starting the command. Await it."""

    def start(name="db", *targets, gateway=None, **settings):
        request = Request(
            gateway or sshd.address, targets or [f"db={echo.address}"], sshd.settings | settings, name=name
        )
        return detach(request, None)

    return start


@pytest.fixture
def write_file(home, sshd):
    """Write ./tunnelkit.toml, with the lab's login under [defaults] and a table for each keyword."""

    def write(**tunnels):
        tables = {"defaults": {"gateway": sshd.address, **sshd.settings}}
        tables |= {f"tunnels.{name}": table for name, table in tunnels.items()}
        text = "".join(
            f"[{title}]\n" + "".join(f"{key} = {json.dumps(value)}\n" for key, value in table.items())
            for title, table in tables.items()
        )
        (home / "tunnelkit.toml").write_text(text)

    return write
