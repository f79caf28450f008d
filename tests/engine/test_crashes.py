"""A bug in work that runs beside a tunnel's own is not only logged: whoever waits for the tunnel gets it."""

import subprocess
import sys

import pytest

import tunnelkit
from tests.lab.probe import get
from tests.lab.waiting import PATIENCE, free_port, until
from tunnelkit.engine.ending import Ending
from tunnelkit.ssh.agent_filter import AgentFilter


def broken(*arguments, **keywords):
    raise ZeroDivisionError


def test_in_the_forwarded_agent(sshd, make_agent, monkeypatch):
    make_agent(sshd.key)
    monkeypatch.setattr(AgentFilter, "_serve", broken)
    with tunnelkit.open(sshd.address, forward_agent=True, **sshd.settings) as tunnel:
        with pytest.raises(tunnelkit.TunnelError, match=r"ZeroDivisionError|lost"):
            tunnel.remote("ssh-add -l; sleep 30")
        with pytest.raises(tunnelkit.TunnelError, match="ZeroDivisionError"):
            tunnel.wait()


def test_in_a_close_that_no_caller_made(sshd, echo, monkeypatch):
    monkeypatch.setattr(Ending, "run", broken)
    with pytest.raises(tunnelkit.UndeliveredError, match="ZeroDivisionError"):
        with tunnelkit.open(sshd.address, echo.address, idle_timeout=0.1, **sshd.settings) as tunnel:
            tunnel.wait()


def test_in_the_health_server(sshd, echo):
    port = free_port()
    program = "import tunnelkit.health.metrics as m, tunnelkit_cli.main as c; m.render = lambda _: 1 / 0; c.main()"
    words = [sys.executable, "-c", program, "open", sshd.address, echo.address, *sshd.flags, "--health", str(port)]
    with subprocess.Popen(words, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as command:
        try:
            until(lambda: get(port)[0] == 200)
            get(port, "/metrics")
            assert "Unexpected ZeroDivisionError" in command.communicate(timeout=PATIENCE)[1]
        finally:
            command.kill()
    assert command.returncode == 1
