"""The resolver's contact with files and processes: reading the config and running `Match exec`."""

import errno
import os
import signal
import stat
import sys
from collections.abc import Iterator
from contextlib import suppress
from fnmatch import fnmatchcase

from tunnelkit.errors import SettingsError
from tunnelkit.model.account import expand_home
from tunnelkit.runtime import files
from tunnelkit.ssh.ssh_config.syntax import MAX_BYTES, Invalid

SYSTEM_FILE = "/etc/ssh/ssh_config"

EXEC_TIMEOUT = 30.0
"""How long one `Match exec` may run, in seconds. It allows a slow probe of a network, and ends one that hangs."""

_MAX_SHOWN_PATH = 255
"""The longest path that a message repeats. A longer one is more likely a key's text than a file's name."""

_ABSENT = frozenset(
    {errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.ELOOP, errno.ENAMETOOLONG, errno.EACCES, errno.EPERM}
)
"""The errors that mean that there is no file here for this user. Any other may be gone on the next try."""


def read_given(path: str) -> bytes:
    """Read the file of -F. It may be a pipe, and as in ssh its mode is the caller's business."""
    try:
        return _read(expand_home(path), private=False)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", "not a file name")
    # The error is raised outside the handler, because the OSError holds the path, which may be a key's text.
    if "PRIVATE KEY" in path or len(path) > _MAX_SHOWN_PATH or not path.isprintable():
        raise SettingsError("The ssh_config setting is not a file's name. Give the name, not the content.")
    raise SettingsError(f"Cannot read the ssh_config {path}: {reason}. Give a file, or `none`.")


def read_default(path: str, *, private: bool) -> bytes:
    """Read a file that nobody asked for. As in ssh, it is empty if it is missing or this user may not read it.

    Any other failure raises SettingsError, with the OSError as its cause. To go on without the file would be to
    connect to another host, or under other rules of trust, than the user wrote down.
    """
    try:
        return _read(path, private=private)
    except OSError as error:
        if error.errno in _ABSENT:
            return b""
        raise _unreadable(path, error) from error


def read_included(pattern: str) -> Iterator[tuple[str, bytes]]:
    """Give the path and content of each regular file that `pattern` matches, sorted by path."""
    try:
        paths = sorted(filter(_is_regular_file, _glob(pattern)))
    except ValueError:
        raise Invalid("Include has a pattern that cannot be a path. Correct it.") from None
    for path in paths:
        try:
            yield path, _read(path, private=True)
        except OSError as error:
            if error.errno not in _ABSENT:
                raise _unreadable(path, error) from error
            raise Invalid(f"Include cannot read {path}: {error.strerror}. Make it readable, or leave it out.") from None


def _glob(pattern: str) -> list[str]:
    """The paths that may match. The `glob` module is not used, because it takes any unreadable folder as empty."""
    drive, rest = os.path.splitdrive(pattern)
    paths = [drive + os.sep if os.path.isabs(pattern) else drive]
    for part in rest.replace(os.sep, "/").split("/"):
        if any(wildcard in part for wildcard in "*?["):
            paths = [os.path.join(folder, name) for folder in paths for name in _matching_names(folder, part)]
        else:
            paths = [os.path.join(folder, part) for folder in paths]
    return paths


def _matching_names(folder: str, pattern: str) -> list[str]:
    try:
        names = os.listdir(folder or os.curdir)
    except OSError as error:
        if error.errno in _ABSENT:
            return []
        raise _unreadable(folder, error) from error
    if not pattern.startswith("."):
        names = [name for name in names if not name.startswith(".")]
    return [name for name in names if fnmatchcase(name, pattern)]


def _is_regular_file(path: str) -> bool:
    """Whether `path` is safe to open. Opening a FIFO would block."""
    try:
        return stat.S_ISREG(os.stat(path).st_mode)
    except OSError as error:
        if error.errno in _ABSENT:
            return False
        raise _unreadable(path, error) from error


def _unreadable(path: str, error: OSError) -> SettingsError:
    return SettingsError(f"Cannot read the ssh_config {path} just now: {error.strerror}. Try again.")


def _read(path: str, *, private: bool) -> bytes:
    """Read one byte past MAX_BYTES at most. A `private` file is refused if another user could have written it."""
    if not private:
        return files.read(path, MAX_BYTES)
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
    if not status.st_mode & stat.S_IWGRP:
        return False
    # Debian's ssh allows a group that holds only the owner, and with Ubuntu's umask most files are like that.
    import grp
    import pwd

    try:
        members = {pwd.getpwnam(name).pw_uid for name in grp.getgrgid(status.st_gid).gr_mem}
    except KeyError:
        return True
    members |= {user.pw_uid for user in pwd.getpwall() if user.pw_gid == status.st_gid}
    return members != {status.st_uid}


def run(command: str) -> bool:
    """Whether `command` exits with 0 in the user's shell."""
    import subprocess

    from tunnelkit.model.secrets import public_environ

    try:
        process = subprocess.Popen(
            command,
            shell=True,
            executable=None if sys.platform == "win32" else os.environ.get("SHELL") or None,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            env=public_environ(),
            start_new_session=True,  # A timeout can then end the command's children too.
        )
    except (OSError, ValueError) as error:
        raise Invalid(f"could not start a shell: {error}. Check SHELL.") from None
    try:
        status = process.wait(EXEC_TIMEOUT)
    except subprocess.TimeoutExpired:
        raise Invalid(f"did not finish in {EXEC_TIMEOUT:g} s. Make it faster, and let it ask for nothing.") from None
    finally:
        if process.returncode is None:
            if sys.platform != "win32":
                with suppress(OSError):
                    os.killpg(process.pid, signal.SIGKILL)
            process.kill()
            process.wait()
    if status < 0:
        raise Invalid(f"was ended by signal {-status}. Try the command in a shell.")
    return status == 0
