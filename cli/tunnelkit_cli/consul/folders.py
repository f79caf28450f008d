"""Reading the folder that `kv sync` or `config apply` uploads.

Whoever can read Consul can read what is uploaded. So a file that looks like a secret, or a link that leads out of the
folder, is refused unless the user has named it with --include. Nothing is skipped silently, because a sync would take
a skipped file for a deleted one.
"""

import os
import re
from pathlib import Path
from typing import Annotated

import typer

from tunnelkit.consul.patterns import SECRET_NAMES, KeyPatterns
from tunnelkit.errors import SettingsError
from tunnelkit.model.secrets import shown
from tunnelkit_cli.inputs import read_bytes

MAX_FOLDER = 256 * 1024 * 1024
"""The most bytes in a folder. It is held whole in memory, and a larger one is probably the wrong folder."""

_SHOWN_REFUSALS = 20
"""An error names this many refused files, and counts the rest."""

_PRIVATE_KEY = re.compile(rb"BEGIN [A-Z0-9 ]{0,30}PRIVATE KEY( BLOCK)? ?----|PuTTY-User-Key-File-\d|AGE-SECRET-KEY-1")

Include = Annotated[
    list[str] | None,
    typer.Option(metavar="PATTERN", help="Send what fits this, even if it is a secret or a link out of the folder."),
]
"""The --include option, which `kv sync` and `config apply` share."""


class Upload:
    """The files to upload from one folder. The constructor walks it, and raises SettingsError if any is unfit.

    `exclude` and `include` hold patterns in gitignore's syntax, and `exclude` wins. With `allow_keys`, a file is not
    refused for holding a private key.
    """

    def __init__(self, folder: str, exclude: list[str], include: list[str], *, allow_keys: bool = False) -> None:
        self.files: dict[str, bytes] = {}
        """The content of each file, by its path relative to the folder."""
        self._excluded = KeyPatterns([*exclude, ".git"])
        self._included = KeyPatterns(include)
        self._allow_keys = allow_keys
        self._refusals: list[str] = []
        self._size = 0
        self._walk(folder, "", _real(folder), "", ())
        if self._refusals:
            unshown = len(self._refusals) - _SHOWN_REFUSALS
            listing = "\n".join(self._refusals[:_SHOWN_REFUSALS]) + (f"\n…and {unshown} more." if unshown > 0 else "")
            raise SettingsError(
                f"{listing}\nNothing was changed. Leave such a file out with --exclude PATTERN, "
                "or send it with --include PATTERN."
            )

    def _walk(self, folder: str, prefix: str, top: Path, top_key: str, ancestors: tuple[Path, ...]) -> None:
        """Read a folder whose keys start with `prefix`. `ancestors` are the real paths of the folders above it.

        `top` is the real folder that links must stay in, and `top_key` is its key. That is the uploaded folder or,
        behind a link that was included, the link's target. Including the link does not include the secrets behind it.
        """
        if _real(folder) in ancestors:
            raise SettingsError(f"The link {shown(folder)} leads in a circle. Remove it. Nothing was changed.")
        for name in _names_in(folder):
            path = os.path.join(folder, name)
            key = prefix + name + ("/" if os.path.isdir(path) else "")
            if self._excluded.covers(key):
                continue
            if not (os.path.isdir(path) or os.path.isfile(path)):
                raise SettingsError(
                    f"{shown(path)} is a broken link, or not a file. Remove it, or leave it out with --exclude. "
                    "Nothing was changed."
                )
            real = _real(path)
            is_included = self._included.covers(key, below=top_key)
            if not is_included and not real.is_relative_to(top):
                self._refusals.append(f"{shown(path)} is a link that leads out of the folder, to {shown(real)}.")
            elif os.path.isdir(path):
                inner_top = (top, top_key) if real.is_relative_to(top) else (real, key)
                self._walk(path, key, *inner_top, (*ancestors, _real(folder)))
            elif is_included:
                self._read(path, key)
            elif _is_named_like_a_secret(key, real, top):
                self._refusals.append(f"{shown(path)} looks like a secret, by its name or that of its target.")
            elif _PRIVATE_KEY.search(self._read(path, key)) and not self._allow_keys:
                self._refusals.append(f"{shown(path)} holds a private key.")

    def _read(self, path: str, key: str) -> bytes:
        self.files[key] = read_bytes(path)
        self._size += len(key) + len(self.files[key])
        if self._size > MAX_FOLDER:
            raise SettingsError(
                f"With {shown(path)} the folder holds over {MAX_FOLDER >> 20} MiB. Is it the right one?"
            )
        return self.files[key]


def _is_named_like_a_secret(key: str, real: Path, top: Path) -> bool:
    """Judge a file by its key and by its real path, because a link with a harmless name may lead to a secret.

    The name of the folder `top` counts only if it is hidden, as `~/.aws` is. A folder `prod.env` is no secret.
    """
    target = real.relative_to(top.parent if top.name.startswith(".") else top)
    return any(SECRET_NAMES.covers(name.lower()) for name in (key, target.as_posix()))


def _real(path: str) -> Path:
    return Path(os.path.realpath(path))


def _names_in(folder: str) -> list[str]:
    try:
        names = sorted(os.listdir(folder))
    except OSError as error:
        raise SettingsError(f"Cannot list {shown(folder)}: {error.strerror}. Nothing was changed.") from None
    # In a mounted ConfigMap, each file is a link into `..data`, which is a link to a folder such as `..2026_01_31`.
    # Those two are Kubernetes' own, and would upload every file twice more.
    is_config_map = os.path.islink(os.path.join(folder, "..data"))
    return [name for name in names if not (is_config_map and name.startswith(".."))]
