"""The test gateway carries connections as sshd does. Each story is told to both."""

import os
import socket
import stat
import subprocess
import sys
import threading

import pytest

import tunnelkit
from tests.lab.target import dial, endless, exchange, is_reset, read_all
from tests.lab.waiting import PATIENCE, free_port, until
from tests.ssh.test_servers import AS_STRANGER, need_namespaces
from tunnelkit import testing

BULK = os.urandom(1 << 20) * 12


@pytest.fixture(params=["sshd", "test gateway"])
def server(request, stack):
    return request.getfixturevalue("sshd") if request.param == "sshd" else stack.enter_context(testing.Gateway())


@pytest.fixture(params=["local", "reverse"])
def reach(request, server, stack):
    """Return the address of a forward to a target."""

    def forward(target):
        forwards = ([target.address], {}) if request.param == "local" else ([], {"reverse": target.address})
        tunnel = stack.enter_context(tunnelkit.open(server.address, *forwards[0], **forwards[1], **server.settings))
        return tunnel.status().forwards[0].address

    return forward


@pytest.mark.parametrize("greeting", [b"220 ready\r\n", b""])
def test_a_target_that_speaks_first_and_hangs_up(reach, make_target, greeting):
    async def greet(reader, writer):
        writer.write(greeting)

    address = reach(make_target(greet))
    for _ in range(30):
        with dial(address) as client:
            assert read_all(client) == greeting


def test_each_direction_ends_by_itself(reach, make_target):
    async def answer_at_the_end(reader, writer):
        writer.write(await reader.read())

    assert exchange(reach(make_target(answer_at_the_end)), BULK) == BULK


def test_a_target_that_half_closes_still_gets_the_upload(reach, make_target):
    received = []

    async def listen_only(reader, writer):
        writer.write_eof()
        received.append(await reader.read())

    assert exchange(reach(make_target(listen_only)), BULK) == b""
    until(lambda: received)
    assert received == [BULK]


def test_a_client_that_leaves_frees_its_target(reach, make_target):
    target = make_target(endless)
    with dial(reach(target)) as client:
        assert client.recv(1)
    until(lambda: not target.open)


def test_the_reply_of_a_target_that_refuses_an_upload(server, stack, home):
    listener = stack.enter_context(socket.create_server(str(home / "s"), family=socket.AF_UNIX))
    tunnel = stack.enter_context(tunnelkit.open(server.address, str(home / "s"), **server.settings))
    with dial(tunnel.port) as client, listener.accept()[0] as target:
        target.shutdown(socket.SHUT_RD)
        client.sendall(b"too large")
        until(lambda: tunnel.status().bytes_sent)
        with dial(tunnel.port):  # The gateway takes this client after the write that fails.
            listener.accept()[0].close()
        target.sendall(b"413")
        assert client.recv(3) == b"413"


def test_reverse_forwards_listen_on_loopback_and_on_private_sockets(server, echo, home):
    port = free_port()
    reverse = [f"0.0.0.0:{port}:{echo.address}", f"{home}/s:{echo.address}"]
    with tunnelkit.open(server.address, f"127.0.0.1:{free_port()}", reverse=reverse, **server.settings) as tunnel:
        assert exchange(port) == exchange(home / "s") == b"ping"
        assert stat.S_IMODE((home / "s").stat().st_mode) == 0o600
        with pytest.raises(ConnectionRefusedError):
            dial(f"127.0.0.2:{port}")
        for taken in reverse:
            with pytest.raises(tunnelkit.ListenError):
                tunnelkit.start(server.address, reverse=taken, **server.settings)
        assert is_reset(tunnel.status().forwards[0].port)


@pytest.mark.parametrize("is_read_in_time", [True, False])
def test_what_the_test_gateway_has_taken_is_delivered_or_reset(stack, home, monkeypatch, is_read_in_time):
    monkeypatch.setattr(testing, "_DELIVERY_TIMEOUT", PATIENCE if is_read_in_time else 0)
    listener = stack.enter_context(socket.socket())
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    listener.bind(("127.0.0.1", 0))
    listener.listen()
    connect = testing.connect_here

    async def with_a_small_buffer(*arguments):
        sock = await connect(*arguments)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 65536)
        return sock

    monkeypatch.setattr(testing, "connect_here", with_a_small_buffer)
    upload, received = BULK[: 1 << 20], []
    with testing.Gateway() as gateway:
        with tunnelkit.open(gateway.address, f"127.0.0.1:{listener.getsockname()[1]}", **gateway.settings) as tunnel:
            with dial(tunnel.port) as client:
                target = stack.enter_context(listener.accept()[0])
                target.shutdown(socket.SHUT_WR)
                client.sendall(upload)
            until(lambda: tunnel.status().bytes_sent == len(upload))
        if is_read_in_time:
            reader = threading.Thread(target=lambda: received.append(read_all(target)))
            reader.start()
    if is_read_in_time:
        reader.join()
        assert received == [upload]
    else:
        with pytest.raises(ConnectionResetError):
            read_all(target)


def test_the_test_gateway_needs_no_account_and_no_home():
    need_namespaces()
    code = """
import os, tunnelkit.testing
before = dict(os.environ)
with tunnelkit.testing.Gateway() as gateway, tunnelkit.open(gateway.address, **gateway.settings) as tunnel:
    assert tunnel.status().ready
assert dict(os.environ) == before
"""
    command = [*AS_STRANGER, sys.executable, "-c", code]
    done = subprocess.run(command, env={"PATH": os.environ["PATH"]}, capture_output=True, text=True, timeout=PATIENCE)
    assert (done.returncode, done.stderr) == (0, "")
