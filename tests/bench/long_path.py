"""A long path: two network namespaces, and a process that carries each IP packet between them after a delay.

TCP runs from end to end, so its slow start and its buffers count as they do on a real path. It needs root.
"""

import contextlib
import ctypes
import fcntl
import os
import random
import selectors
import struct
import subprocess
import sys
import time
from collections import deque

from tests.lab.programs import need

NEAR, FAR = "10.99.0.1", "10.99.0.2"
_NEW_NETWORK = 0x40000000
_SET_INTERFACE, _SET_OFFLOAD = 0x400454CA, 0x400454D0
_TUN, _NO_PACKET_INFO, _VIRTIO_HEADER = 0x1, 0x1000, 0x4000
_LARGE_SEGMENTS = 0x3
"""Checksum and segmentation offload: the kernel hands over up to 64 KiB at once, which Python can keep up with."""
_libc = ctypes.CDLL(None, use_errno=True)


def is_possible():
    can_unshare = os.geteuid() == 0 and subprocess.run([need("unshare"), "-n", "true"]).returncode == 0
    return can_unshare and os.path.exists("/dev/net/tun")


def _check(result):
    if result:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


class Side:
    """A network namespace with a tun device, which lasts as long as this process."""

    def __init__(self, address):
        with self._returning():
            _check(_libc.unshare(_NEW_NETWORK))
            self._namespace = os.open("/proc/thread-self/ns/net", os.O_RDONLY)
            self.device = os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK)
            flags = _TUN | _NO_PACKET_INFO | _VIRTIO_HEADER
            fcntl.ioctl(self.device, _SET_INTERFACE, struct.pack("16sH", b"path", flags))
            fcntl.ioctl(self.device, _SET_OFFLOAD, _LARGE_SEGMENTS)
            for line in ("link set lo up", f"address add {address}/24 dev path", "link set path up qlen 10000"):
                subprocess.run([need("ip"), *line.split()], check=True)

    @contextlib.contextmanager
    def entered(self):
        """The sockets, threads and processes that this thread makes meanwhile are on this side."""
        with self._returning():
            _check(_libc.setns(self._namespace, _NEW_NETWORK))
            yield

    @contextlib.contextmanager
    def _returning(self):
        with open("/proc/thread-self/ns/net") as home:
            try:
                yield
            finally:
                _check(_libc.setns(home.fileno(), _NEW_NETWORK))


class LongPath:
    """The two sides and the process between them, whose delay, loss and rate can be changed at any time."""

    def __init__(self, stack, congestion):
        """`congestion` names the algorithm of TCP at both ends."""
        self.near, self.far = Side(NEAR), Side(FAR)
        for side in (self.near, self.far):
            with side.entered():
                route = f"route replace 10.99.0.0/24 dev path congctl {congestion}"
                subprocess.run([need("ip"), *route.split()], check=True)
        devices = [self.near.device, self.far.device]
        command = [sys.executable, "-m", "tests.bench.long_path", *map(str, devices)]
        carrier = subprocess.Popen(command, stdin=subprocess.PIPE, pass_fds=devices, bufsize=0)
        self._carrier = stack.enter_context(carrier)
        self.set()

    def set(self, megabits=None, round_trip=0.05, loss=0.0):
        """A path with a rate has 100 ms of queue at each end."""
        self._carrier.stdin.write(f"{round_trip / 2} {loss}\n".encode())
        for side in (self.near, self.far):
            _shape(side, [f"qdisc replace dev path root {_bucket(megabits) if megabits else 'pfifo'}"])

    def set_each(self, megabits):
        """Give each TCP connection a rate of its own. `megabits` has the rates by the near side's ports."""
        for side, field in ((self.near, "sport"), (self.far, "dport")):
            lines = ["qdisc replace dev path root pfifo", "qdisc replace dev path root handle 1: htb"]
            for number, (port, rate) in enumerate(megabits.items(), 1):
                lines += [
                    f"class add dev path parent 1: classid 1:{number} htb rate 10gbit burst 1m cburst 1m quantum 1500",
                    f"qdisc add dev path parent 1:{number} {_bucket(rate)}",
                    f"filter add dev path parent 1: u32 match ip {field} {port} 0xffff flowid 1:{number}",
                ]
            _shape(side, lines)


def _bucket(megabits):
    return f"tbf rate {megabits}mbit burst {'4k' if megabits <= 20 else '70k'} latency 100ms"


def _shape(side, lines):
    with side.entered():
        subprocess.run([need("tc"), "-batch", "-"], input="\n".join(lines) + "\n", text=True, check=True)


def carry(one, other):
    """Each line of stdin gives a new delay and a new share of packets to lose. The end of stdin ends the process."""
    on_the_way, delay, loss, dice = deque(), 0.0, 0.0, random.Random(0)
    with selectors.SelectSelector() as selector:  # The others round their timeouts up to a millisecond.
        selector.register(0, selectors.EVENT_READ)
        selector.register(one, selectors.EVENT_READ, other)
        selector.register(other, selectors.EVENT_READ, one)
        while True:
            for key, _ in selector.select(on_the_way[0][0] - time.monotonic() if on_the_way else None):
                if key.fd == 0:
                    if not (words := os.read(0, 4096).split()):
                        return
                    delay, loss = map(float, words[-2:])
                    continue
                due = time.monotonic() + delay
                with contextlib.suppress(BlockingIOError):
                    for _ in range(32):
                        packet = os.read(key.fd, 66_000)
                        if not loss or dice.random() >= loss:
                            on_the_way.append((due, key.data, packet))
            while on_the_way and on_the_way[0][0] <= time.monotonic():
                _, device, packet = on_the_way.popleft()
                os.write(device, packet)


if __name__ == "__main__":
    carry(int(sys.argv[1]), int(sys.argv[2]))
