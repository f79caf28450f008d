"""tunnelkit.toml as a TOML document: reading it within limits, and the names of its entries.

What the entries mean is in file.py, which needs pydantic. Finding out whose tunnel a name is needs only this.
"""

import os
import re
import tomllib
from typing import NamedTuple

import webencodings

from tunnelkit.config.project import DEFAULT_FILE, check_owners, find_file
from tunnelkit.errors import SettingsError
from tunnelkit.model.addresses import local_path
from tunnelkit.model.names import suggestion
from tunnelkit.model.secrets import shown
from tunnelkit.runtime import files

FORMAT_VERSION = 1
MAX_FILE = 1024 * 1024
MAX_KEY_PARTS = 16
"""The most parts that a dotted key may have. tomllib needs time and memory in the square of that number."""
MAX_ITEMS = 100_000
"""The most keys, tables and lists that a file may have. tomllib needs about 1 KiB for each table."""

# Each alternative also matches a string that is never closed, so the search never backtracks.
_STRING_OR_COMMENT = re.compile(
    r'"""(?:[^"\\]+|\\.?|"(?!""))*"{0,5}|"(?:[^"\\\n]+|\\.?)*"?'
    r"|'{3}(?:[^']+|'(?!''))*'{0,5}|'[^'\n]*'?|#[^\n]*",
    re.DOTALL,
)
_LONG_KEY = re.compile(r"\.[^.=,\n]*" * MAX_KEY_PARTS)
_TYPOGRAPHY = re.compile("[\u00a0\u2000-\u200f\u2018-\u201f\u202f\u3000\ufeff]")
_ESCAPE_ERRORS = ("Invalid hex value", "Unescaped", "Escaped character")
_TOP_KEYS = ("version", "defaults", "tunnels")


class Document(NamedTuple):
    """The tables of a file, whose content has not been checked. `path` is as messages show it."""

    path: str
    defaults: dict[str, object]
    entries: dict[str, dict[str, object]]


def read_document(given: str | None) -> Document:
    """Read the file that was `given` or is found. Raises SettingsError unless it has the shape of a tunnelkit.toml."""
    path = find_file(given) or DEFAULT_FILE
    top = _load(path, is_named=bool(given))
    for key, value in top.items():
        if key not in _TOP_KEYS:
            hint = suggestion(key.strip().lower(), _TOP_KEYS if isinstance(value, dict) else ["version"])
            hint = hint or " It belongs under [tunnels.NAME]."
            raise SettingsError(f"Unknown key {shown(key)} in {path}.{hint}")
    if top.get("version", FORMAT_VERSION) not in (FORMAT_VERSION, str(FORMAT_VERSION)):
        raise SettingsError(f"{path}: this tunnelkit reads only version = {FORMAT_VERSION}. Upgrade tunnelkit.")
    entries = {}
    for name, table in _table(top.get("tunnels", {}), f"tunnels in {path}").items():
        if isinstance(table, list) and table and isinstance(table[0], dict):
            raise SettingsError(f"{shown(name)} is a list of tables in {path}. Write [tunnels.NAME], not [[…]].")
        if not isinstance(table, dict):
            raise SettingsError(f"{shown(name)} is directly under [tunnels] in {path}. Put it under [tunnels.NAME].")
        entries[name] = table
    return Document(path, _table(top.get("defaults", {}), f"[defaults] of {path}"), entries)


def entry_names(given: str | None = None) -> list[str]:
    """Return the names of the file's entries, for a hint. There are none if it cannot be read."""
    try:
        return list(read_document(given).entries)
    except SettingsError:
        return []


def _load(path: str, is_named: bool) -> dict[str, object]:
    try:
        if is_named:  # A command reads its file several times, and this keeps what a pipe gives only once.
            data = files.read(local_path(path), MAX_FILE)
        else:
            with open(local_path(path), "rb") as file:
                # In a shared folder, another user may have put a file here since the search.
                check_owners(path, [os.fstat(file.fileno()).st_uid])
                data = file.read(MAX_FILE + 1)
    except (OSError, ValueError) as error:
        why = error.strerror if isinstance(error, OSError) else error
        raise SettingsError(
            f"Cannot read {shown(path)} to find the tunnel: {why}. Name the file with -f (`file` in Python)."
        ) from None
    if len(data) > MAX_FILE:
        raise SettingsError(f"{path} is larger than {MAX_FILE} bytes, so it is not a tunnelkit.toml.")
    try:
        text = webencodings.decode(data, "utf-8", "strict")[0]
        text = text.replace("\r\n", "\n").replace("\r", "\n")
        check_cost(text, path)
        return tomllib.loads(text)
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        problem = f"line {line} is not UTF-8. Save the file as UTF-8"
    except RecursionError:
        problem = "it is nested too deeply"
    except ValueError as error:
        problem = str(error)
        at = re.search(r"at line (\d+)", problem)
        written = text.split("\n")[int(at[1]) - 1] if at else ""
        if _TYPOGRAPHY.search(written):
            problem += ". That line has a curly quote or an invisible character, as text from a web page may: retype it"
        elif "\\" in written and problem.startswith(_ESCAPE_ERRORS):
            problem += ". In double quotes a backslash starts an escape: put a Windows path in single quotes"
    # Raised out here: both errors above carry the whole document, secrets and all.
    raise SettingsError(f"{path} is not valid TOML: {problem}.")


def check_cost(text: str, path: str) -> None:
    """Raise SettingsError for TOML that would take tomllib many seconds or hundreds of megabytes to parse."""
    structure = _STRING_OR_COMMENT.sub(lambda match: "\n" * match[0].count("\n"), text)
    if found := _LONG_KEY.search(structure):
        line = structure.count("\n", 0, found.start()) + 1
        raise SettingsError(
            f"{path} is nested too deeply: line {line} has a key of more than {MAX_KEY_PARTS} dotted parts. "
            "If that is a value, put it in quotes."
        )
    if sum(map(structure.count, ".=[{")) > MAX_ITEMS:
        raise SettingsError(f"{path} has more than {MAX_ITEMS} keys, tables and lists. Split it into several files.")


def _table(value: object, where: str) -> dict[str, object]:
    if not isinstance(value, dict):
        raise SettingsError(f"{where} must be a table, as in [tunnels.NAME] or [defaults].")
    return value
