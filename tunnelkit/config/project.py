"""Which tunnelkit.toml is meant: the one that was named, the one here, or the nearest above within the repository."""

import os
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from tunnelkit.errors import SettingsError
from tunnelkit.model.addresses import local_path

DEFAULT_FILE = "tunnelkit.toml"

_ROOT_MARKS = (".git", ".hg", ".jj")


def find_file(given: str | None = None) -> str | None:
    """Return the path of the file in force, or None if there is none.

    Raises SettingsError if the file was found, not `given`, and belongs to neither this user nor root.
    """
    if given:
        return given
    for path in (DEFAULT_FILE, *(str(folder / DEFAULT_FILE) for folder in _folders_up_to_root())):
        if os.path.lexists(path):
            _check_found(path)
            return path
    return None


def check_owners(path: str, owners: Iterable[int]) -> None:
    """Raise SettingsError unless each of the uids that control the found file at `path` is this user's or root's.

    The file can run programs through `ssh_option`, and anybody can leave one in a shared folder such as /tmp.
    Windows reports no owners, so there only the file in the current folder is accepted.
    """
    if sys.platform == "win32":
        is_trusted = path == DEFAULT_FILE
    else:
        is_trusted = set(owners) <= {os.geteuid(), 0}
    if not is_trusted:
        raise SettingsError(
            f"{os.path.abspath(path)} is not known to be your own file or root's, and it could run programs, so it is "
            f"not read. If you trust it, name it: -f {path} (`file` in Python)."
        )


def real_path(path: str | None) -> str:
    """Return the real path of the file in force, which is what identifies its project.

    A pipe, as from `-f <(…)`, has no real path that can be opened, so it is known by the path that was typed.
    """
    typed = local_path(find_file(path) or DEFAULT_FILE)
    real = os.path.realpath(typed)
    return typed if os.path.exists(typed) and not os.path.exists(real) else real


def files_above() -> list[str]:
    """Return the real path of each tunnelkit.toml from here upwards, nearest first, whether or not it is in force."""
    paths = (folder / DEFAULT_FILE for folder in _folders_upwards())
    return [os.path.realpath(path) for path in paths if os.path.lexists(path)]


def working_folder() -> str | None:
    """Return the current folder, or None if it has been deleted."""
    try:
        return os.getcwd()
    except OSError:
        return None


def _folders_upwards() -> list[Path]:
    here = working_folder()
    return [Path(here), *Path(here).parents] if here else []


def _folders_up_to_root() -> list[Path]:
    """Return the folders from here up to the repository's root. Outside a repository none is searched."""
    folders = _folders_upwards()
    for count, folder in enumerate(folders, 1):
        if any(os.path.lexists(folder / mark) for mark in _ROOT_MARKS):
            return folders[:count]
    return []


def _check_found(path: str) -> None:
    """Raise SettingsError unless the file, and every symbolic link that leads to it, has a trusted owner."""
    try:
        owners = [os.stat(path).st_uid, *_link_owners(Path(path))]
    except OSError as error:
        raise SettingsError(
            f"Cannot read {path}: {error.strerror}. Name the file with -f (`file` in Python)."
        ) from None
    check_owners(path, owners)


def _link_owners(path: Path) -> Iterator[int]:
    """Yield the owner of each symbolic link on the way to `path`. Any of them can choose which file is read."""
    for part in (path, *path.parents):
        if part.is_symlink():
            yield part.lstat().st_uid
            yield from _link_owners(part.parent / part.readlink())
