"""Bytes to lines, and a line to its keyword and arguments. No I/O.

A message never quotes the text that it is about: the file may be a private key, given by mistake.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from tunnelkit.config.encoding import is_utf16
from tunnelkit.errors import SettingsError

MAX_BYTES = 4 << 20  # all files together
MAX_LINE = 16_384

_KEYWORD = re.compile(r'(?:"([^"]*)"|([^ \t=]*)[ \t]*=?)[ \t]*')
_PIECE = re.compile(r"""\\["'\\ ]|[^"'\\ \t]+|.""", re.DOTALL)


class Invalid(Exception):
    """A cause and its fix, from code that does not know which line it is working on."""


@contextmanager
def at(origin: str, subject: str = "") -> Iterator[None]:
    """Turn `Invalid` into a SettingsError that says where."""
    try:
        yield
    except Invalid as error:
        raise SettingsError(f"{origin}: {subject}{error}") from None


class Line(NamedTuple):
    keyword: str  # in lower case
    rest: str  # as written, comment included: a command is the shell's to split
    words: list[str]


def split_lines(data: bytes) -> list[str]:
    text = data.decode("utf-16", "replace") if is_utf16(data) else data.decode("utf-8", "surrogateescape")
    return re.split(r"\r\n?|\n", text)


def parse_line(text: str) -> Line | None:
    """None for a blank line or a comment."""
    if len(text) > MAX_LINE:
        raise Invalid(f"the line is longer than {MAX_LINE} characters. Is this an ssh_config file?")
    text = text.lstrip(" \t\ufeff").rstrip(" \t\r\n\f")
    if not text or text.startswith("#"):
        return None
    if "\0" in text:
        raise Invalid("the line holds a NUL byte. Give an ssh_config file, saved as UTF-8 text.")
    if text.startswith(("-----BEGIN", "---- BEGIN", "PuTTY-User-Key-File", "ssh-", "ecdsa-sha2-")):
        raise Invalid("this is a key, not an ssh_config file. Give a key with -i, and a config with -F.")
    found = _KEYWORD.match(text)
    assert found  # every part of the pattern is optional
    rest = text[found.end() :]
    return Line((found[1] or found[2] or "").lower(), rest, _split_words(rest))


def _split_words(text: str) -> list[str]:
    """Unlike in a shell, a backslash before an ordinary character stays, and `#` counts only at a word's start."""
    words: list[str] = []
    quote = ""
    between = True
    for piece in _PIECE.findall(text):
        if not quote and piece in (" ", "\t"):
            between = True
            continue
        if between:
            if piece.startswith("#"):
                break
            words.append("")
            between = False
        if piece == quote:
            quote = ""
        elif not quote and piece in ('"', "'"):
            quote = piece
        elif piece[0] == "\\" and not (quote and piece == "\\ "):
            words[-1] += piece[-1]
        else:
            words[-1] += piece
    if quote:
        raise Invalid("a quote is not closed. Close it, or put a backslash before it.")
    return words
