import os
import signal
import sys
from pathlib import Path

import pytest

from tests.lab.command import TUNNELKIT
from tests.lab.probe import get
from tests.lab.sshd import descendants
from tests.lab.target import dial
from tests.lab.waiting import PATIENCE, free_port, until
from tests.sidecar.namespaces import Pid1, need_namespaces
from tests.sidecar.story import variables

INIT = "from tunnelkit.runtime.signals import leave_pid_1_to_an_init as init; import os, signal, sys; "


@pytest.fixture(autouse=True)
def _namespaces():
    need_namespaces()


def test_it_reaps_orphans_and_drains_on_sigterm(sshd, echo, home):
    health, port = free_port(), free_port()
    (home / "config").write_text('Match exec "sleep 600 >/dev/null 2>&1 &"\n  Compression no\n')
    given = variables(sshd, f"{port}:{echo.address}", health=health, drain=600, ssh_config=home / "config")
    with Pid1([TUNNELKIT, "up"], env=os.environ | given, cwd=home) as sidecar:
        until(lambda: get(health)[0] == 200)
        [orphan] = [pid for pid in descendants(sidecar.pid) if Path(f"/proc/{pid}/comm").read_text() == "sleep\n"]
        os.kill(orphan, signal.SIGKILL)
        until(lambda: not Path(f"/proc/{orphan}").exists(), "the zombie to be reaped")

        with dial(port) as client:
            client.sendall(b"x")
            assert client.recv(1) == b"x"
            os.kill(sidecar.inner, signal.SIGTERM)
            until(lambda: get(health)[0] == 503)
            client.sendall(b"y")
            assert client.recv(1) == b"y"
        assert sidecar.wait(PATIENCE) == 0


@pytest.mark.parametrize(
    "script, code",
    [
        ("init(); sys.exit(11)", 11),
        ("init(); os.kill(os.getpid(), signal.SIGKILL)", 137),
        ("signal.signal(signal.SIGCHLD, signal.SIG_IGN); init(); sys.exit(3)", 3),
        ("init(); os.kill(1, signal.SIGTERM); signal.pause()", 0),  # before there is a handler
        ("init(); sys.exit(os.getpgid(0) == os.getpgid(1))", 0),  # or a signal to the group would come twice
    ],
)
def test_the_exit_status(script, code):
    with Pid1([sys.executable, "-c", INIT + script]) as process:
        assert process.wait(PATIENCE) == code, process.log


def test_at_a_terminal_ctrl_c_comes_once_and_a_hang_up_is_passed_on():
    script = (
        "init(); both = {signal.SIGINT, signal.SIGHUP}; signal.pthread_sigmask(signal.SIG_BLOCK, both)\n"
        "print('ready', flush=True)\n"
        "while True: print(signal.Signals(signal.sigwait(both)).name, flush=True)"
    )
    ours, theirs = os.openpty()
    with Pid1(["setsid", "--ctty", sys.executable, "-c", INIT + script], stdin=theirs) as process:
        with open(ours, "wb", buffering=0) as terminal, open(theirs):
            until(lambda: "ready" in process.log)
            terminal.write(b"\x03")
            until(lambda: "SIGINT" in process.log)
        until(lambda: "SIGHUP" in process.log)
        assert process.log.split() == ["ready", "SIGINT", "SIGHUP"]
