"""The files on this machine that `kv sync` and `config apply` are given."""

import os
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

from tunnelkit.errors import SettingsError
from tunnelkit.model.secrets import shown
from tunnelkit_cli.inputs import about, parse_json, read_bytes, read_text

if TYPE_CHECKING:
    from tunnelkit.consul.exclusions import Exclusions

MAX_FOLDER = 256 * 1024 * 1024
"""A folder is held whole in memory while it is synced, and one this large is probably the wrong folder."""

_NOT_ENTRIES = ["*", "!*/", "!*.[hH][cC][lL]", "!*.[jJ][sS][oO][nN]", ".*"]
"""What `config apply` leaves out of a folder: all but HCL and JSON files, and anything hidden."""


def read_folder(folder: str, exclude: list[str]) -> dict[str, bytes]:
    """The content of every file under a folder, by its relative key. Raises SettingsError."""
    from tunnelkit.consul.exclusions import Exclusions

    mapping = {}
    size = 0
    for key, path in _files(folder, Exclusions([*exclude, ".git"])):
        mapping[key] = read_bytes(path)
        size += len(mapping[key])
        if size > MAX_FOLDER:
            raise SettingsError(f"{shown(folder)} holds more than {MAX_FOLDER >> 20} MiB. Is it the right folder?")
    return mapping


def read_entries(paths: list[str]) -> list[Mapping[str, object]]:
    """The config entries in these files and folders, checked. Raises SettingsError, naming the file."""
    from tunnelkit.consul.documents import prepare
    from tunnelkit.consul.exclusions import Exclusions

    entries = []
    for given in paths:
        files = [given]
        if given != "-" and os.path.isdir(given):
            files = [path for _, path in _files(given, Exclusions(_NOT_ENTRIES))]
            if not files:
                raise SettingsError(f"The folder {shown(given)} holds no .hcl or .json file.")
        entries += [entry for file in files for entry in _entries_in(file)]
    # They are checked here as well as when they are applied, so that a mistake is reported before any login.
    for entry in entries:
        prepare(entry)
    return entries


def _entries_in(path: str) -> list[Mapping[str, object]]:
    """As for `consul`, the content tells JSON from HCL, and the file's name does not."""
    from tunnelkit.consul import hcl
    from tunnelkit.consul.origins import FromFile

    text = read_text(path)
    if not text.lstrip().startswith(("{", "[")):
        return [hcl.parse(text, path)]
    with about(path):
        found = parse_json(text)
        documents = found if isinstance(found, list) else [found]
        if not all(isinstance(document, dict) for document in documents):
            raise SettingsError("Each item of the list must be an object with a kind and a name.")
        return [FromFile(path, document) for document in documents]


def _files(
    folder: str, exclusions: "Exclusions", prefix: str = "", ancestors: tuple[str, ...] = ()
) -> Iterator[tuple[str, str]]:
    """Each file's key, which starts with `prefix`, and its path. `ancestors` are the real paths of the folders above.

    What is excluded is not read. Any other failure raises SettingsError, as skipping a file would delete its key.
    """
    real = os.path.realpath(folder)
    if real in ancestors:
        raise SettingsError(f"The link {shown(folder)} leads in a circle. Remove it. Nothing was changed.")
    try:
        names = sorted(os.listdir(folder))
    except OSError as error:
        raise SettingsError(f"Cannot list {shown(folder)}: {error.strerror}. Nothing was changed.") from None
    for name in names:
        path = os.path.join(folder, name)
        is_folder = os.path.isdir(path)
        key = f"{prefix}{name}/" if is_folder else prefix + name
        if exclusions.covers(key):
            continue
        if is_folder:
            yield from _files(path, exclusions, key, (*ancestors, real))
        elif os.path.isfile(path):
            yield key, path
        else:
            raise SettingsError(
                f"{shown(path)} is a broken link, or not a file. Remove it or leave it out. Nothing was changed."
            )
