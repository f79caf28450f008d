"""What is measured on a path that is narrow, lossy, uneven or changing. Each function takes a running contender."""

import contextlib
import socket
import statistics
import subprocess
import threading
import time

from tests.bench.work import ENDLESS, ask
from tests.lab.programs import need
from tests.lab.target import reset

_ECHO_EVERY = 0.25


class Transfers:
    """An endless download for each D of `letters`, and an upload for each U. The block fails if a link is lost."""

    def __init__(self, contender, letters):
        self._lab, self._letters, self._downloaded = contender.lab, letters, [0] * len(letters)
        self._sockets = [ask(contender.address, letter.encode(), ENDLESS) for letter in letters]
        self._threads = [threading.Thread(target=self._run, args=[number]) for number in range(len(letters))]

    def __enter__(self):
        self._logins = self._lab.sshd.count("Connection from")
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *error):
        are_running = all(thread.is_alive() for thread in self._threads)
        for sock, thread in zip(self._sockets, self._threads, strict=True):
            with contextlib.suppress(OSError):
                sock.shutdown(socket.SHUT_RDWR)
            thread.join()
            reset(sock)
        assert are_running and self._lab.sshd.count("Connection from") == self._logins, "a link was taken for dead"

    @contextlib.contextmanager
    def measured(self):
        """Set `rate` to the bytes a second that arrive during the block."""
        before, started = self._arrived(), time.perf_counter()
        yield
        self.rate = (self._arrived() - before) / (time.perf_counter() - started)

    def _arrived(self):
        with self._lab.path.far.entered(), ask((self._lab.sshd.host, self._lab.target), b"T") as sock:
            return sum(self._downloaded) + int.from_bytes(sock.recv(8, socket.MSG_WAITALL))

    def _run(self, number):
        sock, buffer = self._sockets[number], bytearray(1 << 20)
        with contextlib.suppress(OSError):
            while self._letters[number] == "U":
                sock.sendall(buffer)
            while size := sock.recv_into(buffer):
                self._downloaded[number] += size


def _echoes(sock, seconds):
    """Return the milliseconds of one byte's echo, again and again for so many seconds."""
    times, end = [], time.perf_counter() + seconds
    while (started := time.perf_counter()) < end:
        sock.sendall(b".")
        assert sock.recv(1)
        times.append((time.perf_counter() - started) * 1000)
        time.sleep(_ECHO_EVERY)
    return times


def _beside(contender, letters, first, warm_up, *phases):
    """Return the median echo during the first of the `phases`, and the transfers' KB/s over all of them.

    `first` is the shape of the path while the transfers warm up. A phase is a shape and a number of seconds.
    """
    path, echoes = contender.lab.path, []
    path.set(**first)
    with ask(contender.address, b"E") as sock, Transfers(contender, letters) as transfers:
        time.sleep(warm_up)
        with transfers.measured():
            for shape, seconds in phases:
                path.set(**shape)
                echoes.append(_echoes(sock, seconds))
    path.set()
    return statistics.median(echoes[0]), transfers.rate / 1000


def narrow(contender, letters):
    shape = {"megabits": 2}
    return _beside(contender, letters, shape, 15, (shape, 12))


def dip(contender, letters):
    """The rate falls from 20 to 2 Mbit/s for 15 s, and recovers for 10 s."""
    wide = {"megabits": 20}
    return _beside(contender, letters, wide, 5, ({"megabits": 2}, 15), (wide, 10))


def lossy(contender, letters):
    shape = {"megabits": 20, "loss": 0.01}
    return _beside(contender, letters, shape, 5, (shape, 12))


def bloated(contender, letters):
    """The round trip grows from 50 to 400 ms, as it does when other people's traffic fills a queue on the path."""
    return _beside(contender, letters, {"megabits": 10}, 5, ({"megabits": 10, "round_trip": 0.4}, 25))


def uneven(contender, letters):
    """Return the MB/s of one transfer over links of 80 Mbit/s, and of another once one of them has only 1 Mbit/s."""
    query = [need("ss"), "-Htn", "state", "established", "dport", str(contender.lab.sshd.port)]
    lines = subprocess.run(query, capture_output=True, text=True, check=True).stdout.splitlines()
    ports, rates = [line.split()[2].rpartition(":")[2] for line in lines], []
    for slowest in (80, 1):
        contender.lab.path.set_each(dict.fromkeys(ports, 80) | {ports[1]: slowest})
        with Transfers(contender, letters) as transfers, transfers.measured():
            time.sleep(10)
        rates.append(transfers.rate / 1e6)
        time.sleep(2)
    contender.lab.path.set()
    return tuple(rates)
