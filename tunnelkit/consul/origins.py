"""Finding where a field of a config entry was written, so that a message can name the file and line."""

import re
from collections.abc import Mapping

from tunnelkit.consul.kinds import fold
from tunnelkit.model.secrets import shown


class LocatedKey(str):
    """A key of an object that knows the line on which it was written."""

    line: int


class FromFile(dict[str, object]):
    """A document that knows the file from which it was read."""

    def __init__(self, file: str, fields: Mapping[str, object]) -> None:
        super().__init__(fields)
        self.file = file


def at_line(file: str, line: int | None) -> str:
    """Return the start of a message about this place."""
    return f"{shown(file)}, line {line}: " if line else f"{shown(file)}: "


def at_field(document: object, path: str = "") -> str:
    """Return the start of a message about a field such as `Routes[1].Match`, or nothing if the document has no file."""
    if not isinstance(document, FromFile):
        return ""
    key = None
    value: object = document
    for step in re.findall(r"[^.\[\]]+", path):
        if isinstance(value, list) and step.isdecimal() and int(step) < len(value):
            value = value[int(step)]
            continue
        # Repeated blocks with labels are a list here, but one object to Consul.
        parts = value if isinstance(value, list) else [value]
        fields = {name: item for part in parts if isinstance(part, dict) for name, item in part.items()}
        # A step that is not found is passed over, as is the [0] of a list that was written as one block.
        if alike := [name for name in fields if fold(name) == fold(step)]:
            key = min(alike, key=lambda name: name != step)
            value = fields[key]
    return at_line(document.file, key.line if isinstance(key, LocatedKey) else None)
