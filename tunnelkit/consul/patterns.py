"""Matching keys against patterns in gitignore's syntax, as `--exclude` and `--include` do. This module does no I/O.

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


class KeyPatterns:
    """A list of patterns, of which the last that fits decides. The constructor raises SettingsError for a bad one."""

    def __init__(self, patterns: Iterable[str]) -> None:
        self._spec = pathspec.PathSpec.from_lines("gitignore", [])
        # A string is iterable too, and would be taken for one pattern a letter.
        for pattern in [patterns] if isinstance(patterns, str) else patterns:
            try:
                lines = [line for line in str.splitlines(pattern) if line.strip() and not line.startswith("#")]
                self._spec += pathspec.PathSpec.from_lines("gitignore", map(_marked, lines))
            except (TypeError, ValueError, re.error):
                raise SettingsError(
                    f"The pattern {shown(pattern)} would fit nothing. "
                    "Write it as a string, as in .gitignore: *.swp, cache/ or /notes.txt."
                ) from None

    def covers(self, key: str, below: str = "") -> bool:
        """Whether the patterns fit a relative key, or a folder that it is in. A key that ends in a slash is a folder.

        If the key starts with the folder `below`, a pattern that fits only that folder or one above it does not count.
        """
        paths = [key[: slash.start()] + _FOLDER_END for slash in re.finditer("/", key) if slash.start() >= len(below)]
        if key and not key.endswith("/"):
            paths.append(key + _FILE_END)
        return bool(self._spec.patterns) and any(map(self._spec.match_file, paths))


def _marked(line: str) -> str:
    """Return the same pattern, for paths whose end is marked. Raises ValueError for one that no path can fit."""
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


SECRET_NAMES = KeyPatterns(
    [
        # These also fit an editor's copies, such as `.env~` and `.env.swp`.
        *[".env", ".env[.~_-]*", r"\#.env*", "*.env", "*.env~", "*.env.bak", "*.env.sw?", "*.env.local", ".envrc*"],
        *["[._]netrc*", ".pgpass*", ".my.cnf", ".git-credentials", ".npmrc", ".pypirc", ".s3cfg", ".dockercfg"],
        *[".vault-token", ".consul-token", ".terraformrc", "*.tfrc.json", "*.tfstate", "*.tfstate.*", "kubeconfig"],
        *["id_rsa*", "id_dsa*", "id_ecdsa*", "id_ed25519*", "*.key", "*.ppk", "*.p12", "*.pfx", "*.jks", "*.keytab"],
        *["*.kdbx", "**/.docker/config.json"],
        *[".ssh/", ".aws/", ".azure/", ".gnupg/", ".kube/", ".terraform/", ".git/", ".hg/", ".svn/"],
        *["!*.pub", "!*.example", "!*.sample", "!*.template", "!*.dist"],
    ]
)
"""The names, in lower case, of files that usually hold credentials, and of folders that hold those or a history."""

LEFTOVERS = KeyPatterns(
    ["*.sw[op]", "*~", r"\#*#", ".#*", "*.bak", "*.orig", "*.rej", ".ds_store", "thumbs.db", ".idea/", ".vscode/"]
)
"""The names, in lower case, of files that an editor or a tool has probably left behind."""
