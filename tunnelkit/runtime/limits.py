"""This process's descriptors and heap. The far end of `resume` runs this module too, on Python 3.8."""

import contextlib
import sys

if sys.platform != "win32":
    import resource

_WANTED = 1 << 20
_HEAP_BLOCK = 4 << 20
_MACOS_LIMIT = 10240
"""macOS reports its hard limit as unlimited, but refuses more than this."""


def descriptor_limit() -> int:
    """Return the present limit. It is not cached, because the program or `prlimit` may change it at any time."""
    if sys.platform != "win32":
        soft, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        if soft != resource.RLIM_INFINITY:
            return soft
    return sys.maxsize


def raise_descriptor_limit() -> None:
    """Raise the soft limit as far as is allowed, because the usual 1024 is far below `max_connections`.

    Only tunnelkit's own processes call this. The library leaves the limit of the program that uses it alone.
    """
    if sys.platform != "win32":
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = _MACOS_LIMIT if hard == resource.RLIM_INFINITY else min(hard, _WANTED)
        if 0 <= soft < wanted:
            with contextlib.suppress(OSError, ValueError):
                resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def keep_heap() -> None:
    """Make glibc keep its heap, which it would otherwise shrink and grow again for every batch of a transfer.

    Freeing one large block is enough, as glibc then takes that size to be usual.
    """
    bytes(_HEAP_BLOCK)
