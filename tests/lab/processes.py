"""Finding the processes that a test has started, however they were orphaned."""

import contextlib
import os
from pathlib import Path


def _fields(pid):
    return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()


def state(pid):
    """The letter that `ps` shows, or None if it has ended."""
    with contextlib.suppress(OSError, IndexError):
        return None if (letter := _fields(pid)[0]) in "ZX" else letter
    return None


def working_folder(pid):
    """Its working folder, or None if it has ended."""
    with contextlib.suppress(OSError):
        return os.readlink(f"/proc/{pid}/cwd")
    return None


def _matching(condition):
    found = []
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
        with contextlib.suppress(OSError, IndexError):
            if pid != os.getpid() and condition(pid) and state(pid):
                found.append(pid)
    return found


def in_session(leader):
    return _matching(lambda pid: int(_fields(pid)[3]) == leader)


def started_with(home, word=""):
    """Those that have this scratch HOME, and `word` in their command line."""
    wanted = f"HOME={home}".encode()
    return _matching(
        lambda pid: wanted in Path(f"/proc/{pid}/environ").read_bytes().split(b"\0") and word in command_line(pid)
    )


def open_files(pid):
    """What its descriptors lead to."""
    found = []
    for path in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):  # It was closed meanwhile.
            found.append(os.readlink(path))
    return found


def command_line(pid):
    return Path(f"/proc/{pid}/cmdline").read_text(errors="replace")


def visible(pid):
    """What `ps e` would show of it."""
    return command_line(pid) + Path(f"/proc/{pid}/environ").read_text(errors="replace")
