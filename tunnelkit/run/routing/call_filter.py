"""The seccomp filter: which system calls the supervisor is asked about, and which always fail. It does no I/O.

A filter is a program in classic BPF. It sees a call's number and its six arguments as plain integers, and cannot follow
a pointer. So it must pass on every call that may hold an address, and the supervisor looks at the address itself.
"""

import errno
import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

ALLOW = 0x7FFF0000
ASK = 0x7FC00000
FAIL = 0x00050000
"""The call fails with the errno that is added to this value."""

CREDENTIAL_CALLS = ("setuid", "setgid", "setreuid", "setregid", "setresuid", "setresgid", "setfsuid", "setfsgid")
KEPT_OPTIONS = (7, 8, 9, 13, 20, 21)
"""The options that a replaced socket keeps: SO_SNDBUF, SO_RCVBUF, SO_KEEPALIVE, SO_LINGER and the two timeouts."""

_SOL_SOCKET = 1
_PR_SET_DUMPABLE = 4
_X32_CALLS = 0x40000000
"""Calls of the x32 ABI have x86-64's architecture, and numbers from here on."""

# The instructions that are used, and the offsets of what they load from the kernel's `struct seccomp_data`.
_LOAD, _JUMP_IF_EQUAL, _JUMP_IF_AT_LEAST, _RETURN = 0x20, 0x15, 0x35, 0x06
_NUMBER, _ARCHITECTURE, _ARGUMENTS = 0, 4, 16


@dataclass(frozen=True)
class Abi:
    """How one kind of processor numbers its system calls. The numbers are from the kernel's headers."""

    architecture: int
    numbers: Mapping[str, int]
    architecture_32: int
    """The 32-bit ABI that the same processor can run."""
    network_calls_32: Mapping[str, int]
    """The calls with which a 32-bit program could reach an address. They fail, as their structures are not read."""


_IO_URING = {"io_uring_setup": 425, "io_uring_enter": 426}

# fmt: off
ABIS = {
    "x86_64": Abi(
        0xC000003E,
        {
            "connect": 42, "sendto": 44, "recvfrom": 45, "sendmsg": 46, "recvmsg": 47, "setsockopt": 54,
            "setuid": 105, "setgid": 106, "setreuid": 113, "setregid": 114, "setresuid": 117, "setresgid": 119,
            "setfsuid": 122, "setfsgid": 123, "prctl": 157, "epoll_create": 213, "epoll_create1": 291,
            "recvmmsg": 299, "sendmmsg": 307, "seccomp": 317, **_IO_URING,
        },
        0x40000003,
        {"socketcall": 102, "sendmmsg": 345, "socket": 359, "connect": 362, "sendto": 369, "sendmsg": 370, **_IO_URING},
    ),
    "aarch64": Abi(
        0xC00000B7,
        {
            "epoll_create1": 20, "setregid": 143, "setgid": 144, "setreuid": 145, "setuid": 146, "setresuid": 147,
            "setresgid": 149, "setfsuid": 151, "setfsgid": 152, "prctl": 167, "connect": 203, "sendto": 206,
            "recvfrom": 207, "setsockopt": 208, "sendmsg": 211, "recvmsg": 212, "recvmmsg": 243, "sendmmsg": 269,
            "seccomp": 277, **_IO_URING,
        },
        0x40000028,
        {"socket": 281, "connect": 283, "sendto": 290, "sendmsg": 296, "sendmmsg": 374, **_IO_URING},
    ),
}
"""By the machine's name in `uname`."""
# fmt: on


class Condition(NamedTuple):
    """A test of one 32-bit word of a call's description."""

    offset: int
    value: int
    is_equal: bool = True


def build_filter(abi: Abi, *, answers_names: bool, swaps_sockets: bool) -> bytes:
    """Return the filter, as an array of `struct sock_filter`.

    Receiving calls are asked about only if the supervisor `answers_names`, as it then has to give its replies the
    source that a resolver expects. If it `swaps_sockets`, it must also see what is done to a socket before that.
    """
    asked: list[tuple[str, *tuple[Condition, ...]]] = [
        ("connect",),
        ("sendto", _argument(5, 0, is_equal=False)),  # `send` is this call with no address, whose length is 0.
        ("sendmsg",),
        ("sendmmsg",),
        # After these calls the supervisor may not open the caller's memory, so it does that before.
        ("prctl", _argument(0, _PR_SET_DUMPABLE)),
        *((name,) for name in CREDENTIAL_CALLS),
    ]
    if answers_names:
        asked += [("recvmsg",), ("recvmmsg",)]
        asked += [("recvfrom", _argument(4, 0, is_equal=False, word=word)) for word in (0, 1)]  # `recv` gives NULL.
    if swaps_sockets:
        asked += [(name,) for name in ("epoll_create", "epoll_create1") if name in abi.numbers]
        asked += [("setsockopt", _argument(1, _SOL_SOCKET), _argument(2, option)) for option in KEPT_OPTIONS]

    is_native = Condition(_ARCHITECTURE, abi.architecture)
    is_32_bit = Condition(_ARCHITECTURE, abi.architecture_32)
    program = [_rule(FAIL | errno.EACCES, [is_32_bit, Condition(_NUMBER, n)]) for n in abi.network_calls_32.values()]
    program += [_rule(ALLOW, [is_32_bit]), _rule(FAIL | errno.ENOSYS, [is_native._replace(is_equal=False)])]
    program += [_step(_LOAD, _NUMBER), _step(_JUMP_IF_AT_LEAST, _X32_CALLS, 0, 1), _step(_RETURN, FAIL | errno.ENOSYS)]
    # io_uring connects without a system call. Programs take ENOSYS for an old kernel, and use the ordinary calls.
    program += [_rule(FAIL | errno.ENOSYS, [Condition(_NUMBER, number)]) for number in _IO_URING.values()]
    program += [_rule(ASK, [Condition(_NUMBER, abi.numbers[name]), *conditions]) for name, *conditions in asked]
    return b"".join([*program, _step(_RETURN, ALLOW)])


def _argument(index: int, value: int, is_equal: bool = True, word: int = 0) -> Condition:
    """Compare the low word of a 64-bit argument, which is all of an `int`, or with `word=1` the high one."""
    return Condition(_ARGUMENTS + 8 * index + 4 * word, value, is_equal)


def _rule(verdict: int, conditions: Sequence[Condition]) -> bytes:
    """Return instructions that give the verdict if all conditions hold, and otherwise go on to what follows them."""
    code = _step(_RETURN, verdict)
    for offset, value, is_equal in reversed(conditions):
        rest = len(code) // 8
        code = _step(_LOAD, offset) + _step(_JUMP_IF_EQUAL, value, *((0, rest) if is_equal else (rest, 0))) + code
    return code


def _step(operation: int, value: int, skip_if_true: int = 0, skip_if_false: int = 0) -> bytes:
    return struct.pack("<HBBI", operation, skip_if_true, skip_if_false, value)
