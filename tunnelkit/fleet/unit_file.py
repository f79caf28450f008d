"""Reading unit files as fleet does. This module does no I/O.

fleet stores the options as text and parses that again, so the rule here is that what `parse_unit` returns survives the
round trip. A line that would not survive it, or that fleet would silently drop, is refused.
"""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple, NoReturn

from tunnelkit.errors import SettingsError

MAX_UNIT = 1024 * 1024
"""The longest unit file, in characters. Real ones have a few thousand, so a longer one is the wrong file."""

MAX_LINE = 2047
"""The longest line that fleet's parser takes, in bytes."""

_NOT_TEXT = re.compile("[\0-\x08\x0b-\x1f\x7f\ud800-\udfff\ufeff]")
_SECTION_HEADER = re.compile(r"\[([^][\s](?:[^][\n]*[^][\s])?)\]")
"""A name in brackets, on one line, with no bracket inside it and no space at either end."""


class Option(NamedTuple):
    """One Name=Value of a unit file, with its section. A continued value keeps its backslashes and line breaks."""

    section: str
    name: str
    value: str


def parse_unit(text: str) -> list[Option]:
    """Return a unit file's options, grouped by section as fleet keeps them. Raises SettingsError, naming the line."""
    if not isinstance(text, str) or len(text) > MAX_UNIT:
        raise SettingsError(f"A unit file is text, of at most {MAX_UNIT} characters.")
    text = text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    bad = _NOT_TEXT.search(text)
    if bad:
        number = text.count("\n", 0, bad.start()) + 1
        _refuse(number, f"holds the character {bad[0]!a}. Save the file as plain UTF-8")

    options = []
    section = None
    for number, raw in _logical_lines(text):
        line = raw.strip()
        if line.startswith("["):
            section = _parse_header(number, line)
        elif line and not line.startswith(("#", ";")):
            options.append(_parse_option(number, raw, section))
    if not options:
        raise SettingsError(
            "The unit file has no options. It needs a section, such as [Service], and Name=Value lines."
        )
    return [option for group in _grouped(options).values() for option in group]


def unit_text(options: Iterable[Option]) -> str:
    """Return the text that fleet stores for these options. Its SHA-1 is the unit's hash."""
    sections = []
    for section, group in _grouped(options).items():
        lines = "".join(f"{option.name}={option.value}\n" for option in group)
        sections.append(f"[{section}]\n{lines}")
    return "\n".join(sections)


def _parse_header(number: int, line: str) -> str:
    """Return the name of the section that this line opens."""
    header = _SECTION_HEADER.fullmatch(line)
    if not header:
        _refuse(number, "is not a section header. Write [Name], alone on its line")
    _check_length(number, line)
    return header[1]


def _parse_option(number: int, raw: str, section: str | None) -> Option:
    """Parse the option on a logical line. `raw` is not stripped, because a space after a last backslash matters."""
    name, equals, value = raw.partition("=")
    name = name.strip()
    value = value.strip()
    if not equals or not re.fullmatch(r"\S+", name):
        _refuse(number, "is not Name=Value. If it continues the line above, end that one with a backslash")
    if section is None:
        _refuse(number, "comes before any section, so fleet would drop it. Put it under one, such as [Unit]")
    if value.endswith("\\"):
        if not raw.endswith("\\"):
            last = number + raw.count("\n")
            _refuse(last, "has a space after its backslash, which fleet misreads. Remove the space")
        # The value continues into a blank line. That line is kept, or fleet would join the next option to this one.
        value += "\n"
    _check_length(number, f"{name}={value}")
    return Option(section, name, value)


def _logical_lines(text: str) -> Iterator[tuple[int, str]]:
    """Yield each line's number, and its text together with its continuations, which end at any blank line.

    Backslashes and line breaks stay in the text. Comments continue too.
    """
    pending: list[str] = []
    # The added blank line ends a continuation that the file leaves open.
    for number, line in enumerate([*text.split("\n"), ""], 1):
        start = number - len(pending)
        if line.strip():
            pending.append(line)
        if pending and not line.endswith("\\"):
            yield start, "\n".join(pending)
            pending = []


def _grouped(options: Iterable[Option]) -> dict[str, list[Option]]:
    groups: dict[str, list[Option]] = {}
    for option in options:
        groups.setdefault(option.section, []).append(option)
    return groups


def _check_length(number: int, text: str) -> None:
    for offset, line in enumerate(text.split("\n")):
        if len(line.encode()) > MAX_LINE:
            _refuse(number + offset, f"is longer than fleet's {MAX_LINE} bytes. Split it with a backslash")


def _refuse(number: int, problem: str) -> NoReturn:
    raise SettingsError(f"Line {number} of the unit file {problem}.")
