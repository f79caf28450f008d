"""`worker="process"`."""

import logging
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import tunnelkit
from tests.lab.processes import started_with, state, visible
from tests.lab.programs import need
from tests.lab.target import dial, exchange, is_reset
from tests.lab.waiting import PATIENCE, free_port, until


@pytest.fixture
def script(sshd, echo, home, stack):
    """Start a file, with no `__main__` guard, whose `body` has `tunnel`."""

    def start(body):
        opening = f"tunnelkit.start({sshd.address!r}, {echo.address!r}, worker='process', **{sshd.settings})"
        (home / "script.py").write_text(f"import os, socket, sys, tunnelkit\ntunnel = {opening}\n{body}")
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        process = subprocess.Popen(
            [sys.executable, "-u", home / "script.py"], text=True, start_new_session=True, **pipes
        )
        stack.enter_context(process)
        stack.callback(process.kill)
        return process

    return start


def test_a_recv_that_holds_the_gil_gets_its_reply(script, home):
    process = script("""
import ctypes
libc, reply = ctypes.PyDLL(None), ctypes.create_string_buffer(4)
sock = socket.create_connection((tunnel.host, tunnel.port))
libc.send(sock.fileno(), b"ping", 4, 0), libc.recv(sock.fileno(), reply, 4, socket.MSG_WAITALL)
print(reply.raw, "asyncssh" in sys.modules)
""")
    assert process.communicate(timeout=PATIENCE) == ("b'ping' False\n", "")
    assert (process.returncode, started_with(home)) == (0, [])


def test_it_survives_ctrl_c_but_ends_with_a_parent_that_is_killed_even_after_a_fork(script):
    process = script("""
import signal
signal.signal(signal.SIGINT, lambda *_: None)
if os.fork():
    print(tunnel.status().pid, tunnel.port)
sys.stdin.read()
""")
    pid, port = map(int, process.stdout.readline().split())
    os.killpg(process.pid, signal.SIGINT)
    os.kill(pid, signal.SIGTERM)  # as a service manager does, while the parent is still finishing
    assert exchange(port) == b"ping"
    process.kill()
    until(lambda: not state(pid), "the worker to end")
    with pytest.raises(ConnectionRefusedError):
        dial(port)


def test_a_fork_does_not_keep_it_from_ending_by_itself(script):
    process = script("""
if os.fork():
    pid = tunnel.status().pid
    tunnel.close()
    print(os.path.exists(f"/proc/{pid}"))
sys.stdin.read()
""")
    assert process.stdout.readline() == "False\n"


def test_it_has_the_same_api(sshd, link, echo, home, caplog):
    caplog.set_level(logging.INFO, "tunnelkit")
    key = shutil.copy(sshd.key, home / "locked")
    subprocess.run([need("ssh-keygen"), "-qp", "-a", "1", "-P", "", "-N", "hunter2", "-f", key], check=True)
    events, prompts = [], []
    with tunnelkit.open(
        link.address,
        f"db={echo.address}",
        worker="process",
        on_event=lambda event: events.append(event.kind),
        on_prompt=lambda prompt: prompts.append(prompt.kind) or "hunter2",
        **sshd.settings | {"key": key},
    ) as tunnel:
        pid, data = tunnel.status().pid, bytes(range(256)) * 1000
        assert (pid != os.getpid(), prompts, exchange(tunnel.port)) == (True, ["passphrase"], b"ping")
        assert tunnel.remote("cat; exit 3", input=data) == tunnelkit.RemoteResult(3, data, b"")
        more = tunnel.forward(f"more={echo.address}")
        link.cut()
        until(lambda: events.count("up") == 2)
        assert exchange(more.port) == b"ping"
        more.close()
        assert [(forward.name, forward.bytes_sent) for forward in tunnel.status().forwards] == [("db", 4)]
        for target in ("8500", Path("/run/a.sock")):
            with pytest.raises(tunnelkit.SettingsError):
                tunnel.forward(target)
    assert (state(pid), tunnel.status().state) == (None, "closed")
    until(lambda: events == ["connecting", "up", "reconnecting", "up", "closed"])
    assert "Connecting to" in caplog.text


def test_it_has_the_same_errors(sshd, home):
    for settings in ({"known_hosts": os.devnull}, {"check": True}):
        errors, target = [], f"127.0.0.1:{free_port()}"
        for worker in ("thread", "process"):
            with pytest.raises((tunnelkit.UnknownHostKeyError, tunnelkit.TargetError)) as raised:
                tunnelkit.start(sshd.address, target, worker=worker, **sshd.settings | settings)
            errors.append((type(raised.value), str(raised.value), getattr(raised.value, "reason", None)))
        assert errors[0] == errors[1]
    assert started_with(home) == []


def test_secrets_go_over_the_socket_and_an_error_gains_a_note(sshd, monkeypatch):
    monkeypatch.setenv("TUNNELKIT_KEY", key := sshd.key.read_text())
    monkeypatch.setattr(sys, "path", [*sys.path, Path("/not/a/string")])
    settings = sshd.settings | {"key": None, "password": "hunter2"}
    opening = tunnelkit.open(sshd.address, f"127.0.0.1:{free_port()}", worker="process", **settings)
    with pytest.raises(ZeroDivisionError) as raised, opening as tunnel:
        seen = visible(tunnel.status().pid)
        assert ("hunter2" in seen, key in seen, is_reset(tunnel.port)) == (False, False, True)
        raise ZeroDivisionError
    assert "refused" in raised.value.__notes__[0]


def test_a_worker_that_is_killed_is_an_error_and_not_a_hang(sshd, echo):
    with tunnelkit.open(sshd.address, echo.address, worker="process", **sshd.settings) as tunnel:
        os.kill(tunnel.status().pid, signal.SIGKILL)
        with pytest.raises(tunnelkit.GatewayError, match="killed by signal 9"):
            tunnel.wait()


def test_a_frozen_program_is_not_started_again_as_the_worker(sshd, monkeypatch):
    monkeypatch.setattr(sys, "frozen", True, raising=False)
    with pytest.raises(tunnelkit.SettingsError, match="Python interpreter"):
        tunnelkit.start(sshd.address, worker="process", **sshd.settings)
