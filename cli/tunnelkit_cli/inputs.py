"""Reading the files, and the stdin, that `consul`, `fleet` and `terraform` are given. It raises only SettingsError."""

import contextlib
import json
import sys
from collections.abc import Iterator
from typing import Any

import webencodings

from tunnelkit.errors import SettingsError
from tunnelkit.model.secrets import shown

MAX_FILE = 16 * 1024 * 1024


def read_bytes(path: str) -> bytes:
    """A file, or stdin for `-`."""
    try:
        with contextlib.nullcontext(sys.stdin.buffer) if path == "-" else open(path, "rb") as file:
            data = file.read(MAX_FILE + 1)
    except OSError as error:
        raise SettingsError(f"Cannot read {shown(path)}: {error.strerror}. Nothing was changed.") from None
    if len(data) > MAX_FILE:
        raise SettingsError(f"{shown(path)} is larger than {MAX_FILE >> 20} MiB. Nothing was changed.")
    return data


def read_text(path: str) -> str:
    data = read_bytes(path)
    try:
        return webencodings.decode(data, "utf-8", "strict")[0]
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise SettingsError(f"Line {line} of {shown(path)} is not UTF-8. Save the file as UTF-8.") from None


@contextlib.contextmanager
def about(path: str) -> Iterator[None]:
    """Name the file that a refusal is about."""
    try:
        yield
    except SettingsError as error:
        raise SettingsError(f"{shown(path)}: {error}") from None


def parse_json(text: str) -> Any:
    """Strict JSON. The errors quote no value, as one may be a secret."""

    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        seen: dict[str, Any] = {}
        for key, value in pairs:
            if key in seen:
                raise SettingsError(f"The key {shown(key)} is given twice in one object. Keep one.")
            seen[key] = value
        return seen

    try:
        return json.loads(text, object_pairs_hook=unique)
    except RecursionError:
        problem = "it is nested too deeply"
    except ValueError as error:
        problem = str(error)
    raise SettingsError(f"It is not valid JSON: {problem}.")
