"""Finding and reading ssh_config files, with the checks that ssh makes of their owners."""

import errno
import os
import stat
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from fnmatch import fnmatchcase
from typing import NamedTuple

from tunnelkit.errors import SettingsError
from tunnelkit.model.account import expand_home, home
from tunnelkit.runtime import files
from tunnelkit.ssh.ssh_config.places import SYSTEM_FOLDER
from tunnelkit.ssh.ssh_config.syntax import MAX_BYTES, Invalid

if sys.platform != "win32":
    import grp
    import pwd

SYSTEM_FILE = os.path.join(SYSTEM_FOLDER, "ssh_config")
"""The ssh_config that applies to every user, and is read after the user's own."""

_MAX_SHOWN_PATH = 255
"""The longest path that a message repeats. A longer one is more likely a key's text than a file's name."""

_ABSENT = (errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.ELOOP, errno.ENAMETOOLONG, errno.EACCES, errno.EPERM)
"""The errors that mean that there is no file here for this user. Any other may be gone on the next try."""


class ConfigFile(NamedTuple):
    """An ssh_config file's content. `is_system` marks the system's file and those that it includes."""

    path: str
    data: bytes
    is_system: bool = False


def read_main_files(given: str | None) -> list[ConfigFile]:
    """Read the `given` file of -F or, without one, the user's file and the system's. Raises SettingsError."""
    if given is not None:
        return [] if given.lower() == "none" else [ConfigFile(given, _read_given(given))]
    found = []
    if folder := home():
        path = f"{folder.rstrip('/')}/.ssh/config"
        with _unless_absent(path):
            found.append(ConfigFile(path, _read_private(path)))
    with _unless_absent(SYSTEM_FILE):
        found.append(ConfigFile(SYSTEM_FILE, files.read(SYSTEM_FILE, MAX_BYTES), is_system=True))
    return found


def read_included(pattern: str, is_system: bool) -> Iterator[ConfigFile]:
    """Yield each regular file that an Include pattern matches, sorted by path. Raises Invalid or SettingsError."""
    try:
        paths = sorted(filter(_is_regular_file, _glob(pattern)))
    except ValueError:
        raise Invalid("Include has a pattern that cannot be a path. Correct it.") from None
    for path in paths:
        with _unless_absent(path, is_required=True):
            yield ConfigFile(path, _read_private(path), is_system)


@contextmanager
def _unless_absent(path: str, is_required: bool = False) -> Iterator[None]:
    """Skip the rest of the block if `path` is missing or forbidden, as ssh does. A required one raises Invalid.

    Any other failure raises SettingsError. To go on without the file would be to connect to another host, or under
    other rules of trust, than the user wrote down.
    """
    try:
        yield
    except OSError as error:
        if error.errno not in _ABSENT:
            raise SettingsError(f"Cannot read the ssh_config {path} just now: {error.strerror}. Try again.") from error
        if is_required:
            raise Invalid(f"Include cannot read {path}: {error.strerror}. Make it readable, or leave it out.") from None


def _read_given(path: str) -> bytes:
    """Read the file of -F. It may be a pipe, and as in ssh its owner and mode are not checked."""
    try:
        return files.read(expand_home(path), MAX_BYTES)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", "not a file name")
    # The error is raised outside the handler, because the OSError holds the path, which may be a key's text.
    if "PRIVATE KEY" in path or len(path) > _MAX_SHOWN_PATH or not path.isprintable():
        raise SettingsError("The ssh_config setting is not a file's name. Give the name, not the content.")
    raise SettingsError(f"Cannot read the ssh_config {path}: {reason}. Give a file, or `none`.")


def _glob(pattern: str) -> list[str]:
    """Return the paths that may match. The `glob` module would take a folder that fails to be read for an empty one."""
    drive, rest = os.path.splitdrive(pattern)
    paths = [drive + os.sep if os.path.isabs(pattern) else drive]
    for part in rest.replace(os.sep, "/").split("/"):
        paths = [os.path.join(folder, name) for folder in paths for name in _matching_names(folder, part)]
    return paths


def _matching_names(folder: str, pattern: str) -> list[str]:
    """Return the names in `folder` that one part of a pattern may stand for. A wildcard skips hidden files."""
    if not any(wildcard in pattern for wildcard in "*?["):
        return [pattern]
    with _unless_absent(folder):
        names = os.listdir(folder or os.curdir)
        return [name for name in names if fnmatchcase(name, pattern) and (pattern[0] == "." or name[0] != ".")]
    return []


def _is_regular_file(path: str) -> bool:
    """Return whether `path` is safe to open. Opening a FIFO would block."""
    with _unless_absent(path):
        return stat.S_ISREG(os.stat(path).st_mode)
    return False


def _read_private(path: str) -> bytes:
    """Read at most one byte past MAX_BYTES. Raises SettingsError if another user could have written the file."""
    with open(path, "rb") as file:
        if _others_can_write(os.fstat(file.fileno())):
            raise SettingsError(
                f"{path}: another user owns this file or can write to it, and so could run commands as you. "
                f"Make it yours, and run: chmod go-w {path}"
            )
        return file.read(MAX_BYTES + 1)


def _others_can_write(status: os.stat_result) -> bool:
    if sys.platform == "win32" or not stat.S_ISREG(status.st_mode):
        return False
    if status.st_uid not in (0, os.getuid()) or status.st_mode & stat.S_IWOTH:
        return True
    return bool(status.st_mode & stat.S_IWGRP) and _members(status.st_gid) != {status.st_uid}


def _members(gid: int) -> set[int]:
    """Return the uids in a group, or none if they cannot all be found.

    Debian's ssh lets a group write if it holds only the file's owner, and with Ubuntu's umask most files are like that.
    """
    if sys.platform == "win32":
        return set()
    with suppress(KeyError):
        listed = {pwd.getpwnam(name).pw_uid for name in grp.getgrgid(gid).gr_mem}
        return listed | {user.pw_uid for user in pwd.getpwall() if user.pw_gid == gid}
    return set()
