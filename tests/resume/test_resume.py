"""Connections that outlive their link, against real sshd."""

import asyncio
import contextlib
import hashlib
import os
import random
import shutil
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import anyio
import pytest

import tunnelkit
from tests.lab.keys import fingerprint
from tests.lab.processes import open_files
from tests.lab.target import dial, endless, exchange, is_reset, read_all, reset
from tests.lab.waiting import PATIENCE, eventually, free_port, until
from tunnelkit.resume.protocol.frames import HEADER, OPEN

MIB = 1 << 20


@pytest.fixture
def server(make_sshd):
    """A server of the test's own, so that its far ends are too."""
    return make_sshd()


@pytest.fixture
def link(server, make_link):
    return make_link(server)


@pytest.fixture
def resuming(server, link, stack):
    def start(*targets, **settings):
        tunnel = stack.enter_context(tunnelkit.open(link.address, *targets, resume=True, **server.settings | settings))
        until(lambda: len(tunnel.status().links) == settings.get("links", 1))
        return tunnel

    return start


@pytest.fixture
def witness(make_target):
    """An echo that notes how each connection ended."""

    async def serve(reader, writer):
        try:
            while data := await reader.read(65536):
                writer.write(data)
            target.endings.append("clean")
        except ConnectionResetError:
            target.endings.append("reset")

    target = make_target(serve)
    target.endings = []
    return target


def echoes(sock, byte=b"a"):
    sock.sendall(byte)
    return sock.recv(1) == byte


def folder_of(far_end):
    inodes = {name.removeprefix("socket:[").removesuffix("]") for name in open_files(far_end)}
    rows = [line.split() for line in Path("/proc/net/unix").read_text().splitlines()]
    return next(Path(row[7]).parent for row in rows if row[6] in inodes and len(row) > 7)


@pytest.mark.no_cover
@pytest.mark.parametrize("links", [1, 4])
def test_a_transfer_both_ways_comes_through_cuts_a_freeze_and_a_restart(resuming, server, link, echo, links):
    tunnel = resuming(echo.address, links=links, keepalive=1000)
    faults = [link.cut, lambda: link.freeze(only_open=True), link.abandon, server.restart, link.cut]
    data = random.Random(1).randbytes(8 * MIB * (len(faults) + 1))
    first, *later = (data[start : start + 8 * MIB] for start in range(0, len(data), 8 * MIB))
    received = hashlib.sha256()

    with dial(tunnel.port) as sock, ThreadPoolExecutor(1) as uploader, sock.makefile("rb") as reader:
        uploader.submit(sock.sendall, first)
        received.update(reader.read(MIB))
        for fault, piece in zip(faults, later, strict=True):  # Each comes while one piece is on its way.
            fault()
            uploader.submit(sock.sendall, piece)
            received.update(reader.read(len(piece)))
        uploader.submit(sock.shutdown, socket.SHUT_WR)
        received.update(reader.read())
    assert received.digest() == hashlib.sha256(data).digest()
    status = tunnel.status()
    assert (echo.total, status.errors, status.bytes_received) == (1, {}, len(data)) and status.resumed >= 3


def test_one_stream_is_spread_over_all_links_and_a_stalled_one_costs_only_a_resend(resuming, link, make_target):
    tunnel = resuming(make_target(endless).address, links=4, keepalive=1000)
    with dial(tunnel.port) as sock, sock.makefile("rb") as reader:
        until(lambda: reader.read(MIB) and sum(end.carried > 4 * MIB for end in list(link.ends)) == 4)
        link.freeze_oldest()
        assert len(reader.read(64 * MIB)) == 64 * MIB
        assert until(lambda: tunnel.status().resumed) == 1
        until(lambda: [each.state for each in tunnel.status().links].count("up") == 4)


def test_a_half_closed_connection_and_a_socks_client_carry_on(resuming, link, make_target):
    may_reply = threading.Event()

    async def reply_later(reader, writer):
        request = await reader.read()
        await eventually(may_reply.is_set)
        writer.write(request)

    target = make_target(reply_later)
    tunnel = resuming(socks=0)
    with dial(tunnel.port) as sock:
        sock.sendall(b"\4\1" + target.port.to_bytes(2) + b"\0\0\0\1\0localhost\0")
        assert sock.recv(8)[1] == 90
        sock.sendall(b"ping")
        sock.shutdown(socket.SHUT_WR)
        link.take_down()
        may_reply.set()
        link.restore()
        assert read_all(sock) == b"ping"
    assert exchange(tunnel.port, b"\4\1" + free_port().to_bytes(2) + b"\x7f\0\0\1\0")[1] == 91


def test_a_reset_crosses_in_both_directions_also_during_an_outage(resuming, link, witness, make_target):
    async def crash(reader, writer):
        await reader.read(1)
        writer.write(b"half")
        reset(writer.get_extra_info("socket").dup())  # This sets the option, and the abort then closes.
        writer.transport.abort()

    tunnel = resuming(f"a={witness.address}", f"b={make_target(crash).address}")
    client = dial(tunnel["a"].port)
    assert echoes(client)
    link.take_down()
    reset(client)
    link.restore()
    assert until(lambda: witness.endings) == ["reset"]
    with dial(tunnel["b"].port) as sock:
        sock.sendall(b"!")
        assert sock.recv(4) == b"half"
        with pytest.raises(ConnectionResetError):
            sock.recv(1)
    assert tunnel.status().errors == {"target_reset": 1}


async def test_a_stream_pauses_and_tells_of_refusals_and_resets(server, link, echo, home, make_target):
    async with tunnelkit.open(link.address, resume=True, **server.settings) as tunnel:
        for target in (f"127.0.0.1:{free_port()}", f"{home}/missing"):
            with pytest.raises(tunnelkit.TargetError, match=r"refused the connection|No such file"):
                await tunnel.connect(target)
        async with await tunnel.connect(make_target(path=home / "echo").address) as stream:
            link.cut()
            await stream.send(b"a")
            assert await stream.receive() == b"a"
            os.kill(server.far_ends[0], signal.SIGKILL)
            with pytest.raises(tunnelkit.GatewayError, match="is gone") as caught:
                await stream.receive()
            assert isinstance(caught.value, anyio.BrokenResourceError)


async def test_what_a_stream_sent_before_closing_arrives_though_nobody_reads_the_reply(server, make_target):
    sizes = []

    async def count(reader, writer):
        size = 0
        while data := await reader.read(65536):
            size += len(data)
            await asyncio.sleep(0.001)
        sizes.append(size)

    async with tunnelkit.open(server.address, resume=True, **server.settings) as tunnel:
        async with await tunnel.connect(make_target(count).address) as stream:
            await stream.send(bytes(8 * MIB))
    assert await eventually(lambda: sizes) == [8 * MIB]


async def test_a_stream_that_an_exception_leaves_does_not_end_as_if_whole(server, witness):
    async with tunnelkit.open(server.address, resume=True, **server.settings) as tunnel:
        with pytest.raises(KeyError):
            async with await tunnel.connect(witness.address) as stream:
                await stream.send(b"half")
                raise KeyError
        assert await eventually(lambda: witness.endings) == ["reset"]


def test_after_resume_timeout_both_sides_are_reset_and_the_far_end_has_gone(resuming, server, link, witness):
    tunnel = resuming(witness.address, resume_timeout=1, keepalive=0)
    folder = folder_of(*server.far_ends)
    with dial(tunnel.port) as sock:
        assert echoes(sock)
        link.freeze()  # sshd's side stays open.
        with pytest.raises(ConnectionResetError):
            sock.recv(1)
    until(lambda: witness.endings == ["reset"] and not server.far_ends and not folder.exists())
    link.cut()
    link.restore()
    assert exchange(tunnel.port) == b"ping" and tunnel.status().errors == {"link_lost": 1}


def test_heartbeats_keep_an_idle_connection_beyond_resume_timeout(resuming, echo):
    tunnel = resuming(echo.address, resume_timeout=1, keepalive=0)
    with dial(tunnel.port) as sock:
        assert echoes(sock) and tunnel.remote("sleep 2.5").exit_status == 0 and echoes(sock)


@pytest.mark.parametrize("impostor", [False, True])
def test_a_far_end_that_is_killed_resets_both_sides_and_is_replaced(
    resuming, server, link, witness, make_target, impostor
):
    async def pose(reader, writer):
        writer.write(os.urandom(64))
        heard.append(await reader.read())

    tunnel, heard = resuming(witness.address), []
    (far_end,) = server.far_ends
    folder = folder_of(far_end)
    with dial(tunnel.port) as sock:
        assert echoes(sock)
        link.take_down()
        os.kill(far_end, signal.SIGKILL)
        sock.sendall(b"secret")
        if impostor:
            make_target(pose, path=folder / "socket")
        link.restore()
        with pytest.raises(ConnectionResetError):
            sock.recv(1)
    assert exchange(tunnel.port) == b"ping" and witness.endings[0] == "reset"
    assert folder.exists() == bool(heard) == impostor
    assert {len(said) for said in heard} <= {0, 40}  # only a hello, unless it was given up even before that
    shutil.rmtree(folder, ignore_errors=True)


def test_the_far_end_is_private_and_ends_with_the_tunnel(resuming, server, witness):
    tunnel = resuming(witness.address)
    folder = folder_of(*server.far_ends)
    assert folder.stat().st_mode & 0o777 == 0o700 and os.listdir(folder) == ["socket"]
    with dial(folder / "socket") as stranger, contextlib.suppress(ConnectionResetError):
        stranger.sendall(bytes(40 + 32) + HEADER.pack(OPEN, 2, 1, 0) + b"[]")
        assert len(read_all(stranger)) in (0, 64)
    assert exchange(tunnel.port) == b"ping" and witness.total == 1
    tunnel.close()
    until(lambda: not server.far_ends and not folder.exists())


def test_a_slow_target_holds_up_no_other_and_the_limits_hold_there(resuming, echo, make_target, stack):
    full = stack.enter_context(socket.create_server(("127.0.0.1", 0), backlog=0))
    stack.enter_context(dial(full.getsockname()[1]))  # From here on it answers nobody.
    tunnel = resuming(f"slow=127.0.0.1:{full.getsockname()[1]}", f"db={echo.address}", target_timeout=3)
    with dial(tunnel["slow"].port) as waiting:
        assert exchange(tunnel["db"].port) == b"ping" and tunnel.status().errors == {}
        with pytest.raises(ConnectionResetError):
            waiting.recv(1)
    assert tunnel.status().errors == {"target_timeout": 1}


async def test_the_far_end_holds_no_more_than_max_connections(server, echo):
    async with tunnelkit.open(server.address, resume=True, max_connections=2, **server.settings) as tunnel:
        first, second = [await tunnel.connect(echo.address) for _ in range(2)]
        third = asyncio.create_task(tunnel.connect(echo.address))
        for _ in range(20):
            await second.send(b"a")
            assert await second.receive() == b"a" and echo.total == 2
        await first.aclose()
        await third


def test_after_a_failover_connections_wait_for_their_own_gateway(server, link, make_sshd, echo):
    second = make_sshd()
    second.authorized_keys.write_text(server.authorized_keys.read_text())
    settings = server.settings | {"host_key": [fingerprint(each.host_key) for each in (server, second)]}
    with tunnelkit.open([link.address, second.address], echo.address, resume=True, **settings) as tunnel:
        with dial(tunnel.port) as old:
            assert echoes(old)
            link.freeze()
            assert exchange(tunnel.port) == b"ping" and len(second.far_ends) == 1
            link.cut()
            link.restore()
            assert echoes(old, b"b")
            states = {each.gateway: each.state for each in tunnel.status().links}
            assert states == {second.address: "up", link.address: "draining"}
        until(lambda: not server.far_ends and len(tunnel.status().links) == 1)
        assert (tunnel.status().failovers, tunnel.status().errors) == (1, {})


def test_on_demand_it_dials_for_an_open_connection_and_the_far_end_goes_with_the_hang_up(server, link, echo):
    settings = server.settings | {"resume": True, "on_demand": True, "idle_timeout": 0.2}
    with tunnelkit.open(link.address, echo.address, **settings) as tunnel:
        for _ in range(2):
            with dial(tunnel.port) as sock:
                assert echoes(sock)
                link.cut()
                assert echoes(sock, b"b")
            until(lambda: tunnel.status().state == "idle" and not server.far_ends)


def test_a_tunnel_that_fails_resets_its_connections_at_once(resuming, server, echo):
    tunnel = resuming(echo.address)
    with dial(tunnel.port) as sock:
        assert echoes(sock)
        server.host_key = server.key
        server.restart()
        with pytest.raises(ConnectionResetError):
            sock.recv(1)
    assert tunnel.status().state == "failed" and is_reset(tunnel.port)


def test_a_client_that_is_stuck_sending_hears_of_the_targets_reset(resuming, echo):
    tunnel = resuming(echo.address)
    with dial(tunnel.port) as sock:
        sock.settimeout(0.5)
        with pytest.raises(TimeoutError):
            while True:
                sock.send(bytes(MIB))
        echo.run(echo.stop())
        sock.settimeout(PATIENCE)
        with pytest.raises((ConnectionResetError, BrokenPipeError)):
            sock.sendall(bytes(64 * MIB))
            read_all(sock)


async def test_closing_during_an_outage_raises_for_what_was_not_delivered(server, link, echo):
    async with tunnelkit.open(link.address, echo.address, resume=True, drain=0, **server.settings) as tunnel:
        with dial(tunnel.port) as sock:
            assert await asyncio.to_thread(echoes, sock)
            link.take_down()
            await eventually(lambda: not tunnel.status().ready)
            before = tunnel.status().bytes_sent
            sock.sendall(b"last words")
            await eventually(lambda: tunnel.status().bytes_sent > before)
        with pytest.raises(tunnelkit.UndeliveredError, match="the link is down"):
            await tunnel.aclose()


def test_a_gateway_that_is_out_is_not_dialled_for_its_connections(server, make_sshd, echo, caplog):
    second = make_sshd()
    second.authorized_keys.write_text(server.authorized_keys.read_text())
    settings = server.settings | {"host_key": [fingerprint(each.host_key) for each in (server, second)]}
    settings |= {"resume": True, "resume_timeout": 2}
    with tunnelkit.open([server.address, second.address], echo.address, **settings) as tunnel, dial(tunnel.port) as old:
        assert echoes(old)
        server.host_key = server.key
        server.restart()
        until(lambda: tunnel.status().failovers and "cannot be resumed" in caplog.text)
        dials = server.count("Connection from")
        with pytest.raises(ConnectionResetError):
            old.recv(1)
        assert server.count("Connection from") == dials and exchange(tunnel.port) == b"ping"
