"""The kernel's interface for supervising system calls, as seccomp_unotify(2) describes it. It decides nothing.

Everything here raises OSError. ENOENT from a call's methods means that its thread has stopped waiting for the answer,
because it was killed or a signal interrupted it.
"""

import contextlib
import ctypes
import errno
import os
import signal
import struct
import sys
from collections.abc import Iterator
from dataclasses import dataclass

from tunnelkit.run.routing.call_filter import Abi

_PR_SET_CHILD_SUBREAPER = 36
_PR_SET_NO_NEW_PRIVS = 38
_SET_MODE_FILTER = 1
_SPEC_ALLOW = 1 << 2
"""Without this flag, kernels before 5.16 slow every filtered program down with a Spectre mitigation."""
_NEW_LISTENER = 1 << 3
_WAIT_KILLABLE_RECV = 1 << 5
"""Since Linux 5.19: a signal does not interrupt a call that the supervisor has begun to serve."""

# The listener's ioctls, and their structures.
_RECEIVE, _NOTIFICATION = 0xC0502100, struct.Struct("=QI4xi12x6Q")
_SEND, _RESPONSE = 0xC0182101, struct.Struct("=QqiI")
_ID_VALID = 0x40082102
_ADD_DESCRIPTOR, _ADDITION = 0x40182103, struct.Struct("=QIIII")
_SET_FLAGS = 0x40082104
_CONTINUE = _SYNC_WAKE_UP = _AT_NUMBER = 1
_AS_RESULT = 2

_MAX_FIELDS = 65536

# These calls have one number on every processor. A Python built against old headers, such as conda's, lacks them.
_PIDFD_SEND_SIGNAL, _PIDFD_OPEN, _PIDFD_GETFD = 424, 434, 438

if sys.platform == "linux":
    import fcntl

    _libc = ctypes.CDLL(None, use_errno=True)


def call_libc(function: str, *arguments: int | bytes) -> int:
    """Call a function of the C library that Python does not wrap, and return its result."""
    result: int = getattr(_libc, function)(*[ctypes.c_long(each) if type(each) is int else each for each in arguments])
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def adopt_orphans() -> None:
    """Make this process the parent of every descendant whose own parent ends, as init would otherwise be."""
    call_libc("prctl", _PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def watch_children() -> int:
    """Return a descriptor that becomes readable when a child ends. SIGCHLD must be blocked in every thread."""
    return call_libc("signalfd", -1, (1 << signal.SIGCHLD - 1).to_bytes(128, "little"), os.O_CLOEXEC)


def install_filter(abi: Abi, program: bytes) -> int:
    """Put the calling thread, and no other, under a filter. Return the descriptor on which its calls arrive."""
    call_libc("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)  # Giving up setuid is what makes a filter unprivileged.
    instructions = ctypes.create_string_buffer(program)
    description = struct.pack("HP", len(program) // 8, ctypes.addressof(instructions))
    flags = _NEW_LISTENER | _SPEC_ALLOW
    try:
        listener = call_libc(
            "syscall", abi.numbers["seccomp"], _SET_MODE_FILTER, flags | _WAIT_KILLABLE_RECV, description
        )
    except OSError as error:
        if error.errno != errno.EINVAL:
            raise
        listener = call_libc("syscall", abi.numbers["seccomp"], _SET_MODE_FILTER, flags, description)
    with contextlib.suppress(OSError):  # Since Linux 6.6 this makes the switch between caller and supervisor quicker.
        fcntl.ioctl(listener, _SET_FLAGS, _SYNC_WAKE_UP)
    return listener


def open_process(process: int) -> int:
    """Return a pidfd, which is a descriptor that means this process even after its id has been given to another."""
    return call_libc("syscall", _PIDFD_OPEN, process, 0)


def signal_process(pidfd: int, number: int) -> None:
    """Send a signal. Raises ProcessLookupError if the process has ended."""
    call_libc("syscall", _PIDFD_SEND_SIGNAL, pidfd, number, 0, 0)


def copy_descriptor(process: int, number: int) -> int:
    """Return a duplicate of another process's descriptor. Docker's default profile refuses this with EPERM."""
    pidfd = open_process(process)
    try:
        return call_libc("syscall", _PIDFD_GETFD, pidfd, number, 0)
    finally:
        os.close(pidfd)


def _read_field(path: str, name: str) -> str:
    """Return the value in the `name: value` line of a file in /proc."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        text = "\n" + os.read(descriptor, _MAX_FIELDS).decode(errors="replace")
    finally:
        os.close(descriptor)
    return text.partition(f"\n{name}:")[2].partition("\n")[0].strip()


@dataclass(slots=True)
class TrappedCall:
    """A system call whose thread sleeps until `proceed`, `succeed` or `fail` is called."""

    listener: int
    id: int
    thread: int
    number: int
    arguments: list[int]

    @classmethod
    def receive(cls, listener: int) -> "TrappedCall":
        """Take the next call from a listener that is readable."""
        id, thread, number, *arguments = _NOTIFICATION.unpack(
            fcntl.ioctl(listener, _RECEIVE, bytes(_NOTIFICATION.size))
        )
        return cls(listener, id, thread, number, arguments)

    def integer(self, index: int) -> int:
        """Return an argument whose type is `int`. The upper half of its register may hold anything."""
        return self.arguments[index] & 0xFFFFFFFF

    @property
    def descriptor(self) -> int:
        """The first argument, which is the socket in every call that has one."""
        return self.integer(0)

    @property
    def descriptor_path(self) -> str:
        """Where /proc shows that socket."""
        return f"/proc/{self.thread}/fd/{self.descriptor}"

    def descriptor_flags(self, number: int) -> int:
        """Return the flags of one of the program's descriptors, among them O_NONBLOCK and O_CLOEXEC."""
        return int(_read_field(f"/proc/{self.thread}/fdinfo/{number}", "flags"), 8)

    def copy_socket(self) -> int:
        """Return a duplicate of the call's `descriptor`."""
        try:
            return copy_descriptor(self.thread, self.descriptor)
        except OSError:  # Only a process's first thread has the process's id.
            return copy_descriptor(self.process(), self.descriptor)

    def status(self, name: str) -> str:
        """Return a field of the thread's /proc/PID/status, which anybody may read."""
        return _read_field(f"/proc/{self.thread}/status", name)

    def process(self) -> int:
        """Return the id of the process that the thread belongs to."""
        return int(self.status("Tgid"))

    def check_waiting(self) -> None:
        """Raise unless the thread still waits. What was found under its id before this check was then really its own.

        A thread can be killed at any moment, and its id be given to another.
        """
        fcntl.ioctl(self.listener, _ID_VALID, struct.pack("=Q", self.id))

    @contextlib.contextmanager
    def as_its_user(self) -> Iterator[None]:
        """Open files as the user whose process this is, for the block. Only root can, and it is then root again.

        Root in a container may change its user, but may not look into another user's processes.
        """
        owner = os.stat(f"/proc/{self.thread}/mem")
        group, user = _libc.setfsgid(owner.st_gid), _libc.setfsuid(owner.st_uid)
        try:
            yield
        finally:
            _libc.setfsuid(user)
            _libc.setfsgid(group)

    def proceed(self) -> None:
        """Let the kernel perform the call as the program made it."""
        self._respond(0, 0, _CONTINUE)

    def succeed(self, result: int = 0) -> None:
        """Make the call return this result. The kernel does not perform it."""
        self._respond(result, 0, 0)

    def fail(self, code: int) -> None:
        """Make the call fail with this errno. The kernel does not perform it."""
        self._respond(0, -code, 0)

    def succeed_with(self, ours: int, flags: int) -> None:
        """Make the call return a new descriptor, which is a duplicate of ours. `flags` may be O_CLOEXEC."""
        fcntl.ioctl(self.listener, _ADD_DESCRIPTOR, _ADDITION.pack(self.id, _AS_RESULT, ours, 0, flags))

    def replace_descriptor(self, number: int, ours: int, flags: int) -> None:
        """Put a duplicate of our descriptor in place of one of the program's, as dup3 would. The call still waits."""
        fcntl.ioctl(self.listener, _ADD_DESCRIPTOR, _ADDITION.pack(self.id, _AT_NUMBER, ours, number, flags))

    def _respond(self, result: int, error: int, flags: int) -> None:
        try:  # noqa: SIM105 (This runs for every call, and `suppress` is slower.)
            fcntl.ioctl(self.listener, _SEND, _RESPONSE.pack(self.id, result, error, flags))
        except FileNotFoundError:
            pass  # Nobody waits for the answer. If a signal interrupted the call, it may come again.
