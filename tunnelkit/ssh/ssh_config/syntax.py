"""The syntax of ssh_config: from bytes to lines, and from a line to its keyword and arguments. It does no I/O.

An error message never quotes the text that it is about, because the file may be a private key given by mistake.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import webencodings

from tunnelkit.errors import SettingsError

MAX_BYTES = 4 << 20
"""The most that all files may hold together. It fits tens of thousands of hosts, and stops `-F /dev/zero`."""

MAX_FILES = 1000
"""How many files one pass may include. Nested patterns multiply, and empty files never reach MAX_BYTES."""

MAX_LINE = 16_384
"""The longest line, in characters. It is far more than any command needs, and bounds the work of each pattern."""

_KEYWORD = re.compile(r'(?:"([^"]*)"|([^ \t=]*)[ \t]*=?)[ \t]*')
# A piece of a word is an escaped character, a quoted run, or an ordinary character. A lone quote is an unclosed one.
_PIECE = r"""\\["'\\ ]|"(?:\\["'\\]|[^"])*+"|'(?:\\["'\\]|[^'])*+'|[^"'\\ \t]+|\\"""
_WORD = re.compile(rf"""(?:{_PIECE})++|["']""")
_KEY_OPENINGS = ("-----BEGIN", "---- BEGIN", "PuTTY-User-Key-File", "ssh-", "ecdsa-sha2-")


class Invalid(Exception):
    """A mistake in ssh_config and its fix, raised by code that does not know the line. `at` adds the line."""


@contextmanager
def about(subject: str) -> Iterator[None]:
    """Put `subject`, which is usually a keyword, before the message of an `Invalid`."""
    try:
        yield
    except Invalid as error:
        raise Invalid(f"{subject} {error}") from None


@contextmanager
def at(origin: str, subject: str = "") -> Iterator[None]:
    """Turn `Invalid` into a SettingsError that starts with the `origin`, and then the `subject` if one is given."""
    try:
        yield
    except Invalid as error:
        raise SettingsError(f"{origin}: {subject} {error}" if subject else f"{origin}: {error}") from None


class Line(NamedTuple):
    """A line's keyword in lower case, and what follows it in two forms."""

    keyword: str
    rest: str
    """The text as written, with any comment, because a command is the shell's to split."""
    words: list[str]
    """The text split into words, without quotes or a comment."""


def split_lines(data: bytes, path: str) -> list[str]:
    """Return the lines of a file. Bytes that are not UTF-8 are kept, because they may be part of a file's name."""
    try:
        text = webencodings.decode(data, "utf-8", "surrogateescape")[0]
    except UnicodeDecodeError:
        raise SettingsError(f"{path}: the file is damaged UTF-16 text. Save it again, as UTF-8.") from None
    return re.split(r"\r\n?|\n", text)


def parse_line(text: str) -> Line | None:
    """Split a line, or return None for a blank line or a comment. Raises Invalid."""
    if len(text) > MAX_LINE:
        raise Invalid(f"the line is longer than {MAX_LINE} characters. Is this an ssh_config file?")
    text = text.lstrip(" \t\ufeff").rstrip(" \t\r\n\f")
    if not text or text.startswith("#"):
        return None
    if "\0" in text:
        raise Invalid("the line holds a NUL byte. Give an ssh_config file, saved as UTF-8 text.")
    if text.startswith(_KEY_OPENINGS):
        raise Invalid("this is a key, not an ssh_config file. Give a key with -i, and a config with -F.")
    found = _KEYWORD.match(text)
    assert found  # Every part of the pattern is optional.
    rest = text[found.end() :]
    keyword = found[1] or found[2] or ""
    return Line(keyword.lower(), rest, split_words(rest))


def split_words(text: str, *, comments: bool = True) -> list[str]:
    """Split `text` at the spaces outside quotes. Raises Invalid if a quote is not closed.

    Unlike in a shell, a backslash before an ordinary character stays. A `#` starts a comment only at a word's start.
    """
    words = []
    for written in _WORD.findall(text):
        if comments and written.startswith("#"):
            break
        if written in ('"', "'"):
            raise Invalid("a quote is not closed. Close it, or put a backslash before it.")
        words.append("".join(map(_unquoted, re.findall(_PIECE, written))))
    return words


def _unquoted(piece: str) -> str:
    if piece.startswith(('"', "'")):
        return re.sub(r"""\\(["'\\])""", r"\1", piece[1:-1])
    return piece[-1] if piece.startswith("\\") else piece
