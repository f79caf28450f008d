"""However the command ends a tunnel or a forward, a finished upload is delivered, or the exit status says otherwise."""

import contextlib
import json
import signal
import subprocess
import sys
import time

import pytest

from tests.lab.command import TUNNELKIT, Running, tunnelkit
from tests.lab.sink import Sink
from tests.lab.target import dial, exchange, reset
from tests.lab.waiting import until
from tunnelkit.relay.stdio import QUIET_STDIN

MIB = 1 << 20
UPLOAD = """
import os, socket, sys, time
port, size, *signs = sys.argv[1:]
for sign in signs:
    open(sign + ".asked", "w").close()
    while not os.path.exists(sign):
        time.sleep(0.01)
with socket.create_connection(("127.0.0.1", int(port))) as sock:
    sock.sendall(bytes(int(size)))
"""

both_ways = pytest.mark.parametrize("resume", [False, True], ids=["plain", "resume"])


@pytest.fixture
def sink(stack):
    return stack.enter_context(Sink())


@pytest.fixture
def start(write_file, stack, echo):
    """Run the entry `t`, whose forward `sink` leads to the target. Returns the process and that forward's port."""

    def start(target, **settings):
        write_file(t={"targets": [f"sink={target.address}", f"echo={echo.address}"], **settings})
        process = stack.enter_context(Running("up", "t", "--json"))
        return process, process.ready()["forwards"][0]["port"]

    return start


def upload(port, size=MIB):
    with dial(port) as sock:
        sock.sendall(bytes(size))


def uploading(size, *signs):
    return ["--", sys.executable, "-c", UPLOAD, "{sink.port}", size, *signs]


def end(how, process, write_file, echo, **settings):
    """End the forward `sink`. Returns the exit status that the user sees, and what was said."""
    if how.startswith("SIG"):
        process.send_signal(signal.Signals[how])
        return process.wait(), process.log
    if how == "reload":
        write_file(t={"targets": [f"echo={echo.address}"], **settings})
    done = tunnelkit(how, *{"remove": ["t", "sink"], "down": []}.get(how, ["t"]))
    return done.returncode, done.stderr


@both_ways
@pytest.mark.parametrize("how", ["close", "remove", "reload", "SIGINT"])
def test_a_finished_upload_reaches_a_slow_target(start, sink, write_file, echo, how, resume):
    sink.rate = MIB // 3
    process, port = start(sink, resume=resume)
    upload(port)
    status, said = end(how, process, write_file, echo, resume=resume)
    assert status == (130 if how == "SIGINT" else 0) and "not delivered" not in said
    assert until(lambda: sink.uploads) == [(MIB, "eof")]


@both_ways
def test_the_upload_of_a_command_that_has_exited_reaches_a_slow_target(sshd, sink, resume):
    done = tunnelkit("run", sshd.address, f"sink={sink.address}", *sshd.flags, *["--resume"] * resume, *uploading(MIB))
    assert done.returncode == 0, done.stderr
    assert until(lambda: sink.uploads) == [(MIB, "eof")]


@both_ways
@pytest.mark.parametrize("kind", ["reverse", "socket", "proxy"])
def test_every_kind_of_forward_delivers_before_it_closes(sshd, sink, home, kind, resume):
    flags = {"reverse": ["-R", f"0:{sink.address}"], "socket": [f"{home}/in:{sink.address}"], "proxy": ["-D", 0]}[kind]
    with Running("open", sshd.address, *flags, *sshd.flags, *["--resume"] * resume, "--name", "t", "--json") as process:
        with dial(process.ready()["forwards"][0]["address"]) as sock:
            if kind == "proxy":
                sock.sendall(f"CONNECT {sink.address} HTTP/1.1\r\nHost: {sink.address}\r\n\r\n".encode())
                assert b" 200 " in sock.recv(1000)
            sock.sendall(bytes(2 * MIB))
        assert tunnelkit("close", "t").returncode == 0
    assert until(lambda: sink.uploads) == [(2 * MIB, "eof")]


@both_ways
def test_an_idle_hang_up_leaves_an_upload_whole(start, sink, resume):
    _, port = start(sink, resume=resume, on_demand=True, idle_timeout=0.2)
    upload(port)
    assert until(lambda: sink.uploads) == [(MIB, "eof")]


@both_ways
def test_connect_waits_out_a_pause_in_an_upload_to_a_half_closed_target(sshd, stack, resume):
    sink = stack.enter_context(Sink(half_close=True))
    connect = [TUNNELKIT, "connect", sshd.address, sink.address, *sshd.flags, *["--resume"] * resume]
    with subprocess.Popen(connect, bufsize=0, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdin.write(b"first")
        assert process.stdout.read() == b""
        time.sleep(1.5 * QUIET_STDIN)
        process.stdin.write(b"last")
    assert process.returncode == 0 and until(lambda: sink.uploads) == [(9, "eof")]


def test_resume_timeout_does_not_cut_a_half_closed_target_that_reads_on(start, stack):
    sink = stack.enter_context(Sink(MIB // 4, half_close=True))
    _, port = start(sink, resume=True, resume_timeout=1)
    upload(port)
    assert until(lambda: sink.uploads) == [(MIB, "eof")]


def test_the_far_end_stays_until_its_target_has_read_everything(make_sshd, sink):
    server = make_sshd()
    sink.reading.clear()
    done = tunnelkit("run", server.address, f"sink={sink.address}", *server.flags, "--resume", *uploading(MIB // 4))
    assert done.returncode == 0 and server.far_ends
    sink.reading.set()
    assert until(lambda: sink.uploads) == [(MIB // 4, "eof")]
    until(lambda: not server.far_ends)


def test_with_resume_the_target_of_a_client_that_is_still_sending_is_reset(start, sink):
    process, port = start(sink, resume=True)
    with dial(port) as sock:
        sock.sendall(bytes(1000))
        until(lambda: sink.received)
        process.send_signal(signal.SIGINT)
        process.wait()
    assert until(lambda: sink.uploads) == [(1000, "reset")]


@both_ways
@pytest.mark.parametrize("how", ["close", "remove", "reload", "down", "SIGTERM"])
def test_an_upload_that_needs_longer_than_drain_is_an_error(start, sink, write_file, echo, how, resume):
    sink.reading.clear()
    process, port = start(sink, resume=resume, drain=0)
    with dial(port) as sock, contextlib.suppress(TimeoutError):
        sock.settimeout(0.5)
        sock.sendall(bytes(256 * MIB))
    status, said = end(how, process, write_file, echo, resume=resume, drain=0)
    assert status == 1 and "through sink was not delivered" in " ".join(said.split())


@both_ways
@pytest.mark.parametrize("borrowed", [False, True], ids=["own", "borrowed"])
def test_run_fails_if_the_link_dies_before_its_upload_is_delivered(
    start,
    write_file,
    link,
    sink,
    home,
    resume,
    borrowed,
):
    settings = {"gateway": link.address, "resume": resume, "drain": 0}
    start(sink, **settings) if borrowed else write_file(t={"targets": [f"sink={sink.address}"], **settings})
    with Running("run", "@t", *uploading(10_000, home / "go")) as process:
        until((home / "go.asked").exists)
        link.freeze()
        (home / "go").touch()
        assert process.wait() == 125 and "not delivered" in " ".join(process.log.split())
    assert not sink.received


@both_ways
def test_a_connection_that_failed_earlier_does_not_count(start, link, sink, resume):
    sink.reading.clear()
    _, port = start(sink, gateway=link.address, resume=resume)
    sock = dial(port)
    with contextlib.suppress(TimeoutError):
        sock.settimeout(0.5)
        sock.sendall(bytes(256 * MIB))
    link.cut()
    reset(sock)
    status = json.loads(tunnelkit("status", "t", "--json").stdout)
    assert exchange(status["forwards"][1]["port"]) == b"ping"
    assert tunnelkit("close", "t").returncode == 0
