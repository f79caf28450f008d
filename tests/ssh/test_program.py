"""The one runner of helper programs: its limits, and what it leaves behind."""

import os
import signal
import subprocess

import pytest

from tests.lab.waiting import PATIENCE, until
from tunnelkit.ssh.program import Program


def test_input_output_and_last_words(monkeypatch):
    monkeypatch.setenv("TUNNELKIT_PASSWORD", "secret")
    script = 'cat; echo "$TUNNELKIT_PASSWORD"; head -c 200000 /dev/zero >&2; echo last >&2; exit 3'
    program = Program(["sh", "-c", script], stdin=subprocess.PIPE)
    assert program.finish(PATIENCE, 100, b"in") == b"in\n"
    assert program.process.returncode == 3
    until(lambda: program.said == "last")


def test_endless_output_is_cut_off():
    program = Program(["yes"])
    assert len(program.finish(PATIENCE, 1000)) == 1001
    assert program.process.returncode is not None


def test_a_timeout_ends_the_children_too():
    reading, writing = os.pipe()
    program = Program(["sh", "-c", "sleep 600 & wait"], stdout=writing, start_new_session=True)
    os.close(writing)
    with pytest.raises(TimeoutError):
        program.finish(0.1)
    with open(reading, "rb") as pipe:
        assert pipe.read() == b""  # It ends only once no process holds the other end.


def test_a_daemon_that_keeps_stderr_neither_holds_us_up_nor_is_killed():
    program = Program(["sh", "-c", "sleep 600 >/dev/null & echo $!"])
    os.kill(int(program.finish(PATIENCE, 100)), signal.SIGKILL)
    assert program.process.returncode == 0
