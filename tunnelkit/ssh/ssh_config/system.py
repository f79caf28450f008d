"""All of the resolver's contact with the machine: reading files and running `Match exec`."""

import glob
import os
import signal
import stat
import sys
from collections.abc import Iterator
from contextlib import suppress

from tunnelkit.config.account import expand_home
from tunnelkit.errors import SettingsError
from tunnelkit.ssh import files
from tunnelkit.ssh.ssh_config.syntax import MAX_BYTES, Invalid

SYSTEM_FILE = "/etc/ssh/ssh_config"
EXEC_TIMEOUT = 30.0


def read_given(path: str) -> bytes:
    """The file of -F. It may be a pipe, and as in ssh its mode is the caller's business."""
    try:
        return _read(expand_home(path), private=False)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", "not a file name")
    # Raised out here, as the OSError holds the path, and the path may be a key's text.
    if "PRIVATE KEY" in path or len(path) > 255 or not path.isprintable():
        raise SettingsError("The ssh_config setting is not a file's name. Give the name, not the content.")
    raise SettingsError(f"Cannot read the ssh_config {path}: {reason}. Give a file, or `none`.")


def read_default(path: str, *, private: bool) -> bytes:
    """A file that nobody asked for: as in ssh, it is empty if it cannot be opened."""
    try:
        return _read(path, private=private)
    except OSError:
        return b""


def read_included(pattern: str) -> Iterator[tuple[str, bytes]]:
    try:
        paths = sorted(glob.glob(pattern))
    except (ValueError, RecursionError):
        raise Invalid("Include has a pattern that cannot be a path. Correct it.") from None
    for path in filter(os.path.isfile, paths):  # opening a FIFO would block
        try:
            yield path, _read(path, private=True)
        except OSError as error:
            raise Invalid(f"Include cannot read {path}: {error.strerror}. Make it readable, or leave it out.") from None


def _read(path: str, *, private: bool) -> bytes:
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
    return members | {user.pw_uid for user in pwd.getpwall() if user.pw_gid == status.st_gid} != {status.st_uid}


def run(command: str) -> bool:
    """Whether `command` exits with 0 in the user's shell."""
    import subprocess

    from tunnelkit.config.secrets import public_environ

    try:
        process = subprocess.Popen(
            command,
            shell=True,
            executable=None if sys.platform == "win32" else os.environ.get("SHELL") or None,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            env=public_environ(),
            start_new_session=True,  # so that a timeout can end its children too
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
