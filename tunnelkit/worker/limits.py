"""Limits of a process that is tunnelkit's own. The library leaves those of its user's process alone."""

import contextlib
import sys

_WANTED = 1 << 20
_MACOS_LIMIT = 10240  # its hard limit reads as unlimited, but more than this is refused


def raise_descriptor_limit() -> None:
    """The usual soft limit of 1024 is far below `max_connections`."""
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = _MACOS_LIMIT if hard == resource.RLIM_INFINITY else min(hard, _WANTED)
        if 0 <= soft < wanted:
            with contextlib.suppress(OSError, ValueError):
                resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
