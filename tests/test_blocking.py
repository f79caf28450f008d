import gc
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import tunnelkit
from tests.lab.target import dial, exchange, is_reset
from tests.lab.waiting import free_port, until
from tunnelkit.engine import ending


def script(sshd, echo, body, **options):
    start = f"import tunnelkit\nARGS, SETTINGS = {(sshd.address, echo.address)!r}, {sshd.settings!r}\n"
    command = [sys.executable, "-W", "default", "-c", start + body]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options)


def test_it_works_in_any_thread_and_leaks_nothing(sshd, echo):
    def use(fail):
        with tunnelkit.open(sshd.address, echo.address, on_event=lambda event: None, **sshd.settings) as tunnel:
            assert exchange(tunnel.port) == b"ping"
            if fail:
                raise LookupError("mine")

    def counts():
        gc.collect()
        return len(os.listdir("/proc/self/fd")), threading.active_count()

    use(False)
    before = counts()
    with ThreadPoolExecutor(4) as pool:
        outcomes = [pool.submit(use, number % 2) for number in range(8)]
        failed = pool.submit(tunnelkit.start, f"127.0.0.1:{free_port()}", "db:1", **sshd.settings)
    assert [type(outcome.exception()) for outcome in outcomes] == [type(None), LookupError] * 4
    assert isinstance(failed.exception(), tunnelkit.GatewayError)
    until(lambda: all(now <= then for now, then in zip(counts(), before, strict=True)))


async def test_it_works_inside_a_running_loop(sshd, echo):
    tunnel = tunnelkit.start(sshd.address, echo.address, **sshd.settings)
    assert exchange(tunnel.port) == b"ping"
    tunnel.close()
    tunnel.close()
    tunnel.wait()
    assert tunnel.status().state == "closed"
    with pytest.raises(tunnelkit.GatewayError, match="closed"):
        tunnel.forward("db:1")


def test_leaving_waits_neither_for_an_idle_client_nor_for_a_chatty_one(sshd, echo, monkeypatch):
    def chat(port):
        with dial(port) as sock:
            while sock.send(b"a") and sock.recv(1):
                pass

    monkeypatch.setattr(ending, "GRACE", 3600)  # so a wait for any deadline would hang this test
    with (
        ThreadPoolExecutor() as pool,
        tunnelkit.open(sshd.address, echo.address, drain=3600, **sshd.settings) as tunnel,
    ):
        idle, chatting = dial(tunnel.port), pool.submit(chat, tunnel.port)
        until(lambda: echo.open == 2)
    assert isinstance(chatting.exception(), ConnectionError)
    with idle, pytest.raises(ConnectionResetError):
        idle.recv(1)


def test_close_from_another_thread_ends_wait_and_a_callback_may_use_the_tunnel(sshd, link, echo):
    seen = []

    def on_event(event):
        if event.kind == "reconnecting":
            seen.append(tunnel.status().gateway)
            tunnel.close()

    tunnel = tunnelkit.start(link.address, echo.address, on_event=on_event, **sshd.settings)
    link.cut()
    tunnel.wait()
    assert seen == [link.address]


def test_an_error_gains_the_latest_failure_as_a_note(sshd):
    with pytest.raises(ValueError, match="mine") as caught:
        with tunnelkit.open(sshd.address, f"127.0.0.1:{free_port()}", **sshd.settings) as tunnel:
            assert is_reset(tunnel.port)
            raise ValueError("mine")
    assert "refused the connection" in caught.value.__notes__[0]


def test_a_script_prints_nothing_sets_no_handler_and_exits_without_close(sshd, echo):
    body = """
import signal, socket
handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
tunnel = tunnelkit.start(*ARGS, **SETTINGS)
assert handlers == [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
with socket.create_connection((tunnel.host, tunnel.port)) as sock:
    sock.sendall(b"last words")
"""
    with script(sshd, echo, body) as process:
        assert (*process.communicate(timeout=30), process.returncode) == ("", "", 0)
    until(lambda: echo.total == 1)


def test_ctrl_c_leaves_the_block(sshd, echo):
    body = """
import signal
signal.signal(signal.SIGINT, signal.default_int_handler)
try:
    with tunnelkit.open(*ARGS, **SETTINGS) as tunnel:
        print("ready", flush=True)
        tunnel.wait()
except KeyboardInterrupt:
    print(tunnel.status().state)
"""
    with script(sshd, echo, body) as process:
        assert process.stdout.readline() == "ready\n"
        process.send_signal(signal.SIGINT)
        assert process.communicate(timeout=30) == ("closed\n", "")


def test_leaving_waits_for_an_upload_that_is_still_moving(sshd, make_link, make_target, monkeypatch):
    got = []

    async def collect(reader, writer):
        got.append(len(await reader.read()))

    monkeypatch.setattr(ending, "GRACE", 1)
    link = make_link(sshd, rate=700_000, queue=65536)
    with tunnelkit.open(link.address, make_target(collect).address, drain=60, **sshd.settings) as tunnel:
        with dial(tunnel.port) as sock:
            sock.sendall(bytes(1_500_000))
    assert until(lambda: got) == [1_500_000]


def test_a_forked_child_keeps_neither_the_port_nor_a_client_open(sshd, echo):
    body = """
import os, socket
tunnel = tunnelkit.start(*ARGS, **SETTINGS)
client = socket.create_connection((tunnel.host, tunnel.port), 30)
client.sendall(b"a"), client.recv(1)
ours, theirs = socket.socketpair()
if not os.fork():
    ours.close(), theirs.send(b"."), theirs.recv(1), os._exit(0)
ours.recv(1)
tunnel.close()
for attempt in (lambda: client.recv(1), lambda: socket.create_connection((tunnel.host, tunnel.port))):
    try:
        attempt()
    except ConnectionError as error:
        print(type(error).__name__)
"""
    with script(sshd, echo, body) as process:
        assert process.communicate(timeout=60)[0].split() == ["ConnectionResetError", "ConnectionRefusedError"]


def test_a_signal_handler_may_close_a_tunnel_that_is_closing(sshd, echo):
    body = """
import signal, socket
tunnel = tunnelkit.start(*ARGS, drain=3600, **SETTINGS)
client = socket.create_connection((tunnel.host, tunnel.port))
signal.signal(signal.SIGALRM, lambda *_: (tunnel.close(), client.close()))
signal.setitimer(signal.ITIMER_REAL, 0.3)
tunnel.close(drain=True)
print(tunnel.status().state)
"""
    with script(sshd, echo, body) as process:
        assert process.communicate(timeout=60) == ("closed\n", "")
