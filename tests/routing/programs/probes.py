"""What the tests' short programs share. They run under `run --route`, with only the standard library."""

import ctypes
import errno
import os  # noqa: F401
import select  # noqa: F401
import signal  # noqa: F401
import socket
import struct
import time  # noqa: F401

libc = ctypes.CDLL(None, use_errno=True)


def udp(family=socket.AF_INET):
    return socket.socket(family, socket.SOCK_DGRAM)


def ask(sock):
    """Which side and address the web server on a connected socket says that it has."""
    sock.sendall(b"GET / HTTP/1.0\r\n\r\n")
    return b"".join(iter(lambda: sock.recv(1000), b"")).decode().rpartition("\n")[2]


def where(host, port=80):
    with socket.create_connection((host, port)) as sock:
        return ask(sock)


def outcome(function, *arguments):
    """What a call returns, or the name of its error."""
    try:
        return function(*arguments)
    except socket.gaierror:
        return "no such name"
    except OSError as error:
        return errno.errorcode.get(error.errno, "timeout")


def c_call(name, *arguments):
    result = getattr(libc, name)(*arguments)
    return result if result >= 0 else errno.errorcode[ctypes.get_errno()]


def sockaddr(host, port, family=socket.AF_INET):
    return struct.pack("=H", family) + port.to_bytes(2) + socket.inet_aton(host) + bytes(8)


def query(name):
    """A DNS query for a name's IPv4 address."""
    labels = b"".join(bytes([len(label)]) + label.encode() for label in name.split("."))
    return b"id\1\0\0\1\0\0\0\0\0\0" + labels + b"\0\0\1\0\1"


class Messages:
    """An array of `struct mmsghdr`, from pairs of an address and data."""

    def __init__(self, *pairs):
        self.buffers = [[ctypes.create_string_buffer(part, len(part)) for part in pair] for pair in pairs]
        self.pieces = [(ctypes.c_size_t * 2)(ctypes.addressof(data), len(data)) for _, data in self.buffers]
        headers = [
            struct.pack("PIPNPNi4xI4x", ctypes.addressof(address), len(address), ctypes.addressof(piece), 1, 0, 0, 0, 0)
            for (address, _), piece in zip(self.buffers, self.pieces, strict=True)
        ]
        self.array = ctypes.create_string_buffer(b"".join(headers))

    def size(self, index):
        return struct.unpack_from("I", self.array, 64 * index + 56)[0]
