"""This machine's hosts file, which gives names their addresses before any DNS server is asked."""

import contextlib
import os
import sys

if sys.platform == "win32":
    HOSTS_FILE = os.path.join(os.environ.get("SYSTEMROOT", r"C:\Windows"), r"System32\drivers\etc\hosts")
else:
    HOSTS_FILE = "/etc/hosts"

_MAX_SIZE = 64 * 1024 * 1024
"""How much of the file is read. Ad blockers fill it with several megabytes."""


def read_hosts() -> list[tuple[str, str]]:
    """Return each name in the file, in lower case, with its address. A file that cannot be read has no names."""
    text = ""
    with contextlib.suppress(OSError), open(HOSTS_FILE, encoding="utf-8-sig", errors="replace") as file:
        text = file.read(_MAX_SIZE)
    lines = (line.partition("#")[0].lower().split() for line in text.splitlines())
    return [(name.removesuffix("."), words[0]) for words in lines for name in words[1:]]
