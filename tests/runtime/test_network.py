"""Connecting, on both kinds of loop."""

import asyncio
import socket
import subprocess
import sys

import pytest

import tunnelkit
from tests.lab.programs import ROOT, need
from tests.lab.target import dial
from tests.lab.waiting import PATIENCE, eventually, free_port
from tunnelkit.runtime import loops, network, sockets

LINK_LOCAL = """
import asyncio, subprocess, sys, tempfile, tunnelkit
from tests.lab.sshd import Sshd
subprocess.run("ip link set lo up && ip address add fe80::1/64 dev lo nodad", shell=True, check=True)
with tempfile.TemporaryDirectory() as folder, Sshd(folder, "ListenAddress [fe80::1%lo]:22") as sshd:
    settings = sshd.settings | {"ssh_option": "HostName fe80::1%%lo", "host_key_policy": "accept-new"}
    with tunnelkit.open("box", **settings) as tunnel:
        print(tunnel.status().state)
    async def main():
        async with tunnelkit.open("box", **settings) as tunnel:
            print(tunnel.status().state)
    asyncio.run(main())
"""


@pytest.fixture
def silent_port(stack):
    """Its one place in the backlog is taken, so further packets are dropped."""
    port = stack.enter_context(socket.create_server(("127.0.0.1", 0), backlog=0)).getsockname()[1]
    stack.enter_context(dial(port))
    return port


def local(port):
    return network.Address(socket.AF_INET, ("127.0.0.1", port))


def test_an_address_that_drops_packets_does_not_hold_up_the_next(sshd, silent_port, monkeypatch):
    async def look_up(host, port, family=None):
        return [local(silent_port), local(free_port()), local(sshd.port)]

    monkeypatch.setattr(network, "look_up", look_up)
    with tunnelkit.open(
        sshd.address, connect_timeout="1h", **sshd.settings
    ) as tunnel:  # no share of this is waited out
        assert tunnel.status().ready


@pytest.mark.parametrize("run", [asyncio.run, loops.run])
def test_a_slow_address_is_not_given_up_for_a_later_one_and_a_refusal_is_the_error(run, silent_port):
    with pytest.raises(TimeoutError):
        run(asyncio.wait_for(network.connect([local(silent_port), local(free_port())]), 0.4))
    with pytest.raises(ConnectionRefusedError):
        run(network.connect([local(free_port()), network.Address(socket.AF_UNIX, "/dev/null/none")]))


def test_a_link_local_address_works_on_both_loops():
    if subprocess.run([need("unshare"), "-n", need("ip"), "-6", "address"], capture_output=True).returncode:
        pytest.skip("this takes a network namespace")
    command = ["unshare", "-n", sys.executable, "-c", LINK_LOCAL]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=PATIENCE)
    assert done.stdout == "up\nup\n", done.stderr


def test_no_socket_option_raises_once_the_loop_has_closed_the_socket(echo):
    async def main():
        transport, _ = await asyncio.get_running_loop().create_connection(asyncio.Protocol, sock=dial(echo.port))
        sock = transport.get_extra_info("socket")
        transport.abort()
        await eventually(lambda: sock.fileno() < 0)
        for set_option in (sockets.acknowledge_now, sockets.limit_unsent, sockets.reset_on_close):
            set_option(sock)
        return sockets.unsent(sock), sockets.was_reset(sock)

    assert loops.run(main()) == (0, True)
