"""What a relay promises, for every kind of forward, against real sshd."""

import asyncio
import contextlib
import hashlib
import random
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import tunnelkit
from tests.lab.target import deaf, dial, echo, endless, exchange, read_all, reset
from tests.lab.waiting import free_port, until
from tunnelkit.relay.relay import Relay
from tunnelkit.runtime import gauge, loops, sockets

MIB = 1 << 20
OWN_LISTENER = ["tcp", "tcp-asyncio", "unix-listener", "unix-target", "socks"]
TCP_CLIENT = ["tcp", "tcp-asyncio", "unix-target", "socks"]
RESUMING = ["resume", "resume-4-links"]
EVERY = [*OWN_LISTENER, *RESUMING, "reverse"]


def kinds(names):
    return pytest.mark.parametrize("kind", names)


class Path:
    """A tunnel with one forward of some kind, and the way for a client to go through it."""

    def __init__(self, kind, tunnel, target):
        self.kind, self.tunnel, self.target = kind, tunnel, target

    def dial(self):
        sock = dial(self.tunnel.address)
        if self.kind == "socks":
            sock.sendall(b"\5\1\0\5\1\0\1\x7f\0\0\1" + self.target.port.to_bytes(2))
            reply = b""
            while len(reply) < 12 and (chunk := sock.recv(12 - len(reply))):
                reply += chunk
            if reply[:4] != b"\5\0\5\0":
                sock.close()
                raise ConnectionResetError(reply)
        return sock

    def exchange(self, data=b"ping"):
        with self.dial() as sock:
            sock.sendall(data)
            sock.shutdown(socket.SHUT_WR)
            return read_all(sock)


@pytest.fixture
def through(kind, sshd, link, make_target, stack, home, monkeypatch):
    def make(handler=echo, **settings):
        target = make_target(handler, path=home / "target.sock" if kind == "unix-target" else None)
        if kind == "tcp-asyncio":  # the loop that `async with` usually gets; tunnelkit's own are uvloop's
            monkeypatch.setattr(loops, "new_loop", asyncio.new_event_loop)
        targets = {"unix-listener": [f"{home}/in.sock:{target.address}"], "socks": [], "reverse": []}
        settings |= {"socks": {"socks": 0}, "reverse": {"reverse": f"{free_port()}:{target.address}"}}.get(kind, {})
        if kind in RESUMING:
            settings |= {"resume": True, "links": 1 if kind == "resume" else 4}
        opening = tunnelkit.open(link.address, *targets.get(kind, [target.address]), **sshd.settings, **settings)
        tunnel = stack.enter_context(opening)
        until(lambda: len(tunnel.status().links) == settings.get("links", 1))
        return Path(kind, tunnel, target)

    return make


def send_until_blocked(sock, limit=256 * MIB):
    """How much went in before the socket stayed full."""
    sent, before = 0, sock.gettimeout()
    sock.settimeout(0.5)
    with contextlib.suppress(TimeoutError):
        while sent < limit:
            sent += sock.send(bytes(MIB))
    sock.settimeout(before)
    return sent


@kinds(EVERY)
def test_the_reply_goes_on_after_the_clients_eof(through):
    async def reply_after_eof(reader, writer):
        writer.write((await reader.read()) * 100_000)

    assert through(reply_after_eof).exchange(b"0123456789") == b"0123456789" * 100_000


@kinds(["tcp", "tcp-asyncio", "resume"])
def test_a_poll_just_as_the_last_write_drains_does_not_reset_the_client(through, monkeypatch):
    async def reply_after_eof(reader, writer):
        writer.write((await reader.read()) * MIB)

    def resume_and_poll(relay, resume=Relay.resume_writing):
        resume(relay)
        relay.poll()

    monkeypatch.setattr(Relay, "resume_writing", resume_and_poll)
    monkeypatch.setattr(sockets, "unsent", lambda sock: 0)  # as when the client is quick to take it all
    monkeypatch.setattr(gauge, "FIRST_ALLOWANCE", 2 * MIB)  # The whole reply has to arrive before it is read.
    path = through(reply_after_eof)
    with path.dial() as sock:
        sock.sendall(b"x")
        sock.shutdown(socket.SHUT_WR)
        until(lambda: path.tunnel.status().bytes_received == MIB and not path.target.open)
        path.exchange(b"")  # By the end of this, word of the first one's end has come too.
        assert read_all(sock) == b"x" * MIB


@kinds(EVERY)
def test_the_upload_goes_on_after_the_targets_eof(through):
    got = []

    async def eof_first(reader, writer):
        writer.write(b"bye")
        writer.write_eof()
        got.append(await reader.read())

    path = through(eof_first)
    with path.dial() as sock:
        assert read_all(sock) == b"bye"
        sock.sendall(b"x" * 3 * MIB)
    assert until(lambda: got) == [b"x" * 3 * MIB]
    until(lambda: path.tunnel.status().connections == 0)


@pytest.mark.no_cover
@kinds(EVERY)
def test_32_mib_both_ways_with_slow_readers_and_rekeys(through, sshd):
    up, down = (random.Random(seed).randbytes(32 * MIB) for seed in (1, 2))
    digests = []

    async def both_ways(reader, writer):
        writer.write(down)
        writer.write_eof()
        digest = hashlib.sha256()
        while chunk := await reader.read(65536):
            digest.update(chunk)
            await asyncio.sleep(0.001)
        digests.append(digest.digest())

    def upload(sock):
        sock.sendall(up)
        sock.shutdown(socket.SHUT_WR)

    path = through(both_ways, ssh_option="RekeyLimit 2M")
    with path.dial() as sock, ThreadPoolExecutor() as pool:
        sending, digest, pause = pool.submit(upload, sock), hashlib.sha256(), threading.Event()
        while chunk := sock.recv(65536):
            digest.update(chunk)
            pause.wait(0.001)
        sending.result()
        assert digest.digest() == hashlib.sha256(down).digest()
        assert until(lambda: digests) == [hashlib.sha256(up).digest()]
    status = path.tunnel.status()
    assert (status.bytes_sent, status.bytes_received, status.reconnects) == (32 * MIB, 32 * MIB, 0)


@kinds(EVERY)
def test_a_client_that_resets_closes_its_channel_and_no_other(through):
    path = through(endless)
    with path.dial() as bystander:
        quitter = path.dial()
        assert quitter.recv(1) and bystander.recv(1)
        reset(quitter)
        until(lambda: path.target.open == 1 and path.tunnel.status().connections == 1)
        assert len(bystander.makefile("rb").read(16 * MIB)) == 16 * MIB


@kinds(EVERY)
def test_a_stalled_reader_pauses_its_sender_and_no_one_else(through):
    written = [0]

    async def flood_or_echo(reader, writer):
        if await reader.read(1) == b"e":
            return await echo(reader, writer)
        while True:
            writer.write(bytes(65536))
            written[0] += 65536
            await writer.drain()
            await asyncio.sleep(0)

    path = through(flood_or_echo, window_budget="8MiB")
    with path.dial() as stalled:
        stalled.sendall(b"f")
        until(lambda: written[0])
        still = 0
        while still < 20:  # until many other exchanges pass without the flood moving
            before = written[0]
            assert path.exchange(b"eping") == b"ping"
            still = still + 1 if written[0] == before else 0
            assert written[0] < 64 * MIB
        assert len(stalled.makefile("rb").read(written[0] + MIB)) > before


@kinds(EVERY)
def test_a_stalled_target_pauses_the_client(through):
    path = through(deaf, drain=0)
    with path.dial() as sock:
        assert send_until_blocked(sock) < 64 * MIB
    with pytest.raises(tunnelkit.UndeliveredError):
        path.tunnel.close()


@kinds(EVERY)
def test_a_target_that_refuses_costs_only_that_client(through, make_target, stack, kind):
    events = []
    path = through(on_event=events.append)
    path.target.run(path.target.stop())
    if kind in TCP_CLIENT + RESUMING:
        with pytest.raises(ConnectionResetError), path.dial() as sock:
            sock.recv(1)
    else:
        with contextlib.suppress(ConnectionResetError), path.dial() as sock:
            assert sock.recv(1) == b""
    assert until(lambda: path.tunnel.status().errors) == {"target_refused": 1}
    failure = until(lambda: [event for event in events if event.kind == "target_error"])[0]
    assert failure.forward in path.tunnel and path.target.address in failure.message
    path.target.run(path.target.start())
    assert path.exchange() == b"ping"


@kinds(TCP_CLIENT)
def test_a_dead_link_resets_open_clients_and_holds_new_ones(through, link):
    path = through()
    with path.dial() as old, ThreadPoolExecutor() as pool:
        old.sendall(b"a")
        assert old.recv(1) == b"a"
        link.take_down()
        with pytest.raises(ConnectionResetError):
            old.recv(1)
        held = pool.submit(path.exchange, b"held")
        until(lambda: path.tunnel.status().connections == 1)
        link.restore()
        assert held.result() == b"held"
    assert path.tunnel.status().errors == {"link_lost": 1}
    assert path.target.total == 2


@kinds(TCP_CLIENT)
def test_a_reply_that_is_waiting_for_its_reader_is_not_passed_off_as_whole(through, link):
    path = through(endless)
    with path.dial() as sock:
        until(lambda: path.tunnel.status().bytes_received > MIB // 4)
        link.cut()
        with pytest.raises(ConnectionResetError):
            read_all(sock)


@kinds(["reverse"])
def test_a_dead_link_resets_the_target_of_a_reverse_forward(through, link):
    endings = []

    async def note_ending(reader, writer):
        writer.write(await reader.read(1))
        endings.extend(await asyncio.gather(reader.read(), return_exceptions=True))

    with through(note_ending).dial() as sock:
        sock.sendall(b"a")
        assert sock.recv(1) == b"a"
        link.cut()
        assert isinstance(until(lambda: endings)[0], ConnectionResetError)


@kinds(OWN_LISTENER + RESUMING)
def test_what_was_written_just_before_leaving_arrives(through, kind):
    got = []

    async def collect(reader, writer):
        size, ending = 0, "eof"
        try:
            while data := await reader.read(MIB):
                size += len(data)
        except ConnectionResetError:
            ending = "reset"
        got.append((size, ending))

    path = through(collect)
    with path.dial() as idle, path.dial() as left_open:
        with path.dial() as sock:
            sock.sendall(bytes(3 * MIB))
        left_open.sendall(bytes(1000))
        path.tunnel.close()
        until(lambda: len(got) == 3)
        with contextlib.suppress(ConnectionResetError):
            assert idle.recv(1) == b""
    unfinished = "reset" if kind in RESUMING else "eof"  # Plain SSH cannot carry a reset.
    assert sorted(got) == [(0, unfinished), (1000, unfinished), (3 * MIB, "eof")]


@kinds(TCP_CLIENT + RESUMING)
def test_a_download_that_shutdown_cuts_is_reset(through):
    path = through(endless)
    with path.dial() as sock, ThreadPoolExecutor() as pool:
        assert sock.recv(1)
        reading = pool.submit(lambda: all(iter(lambda: sock.recv(MIB), b"")))
        path.tunnel.close()
        with pytest.raises(ConnectionResetError):
            reading.result()


@kinds(TCP_CLIENT + RESUMING)
def test_a_reset_is_noticed_while_the_client_is_not_being_read(through):
    path = through(deaf)
    blocked, half_closed = path.dial(), path.dial()
    send_until_blocked(blocked)
    half_closed.shutdown(socket.SHUT_WR)
    until(lambda: path.target.open == 2)
    reset(blocked)
    reset(half_closed)
    until(lambda: path.tunnel.status().connections == 0)


@kinds(["tcp", "tcp-asyncio"])
def test_a_flood_before_the_channel_opens_is_not_read(through, link):
    path = through()
    link.freeze()
    with path.dial() as sock:
        sent = send_until_blocked(sock)
        assert sent < 64 * MIB and path.tunnel.status().bytes_sent == 0
        link.restore()
        sock.shutdown(socket.SHUT_WR)
        assert len(read_all(sock)) == sent


@kinds(["tcp", "tcp-asyncio", *RESUMING])
def test_a_client_that_resets_while_its_channel_opens_leaves_nothing_at_the_target(through, link):
    path = through(deaf)
    path.target.handler = echo
    link.freeze()
    clients = [path.dial() for _ in range(5)]
    until(lambda: path.tunnel.status().connections == 5)
    for client in clients:
        reset(client)
    link.restore()
    assert exchange(path.tunnel.address) == b"ping"  # answered after the five opens
    until(lambda: path.target.open == 0 and path.tunnel.status().connections == 0)


@kinds(["tcp", "tcp-asyncio", *RESUMING])
def test_a_reply_survives_a_client_that_is_still_sending_to_a_closed_target(through):
    async def refuse_early(reader, writer):
        await reader.read(1)
        writer.write(b"too large")
        writer.write_eof()
        await reader.readexactly(MIB)

    path = through(refuse_early)
    with path.dial() as sock:
        with pytest.raises((BrokenPipeError, ConnectionResetError)):
            while True:
                sock.sendall(bytes(65536))
        assert sock.recv(100) == b"too large"
    until(lambda: path.tunnel.status().connections == 0)


@kinds(["tcp", "tcp-asyncio", *RESUMING])
def test_a_reply_whose_end_is_in_flight_at_shutdown_is_whole_or_reset(through, link):
    async def two_halves(reader, writer):
        writer.write(bytes(1000))
        await asyncio.to_thread(second_half.wait, 30)
        writer.write(bytes(1000))

    second_half, path = threading.Event(), through(two_halves)
    with path.dial() as sock:
        assert len(sock.recv(1000, socket.MSG_WAITALL)) == 1000
        link.delay = 0.2
        second_half.set()
        until(lambda: not path.target.open)
        path.tunnel.close()
        with contextlib.suppress(ConnectionResetError):
            assert len(read_all(sock)) == 1000
