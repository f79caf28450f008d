"""What is measured. Each function takes a running contender, with its `address`, `pid` and `started`."""

import contextlib
import itertools
import os
import selectors
import socket
import statistics
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.lab.sshd import descendants
from tests.lab.target import reset

MIB = 1 << 20
ENDLESS = 1 << 50
_BUFFER = bytearray(MIB)
_PING = bytes(64)


def ask(address, letter, size=0, more=b""):
    sock = socket.create_connection(address, 120)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    sock.settimeout(None)  # a timeout costs a poll for each call
    sock.sendall(letter + size.to_bytes(8) + more)
    return sock


def first_byte(contender):
    """Milliseconds from starting the process to the first byte of a reply."""
    while time.perf_counter() - contender.started < 60:
        with contextlib.suppress(ConnectionError), ask(contender.address, b"D", 1) as sock:
            if sock.recv(1):
                return (time.perf_counter() - contender.started) * 1000
        time.sleep(0.002)
    raise TimeoutError("the contender did not start")


def download(contender, size, receive=lambda sock: sock.recv_into(_BUFFER)):
    started, left = time.perf_counter(), size
    with ask(contender.address, b"D", size) as sock:
        while left:
            received = receive(sock)
            assert received, "the download was cut short"
            left -= received
    return size / (time.perf_counter() - started) / 1e6


def download_by_recvmsg(contender, size):
    """In pieces of 64 KiB. Under `run --route`, each call stops at the supervisor."""
    piece = [memoryview(_BUFFER)[: 1 << 16]]
    return download(contender, size, lambda sock: sock.recvmsg_into(piece)[0])


def upload(contender, size):
    started = time.perf_counter()
    with ask(contender.address, b"U", size) as sock:
        for _ in range(size // MIB):
            sock.sendall(_BUFFER)
        assert sock.recv(1) == b"."
    return size / (time.perf_counter() - started) / 1e6


def warm(contender, transfer, size):
    """After a first transfer of 128 MiB. The size is halved until it should take under 15 s."""
    rate = transfer(contender, 128 * MIB) * 1e6
    while size / rate > 15:
        size //= 2
    return transfer(contender, size)


def downloads_at_once(contender, size, count=8):
    started = time.perf_counter()
    with ThreadPoolExecutor(count) as threads:
        list(threads.map(lambda _: download(contender, size // count), range(count)))
    return size / (time.perf_counter() - started) / 1e6


def requests_in_turn(contender, count=20):
    """One after another, each on a new connection."""
    started = time.perf_counter()
    for _ in range(count):
        with ask(contender.address, b"E", more=_PING) as sock:
            assert sock.recv(64)
    return count / (time.perf_counter() - started)


def stall_at_freeze(contender, letter):
    """The longest pause, in seconds, of an endless transfer whose links all freeze for good. New ones work."""
    sock, times = ask(contender.address, letter, ENDLESS), []
    for seconds in (2, 6):
        end = time.perf_counter() + seconds
        while not times or times[-1] < end:
            sock.recv_into(_BUFFER) if letter == b"D" else sock.sendall(_BUFFER)
            times.append(time.perf_counter())
        if seconds == 2:
            contender.freeze()
    reset(sock)
    return max(later - earlier for earlier, later in itertools.pairwise(times))


def new_client_at_freeze(contender):
    """Seconds until a new client is served, after the link has frozen for good. New links work."""
    contender.freeze()
    started = time.perf_counter()
    download(contender, 1)
    return time.perf_counter() - started


def medium_replies(contender):
    return statistics.median(download(contender, MIB) for _ in range(7))


def pooled_replies(contender, count=20, size=MIB // 4):
    """The median milliseconds for a reply, on a pool of connections that are used in turn."""
    with contextlib.ExitStack() as stack:
        pool, times = [stack.enter_context(ask(contender.address, b"R", size)) for _ in range(count)], []
        for sock in 4 * pool:
            started = time.perf_counter()
            sock.sendall(b".")
            assert sock.recv_into(_BUFFER, size, socket.MSG_WAITALL) == size
            times.append(time.perf_counter() - started)
    return statistics.median(times) * 1000


def _round_trips(address, seconds):
    with ask(address, b"E", more=b".") as sock:
        sock.recv(1)
        times, end = [], time.perf_counter() + seconds
        while (started := time.perf_counter()) < end:
            sock.sendall(_PING)
            assert sock.recv(64, socket.MSG_WAITALL) == _PING
            times.append(time.perf_counter() - started)
    return times


def round_trips(contender):
    times = _round_trips(contender.address, 1)
    return len(times) / sum(times)


def message_calls(contender, count=20_000):
    """Microseconds for one `sendmsg` and one `recvmsg`, on a socket that has nothing to do with the tunnel."""
    one, other = socket.socketpair()
    with one, other:
        started = time.perf_counter()
        for _ in range(count):
            one.sendmsg([_PING])
            other.recvmsg(64)
        return (time.perf_counter() - started) / count * 1e6


def new_connections(contender):
    """Each connects, has 64 bytes echoed and closes."""
    started, done = time.perf_counter(), 0
    with selectors.DefaultSelector() as selector:
        while (going := time.perf_counter() - started < 1) or selector.get_map():
            while going and len(selector.get_map()) < 16:
                selector.register(ask(contender.address, b"E", more=_PING), selectors.EVENT_READ)
            for key, _ in selector.select():
                with key.fileobj as sock:
                    assert sock.recv(64)
                    selector.unregister(sock)
                done += going
    return done


def latency_under(contender, letter):
    """The median milliseconds of a 64-byte round trip while an endless transfer runs beside it."""
    stop = threading.Event()

    def bulk():
        sock = ask(contender.address, letter, ENDLESS)
        while not stop.is_set():
            sock.recv_into(_BUFFER) if letter == b"D" else sock.sendall(_BUFFER)
        reset(sock)

    (thread := threading.Thread(target=bulk)).start()
    time.sleep(0.7)
    times = _round_trips(contender.address, 2)
    stop.set()
    thread.join()
    return statistics.median(times) * 1000


def memory(pid, field="VmRSS"):
    return next(int(line.split()[1]) for line in Path(f"/proc/{pid}/status").read_text().splitlines() if field in line)


def cpu_seconds(pid):
    user, system = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


def stalled_readers(contender, count):
    """The most MiB more that the process and its far end held, with clients that ask for a reply and never read."""
    pids = [contender.pid, *contender.far_ends()]
    before, clients = [memory(pid) for pid in pids], [ask(contender.address, b"D", ENDLESS) for _ in range(count)]
    for client in clients:
        client.recv(1)
    workers = [contender.pid, *descendants(contender.lab.sshd.process.pid)]
    seen, deadline = [-1.0], time.monotonic() + 90
    while (busy := sum(map(cpu_seconds, workers))) - seen[max(len(seen) - 3, 0)] > 0.03 and time.monotonic() < deadline:
        seen.append(busy)  # until neither it nor sshd has anything more to do
        time.sleep(0.5)
    grown = tuple((memory(pid, "VmHWM") - start) / 1024 for pid, start in zip(pids, before, strict=True))
    for client in clients:
        reset(client)
    return grown


def idle_connections(contender, count=10_000):
    """KiB for each, and then the percentage of a core that the process uses while they sit there."""
    before, clients = memory(contender.pid), []
    while len(clients) < count:
        clients += (batch := [ask(contender.address, b"E", more=b".") for _ in range(500)])
        assert all(client.recv(1) for client in batch)
    busy = cpu_seconds(contender.pid)
    time.sleep(5)
    result = (memory(contender.pid) - before) / count, (cpu_seconds(contender.pid) - busy) / 5 * 100
    for client in clients:
        reset(client)
    return result
