"""This process's limit on open descriptors."""

import contextlib
import sys

if sys.platform != "win32":
    import resource

_WANTED = 1 << 20
_MACOS_LIMIT = 10240  # its hard limit reads as unlimited, but more than this is refused


def descriptor_limit() -> int:
    """The limit as it is now: the program, or another with prlimit, may change it at any time."""
    if sys.platform != "win32":
        soft, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        if soft != resource.RLIM_INFINITY:
            return soft
    return sys.maxsize


def raise_descriptor_limit() -> None:
    """The usual soft limit of 1024 is far below `max_connections`. Only a process that is our own may call this."""
    if sys.platform != "win32":
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = _MACOS_LIMIT if hard == resource.RLIM_INFINITY else min(hard, _WANTED)
        if 0 <= soft < wanted:
            with contextlib.suppress(OSError, ValueError):
                resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
