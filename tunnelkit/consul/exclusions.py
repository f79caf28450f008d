"""The keys that a sync leaves alone, by patterns in gitignore's syntax. No I/O.

pathspec lets a pattern that fits a folder fit all below it too, which with `!` gives other answers than git does. So
patterns and paths both get a last segment that marks their end, and each folder on a key's way is judged in turn.
"""

import re
from collections.abc import Iterable

import pathspec

from tunnelkit.errors import SettingsError
from tunnelkit.model.secrets import shown

_FOLDER_END = "/\0folder"
_FILE_END = "/\0file"
_ANY_END = "/\0*"


class Exclusions:
    """Owns a list of patterns, of which the last that fits decides. Raises SettingsError for a bad one."""

    def __init__(self, patterns: Iterable[str]) -> None:
        if isinstance(patterns, str):
            # A string is iterable too, and would be taken for one pattern a letter.
            patterns = [patterns]
        self._spec = pathspec.PathSpec.from_lines("gitignore", [])
        for pattern in patterns:
            if not isinstance(pattern, str):
                raise SettingsError(f"A pattern to exclude is a string, not {type(pattern).__name__}.")
            lines = [line for line in pattern.splitlines() if line.strip() and not line.startswith("#")]
            try:
                self._spec += pathspec.PathSpec.from_lines("gitignore", map(_marked, lines))
            except (ValueError, re.error):
                raise SettingsError(
                    f"The pattern {shown(pattern)} would exclude nothing. "
                    "Write it as in .gitignore: *.swp, cache/ or /notes.txt."
                ) from None

    def covers(self, key: str) -> bool:
        """Whether a key, relative to the prefix, is excluded. One that ends in a slash is a folder."""
        if not self._spec.patterns:
            return False
        paths = [key[: slash.start()] + _FOLDER_END for slash in re.finditer("/", key)]
        if key and not key.endswith("/"):
            paths.append(key + _FILE_END)
        return any(map(self._spec.match_file, paths))


def _marked(line: str) -> str:
    """The same pattern, for paths whose end is marked. Raises ValueError for one that no path can fit."""
    sign = "!" if line.startswith("!") else ""
    pattern = re.sub(r"(?<!\\) +$", "", line.removeprefix(sign))
    end = _FOLDER_END if pattern.endswith("/") else _ANY_END
    pattern = pattern.removesuffix("/")
    if not pattern or pattern.startswith(("./", "../")) or re.sub(r"\\.", "", pattern).endswith("\\"):
        raise ValueError(line)
    if "/" not in pattern:
        pattern = f"**/{pattern}"
    if pattern.endswith("/**"):
        pattern += "/*"
    return sign + pattern + end
