"""confine.py HOW COMMAND…: run a command with no capability, and under a seccomp filter that imitates a system.

plain        no filter
docker       fails what Docker's default profile refuses, of the calls that could serve for routing
docker-root  the same, but with the capabilities to change user, which root has in a container
old-kernel   `seccomp` knows no flag that came after Linux 5.14, and sockets cannot be duplicated
no-seccomp   `seccomp` is refused
"""

import ctypes
import errno
import os
import struct
import sys

IS_ARM = os.uname().machine == "aarch64"
SECCOMP = 277 if IS_ARM else 317
# By number on x86-64 and on arm64.
REFUSED_BY_DOCKER = {
    "mount": (165, 40),
    "unshare": (272, 97),
    "setns": (308, 268),
    "kcmp": (312, 272),
    "bpf": (321, 280),
    "userfaultfd": (323, 282),
    "perf_event_open": (298, 241),
    "io_uring_setup": (425, 425),
    "open_tree": (428, 428),
    "pidfd_getfd": (438, 438),
    "process_madvise": (440, 440),
}
CLONE3 = 435
WAIT_KILLABLE_RECV = 1 << 5
LOAD, IF_EQUAL, IF_SET, RETURN, FAIL, ALLOW = 0x20, 0x15, 0x45, 0x06, 0x50000, 0x7FFF0000


def refuse(number, code):
    return [(IF_EQUAL, 0, 1, number), (RETURN, 0, 0, FAIL | code)]


how, *command = sys.argv[1:]
steps = []
if how.startswith(("docker", "old-kernel")):
    steps += [step for numbers in REFUSED_BY_DOCKER.values() for step in refuse(numbers[IS_ARM], errno.EPERM)]
    steps += refuse(CLONE3, errno.ENOSYS)
if how == "old-kernel":
    steps += [(IF_EQUAL, 0, 3, SECCOMP), (LOAD, 0, 0, 24), (IF_SET, 0, 1, WAIT_KILLABLE_RECV)]
    steps += [(RETURN, 0, 0, FAIL | errno.EINVAL)]
if how == "no-seccomp":
    steps += refuse(SECCOMP, errno.EPERM)
if steps:
    steps = [(LOAD, 0, 0, 0), *steps, (RETURN, 0, 0, ALLOW)]
    program = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    description = struct.pack("HP", len(steps), ctypes.addressof(program))
    assert ctypes.CDLL(None).syscall(SECCOMP, 1, 0, description) == 0
kept = "-all,+setuid,+setgid" if how == "docker-root" else "-all"
os.execvp("setpriv", ["setpriv", f"--bounding-set={kept}", "--inh-caps=-all", *command])
