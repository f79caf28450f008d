"""A long path: two network namespaces, and a process that carries each IP packet between them after a delay.

TCP runs from end to end, so its slow start and its buffers count as they do on a real path. It needs root.
"""

import contextlib
import ctypes
import fcntl
import os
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


def carrier_command(near, far, round_trip):
    """It must be given both devices."""
    return [sys.executable, "-m", "tests.bench.long_path", str(near.device), str(far.device), str(round_trip / 2)]


def carry(one, other, delay):
    on_the_way = deque()
    with selectors.SelectSelector() as selector:  # The others round their timeouts up to a millisecond.
        selector.register(one, selectors.EVENT_READ, other)
        selector.register(other, selectors.EVENT_READ, one)
        while True:
            for key, _ in selector.select(on_the_way[0][0] - time.monotonic() if on_the_way else None):
                due = time.monotonic() + delay
                with contextlib.suppress(BlockingIOError):
                    for _ in range(32):
                        on_the_way.append((due, key.data, os.read(key.fd, 66_000)))
            while on_the_way and on_the_way[0][0] <= time.monotonic():
                _, device, packet = on_the_way.popleft()
                os.write(device, packet)


if __name__ == "__main__":
    carry(int(sys.argv[1]), int(sys.argv[2]), float(sys.argv[3]))
