"""The seccomp filter, run by an interpreter, so that arm64's is tested on any machine."""

import errno
import re
import struct
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.lab.programs import missing
from tunnelkit.run.routing.call_filter import ABIS, ALLOW, ASK, FAIL, build_filter

HEADERS = {
    "x86_64": ("x86_64-linux-gnu/include/asm/unistd_64.h", "x86_64-linux-gnu/include/asm/unistd_32.h"),
    "aarch64": ("aarch64-linux-gnu/include/asm-generic/unistd.h", "arm-linux-gnueabihf/include/asm/unistd-eabi.h"),
}
ARGUMENTS = st.lists(st.sampled_from([0, 1, 4, 9, 13, 20, 21, 1 << 32, (1 << 32) + 4]), min_size=6, max_size=6)


def interpret(program, architecture, number, arguments):
    data = struct.pack("<II8x6Q", number, architecture, *arguments)
    steps = list(struct.iter_unpack("<HBBI", program))
    position = loaded = 0
    while True:
        operation, if_true, if_false, value = steps[position]
        position += 1
        if operation == 0x06:
            return value
        if operation == 0x20:
            (loaded,) = struct.unpack_from("<I", data, value)
        else:
            position += if_true if {0x15: loaded == value, 0x35: loaded >= value}[operation] else if_false


def expected(name, arguments, answers_names, swaps_sockets):
    integers = [each & 0xFFFFFFFF for each in arguments]
    if name.startswith("io_uring"):
        return FAIL | errno.ENOSYS
    is_asked = (
        name in ("connect", "sendmsg", "sendmmsg")
        or re.fullmatch("set.*[ug]id", name)
        or (name == "sendto" and integers[5])
        or (name == "prctl" and integers[0] == 4)
        or (answers_names and (name in ("recvmsg", "recvmmsg") or (name == "recvfrom" and arguments[4])))
        or (swaps_sockets and name.startswith("epoll_create"))
        or (swaps_sockets and name == "setsockopt" and integers[1] == 1 and integers[2] in (7, 8, 9, 13, 20, 21))
    )
    return ASK if is_asked else ALLOW


@pytest.mark.parametrize("abi", ABIS.values(), ids=ABIS)
@settings(max_examples=60)
@given(ARGUMENTS, st.booleans(), st.booleans(), st.integers(0, 600))
def test_every_call_gets_its_verdict(abi, arguments, answers_names, swaps_sockets, any_number):
    program = build_filter(abi, answers_names=answers_names, swaps_sockets=swaps_sockets)
    names = {number: name for name, number in abi.numbers.items()}
    for number in [*names, *abi.network_calls_32.values(), any_number]:
        verdict = expected(names.get(number, ""), arguments, answers_names, swaps_sockets)
        assert interpret(program, abi.architecture, number, arguments) == verdict
        verdict = FAIL | errno.EACCES if number in abi.network_calls_32.values() else ALLOW
        assert interpret(program, abi.architecture_32, number, arguments) == verdict
        assert interpret(program, abi.architecture, number | 0x40000000, arguments) == FAIL | errno.ENOSYS
        assert interpret(program, 0x12345, number, arguments) == FAIL | errno.ENOSYS


@pytest.mark.parametrize("machine", ABIS)
def test_the_numbers_are_those_of_the_kernels_headers(machine):
    abi = ABIS[machine]
    for header, ours in zip(HEADERS[machine], (abi.numbers, abi.network_calls_32), strict=True):
        path = Path("/usr", header)
        if not path.exists():
            missing(path, "Debian's linux-libc-dev-amd64-cross, -arm64-cross and -armhf-cross")
        defined = re.findall(r"#define __NR_(\w+) (?:\(__NR_SYSCALL_BASE \+ )?(\d+)", path.read_text())
        assert ours.items() <= {(name, int(number)) for name, number in defined}
