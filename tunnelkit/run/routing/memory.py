"""The memory of a process whose call is trapped, and the C structures in it that hold addresses."""

import errno
import ipaddress
import os
import socket
import struct
from typing import NamedTuple, Self

from tunnelkit.model.routes import Address
from tunnelkit.run.routing.kernel import TrappedCall

MAX_MESSAGES = 1024
"""The kernel's own limit on the messages of one call, and on the pieces of one message."""
MAX_DATAGRAM = 65535

_MAX_ADDRESS = 128
_MESSAGE_HEADER = struct.Struct("=QI4xQQ")
"""The start of `struct msghdr`: the address, its length, the pieces and their number."""
_HEADER_STRIDE = 64
"""The size of `struct mmsghdr`, which is a `struct msghdr` and then the number of bytes sent."""
_SENT_OFFSET = 56
_LENGTH_OFFSET = 8
_PIECE = struct.Struct("=QQ")
_FORKED_WITHOUT_EXEC = 0x40


class Unreadable(Exception):
    """The kernel does not let the supervisor read this process's memory."""


class SocketAddress(NamedTuple):
    """An IPv4 or IPv6 address that a program has given to a call."""

    address: Address
    """An IPv4-mapped address is given as its IPv4 address."""
    port: int
    raw: bytes
    """The `struct sockaddr` as the program wrote it."""

    @classmethod
    def parse(cls, raw: bytes, family: int) -> Self | None:
        """Return None for another family, or for a structure so short that the kernel will refuse it."""
        port = int.from_bytes(raw[2:4])
        if family == socket.AF_INET and len(raw) >= 16:
            return cls(ipaddress.IPv4Address(raw[4:8]), port, raw[:16])
        if family == socket.AF_INET6 and len(raw) >= 24:
            address = ipaddress.IPv6Address(raw[8:24])
            return cls(address.ipv4_mapped or address, port, raw[:28])
        return None

    @property
    def host(self) -> str:
        """The address as text. A link-local one has the number of its interface."""
        zone = int.from_bytes(self.raw[24:28], "little")
        return f"{self.address}%{zone}" if zone and self.address.version == 6 else str(self.address)


def family_of(raw: bytes) -> int:
    """Return the address family of a `struct sockaddr`."""
    return int.from_bytes(raw[:2], "little")


class MessageHeader(NamedTuple):
    """A `struct msghdr` in a program's memory. Its fields are pointers into that memory, and sizes."""

    start: int
    address: int
    address_length: int
    pieces: int
    piece_count: int

    @property
    def address_length_at(self) -> int:
        """Where `address_length` is stored."""
        return self.start + _LENGTH_OFFSET

    @property
    def sent_at(self) -> int:
        """Where `sendmmsg` stores how many bytes of this message it has sent."""
        return self.start + _SENT_OFFSET


class CallerMemory:
    """The memory of one call's process, open until the `with` block ends. A bad pointer raises OSError(EFAULT)."""

    def __init__(self, call: TrappedCall, descriptor: int) -> None:
        self._call = call
        self._descriptor = descriptor

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        os.close(self._descriptor)

    def read(self, pointer: int, size: int) -> bytes:
        """Return exactly `size` bytes, having made sure that they are the caller's."""
        try:
            data = os.pread(self._descriptor, size, _untagged(pointer))
        except OSError:
            data = b""
        self._call.check_waiting()
        if len(data) < size:
            raise OSError(errno.EFAULT, "Bad address")
        return data

    def write(self, pointer: int, data: bytes) -> None:
        """Store a part of the call's result."""
        self._call.check_waiting()
        os.pwrite(self._descriptor, data, _untagged(pointer))

    def read_address(self, pointer: int, length: int) -> bytes:
        """Return a `struct sockaddr`, or nothing for a NULL pointer."""
        return self.read(pointer, min(length, _MAX_ADDRESS)) if pointer else b""

    def read_headers(self, pointer: int, count: int) -> list[MessageHeader]:
        """Return the headers in an array of `struct mmsghdr` or, with a count of 1, in a `struct msghdr`."""
        starts = range(pointer, pointer + min(count, MAX_MESSAGES) * _HEADER_STRIDE, _HEADER_STRIDE)
        return [MessageHeader(at, *_MESSAGE_HEADER.unpack(self.read(at, _MESSAGE_HEADER.size))) for at in starts]

    def read_pieces(self, header: MessageHeader) -> list[tuple[int, int]]:
        """Return the pointer and the size of each piece of a message."""
        return list(_PIECE.iter_unpack(self.read(header.pieces, min(header.piece_count, MAX_MESSAGES) * _PIECE.size)))

    def read_datagram(self, pieces: list[tuple[int, int]]) -> bytes:
        """Return these pieces as one. Raises OSError(EMSGSIZE) if no datagram can be that long."""
        if sum(size for _, size in pieces) > MAX_DATAGRAM:
            raise OSError(errno.EMSGSIZE, "Message too long")
        return b"".join(self.read(*piece) for piece in pieces)


class Memories:
    """Opens the memory of callers, through /proc/PID/mem.

    The kernel refuses that for a process that has changed its user or made itself non-dumpable, as agents do. But it
    checks only when the file is opened, so `keep` opens it just before, and owns it from then on.
    """

    def __init__(self) -> None:
        self._kept: dict[tuple[int, int, bool], int] = {}

    def open(self, call: TrappedCall) -> CallerMemory:
        """Raises Unreadable."""
        try:
            return CallerMemory(call, os.open(f"/proc/{call.thread}/mem", os.O_RDWR))
        except PermissionError:
            kept = self._kept.get(_image_of(call))
        # The file belongs to one program. After an exec it reads as empty, where address 0 would otherwise be an error.
        if kept is None or _has_ended(kept):
            raise Unreadable
        return CallerMemory(call, os.dup(kept))

    def keep(self, call: TrappedCall) -> None:
        """Hold the caller's memory open for as long as its process lives, if it can still be opened."""
        for image in [image for image in self._kept if not os.path.exists(f"/proc/{image[0]}")]:
            os.close(self._kept.pop(image))
        image = _image_of(call)
        try:
            descriptor = os.open(f"/proc/{call.thread}/mem", os.O_RDWR)
        except PermissionError:
            return
        if image in self._kept:
            os.close(self._kept[image])
        self._kept[image] = descriptor


def _image_of(call: TrappedCall) -> tuple[int, int, bool]:
    """Return what tells the caller's memory from any other: its process, when that started, and whether it has exec'd.

    The last is needed because a child of vfork uses its parent's memory until it execs.
    """
    process = call.process()
    with open(f"/proc/{process}/stat", "rb") as file:
        fields = file.read().rpartition(b")")[2].split()
    return process, int(fields[19]), not int(fields[6]) & _FORKED_WITHOUT_EXEC


def _has_ended(descriptor: int) -> bool:
    try:
        return not os.pread(descriptor, 1, 0)
    except OSError:
        return False


def _untagged(pointer: int) -> int:
    """Drop a pointer's top byte, in which a program on arm64 may keep a tag."""
    return pointer & (1 << 56) - 1
