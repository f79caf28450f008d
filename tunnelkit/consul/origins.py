"""Where a config entry was written, so that a mistake can be given with its file and line. No I/O."""

import re
from collections.abc import Mapping

from tunnelkit.consul.kinds import fold
from tunnelkit.model.secrets import shown


class Key(str):
    """A key of an object that knows its line."""

    line: int


class FromFile(dict[str, object]):
    """A document that knows its file."""

    def __init__(self, file: str, fields: Mapping[str, object]) -> None:
        super().__init__(fields)
        self.file = file


def at_line(file: str, line: int | None) -> str:
    """The start of a message about this place."""
    if line is None:
        return f"{shown(file)}: "
    return f"{shown(file)}, line {line}: "


def at_field(document: object, path: str = "") -> str:
    """The start of a message about a field such as `Routes[1].Match`. It is empty for a document from no file."""
    if not isinstance(document, FromFile):
        return ""
    line = None
    value: object = document
    for step in re.findall(r"[^.\[\]]+", path):
        if isinstance(value, list) and step.isdecimal() and int(step) < len(value):
            value = value[int(step)]
            continue
        # Repeated blocks with labels are a list here, but one object to Consul.
        parts = value if isinstance(value, list) else [value]
        fields = {key: item for part in parts if isinstance(part, dict) for key, item in part.items()}
        alike = [key for key in fields if fold(key) == fold(step)]
        # A step that is not found is passed over, as is the [0] of a list that was written as one block.
        if alike:
            key = min(alike, key=lambda key: key != step)
            value = fields[key]
            line = key.line if isinstance(key, Key) else None
    return at_line(document.file, line)
