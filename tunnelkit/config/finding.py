"""Which tunnelkit.toml is meant: the one that was named, the one here, or the nearest above within the repository."""

import os
import sys
from pathlib import Path

from tunnelkit.errors import SettingsError
from tunnelkit.model.addresses import local_path

DEFAULT_FILE = "tunnelkit.toml"

_ROOT_MARKS = (".git", ".hg", ".jj")


def find_file(given: str | None = None) -> str | None:
    """Its path, or None if there is none. Raises SettingsError for one in a parent folder that is another user's."""
    if given or os.path.lexists(DEFAULT_FILE):
        return given or DEFAULT_FILE
    for folder in _folders_up_to_root():
        path = str(folder / DEFAULT_FILE)
        if os.path.exists(path):
            _check_owner(path)
            return path
    return None


def real_path(path: str | None) -> str:
    """What tells one project's file from another's, however it was named."""
    return os.path.realpath(local_path(find_file(path) or DEFAULT_FILE))


def _folders_up_to_root() -> list[Path]:
    """Outside a repository there are none: nothing says where the project ends."""
    try:
        here = Path.cwd()
    except OSError:
        return []
    folders = [here, *here.parents]
    for count, folder in enumerate(folders, 1):
        if any(os.path.lexists(folder / mark) for mark in _ROOT_MARKS):
            return folders[:count]
    return []


def _check_owner(path: str) -> None:
    """Whoever owns a symbolic link chooses the file, so both must be ours."""
    if sys.platform == "win32" or {os.lstat(path).st_uid, os.stat(path).st_uid} != {os.geteuid()}:
        raise SettingsError(
            f"{path} is not known to be your own file, and it could run programs, so it is not read. "
            "If you trust it, name it with -f (`file` in Python)."
        )
