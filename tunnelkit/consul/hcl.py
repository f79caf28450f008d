"""HCL as `consul config write` reads it, which is version 1 of the language. No I/O.

The grammar is pyhcl's. Its scanner is not used, because it gives other values than Consul does: it leaves most escapes
undone, takes `"a\\\\"` for an open string, drops a heredoc's last line break, and reads 010 as ten. No message quotes a
value, as one may be a secret.
"""

import functools
import logging
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NoReturn

from hcl.parser import HclParser

from tunnelkit.consul.origins import FromFile, Key, at_line
from tunnelkit.errors import SettingsError

log = logging.getLogger("tunnelkit.consul")

MAX_TOKENS = 100_000
"""Names, values and marks in one file. It allows intentions with thousands of sources, and bounds the parser's time."""

_TOKEN = re.compile(
    r"""
      (?P<blank>   [ \t\r\n]+ | (?:\#|//).* | /\*(?s:.*?)\*/ )
    | (?P<number>  -?(?: 0[xX][0-9a-fA-F]+ | (?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)? )(?![\w.-]) )
    | (?P<word>    [^\W\d][\w.-]* )
    | (?P<heredoc> <<(?P<dash>-?)(?P<tag>\w+)\n (?P<body>(?:.*\n)*?) (?P<indent>[ \t]*)(?P=tag)(?=\n|\Z) )
    | (?P<mark>    [][{}=,] )
    """,
    re.VERBOSE,
)
_STRING_PIECE = re.compile(
    r"""
      (?P<plain>  [^"\\$\n]+ | \$(?!\{) )
    | (?P<code>   \$\{ )
    | \\(?: (?P<letter>[abfnrtv"\\]) | x(?P<hex>[0-9a-fA-F]{2}) | (?P<octal>[0-3][0-7]{2})
          | (?P<unicode>u[0-9a-fA-F]{4}|U00(?:0[0-9a-fA-F]|10)[0-9a-fA-F]{4}) )
    """,
    re.VERBOSE,
)
_BRACE = re.compile("[{}]")
_ESCAPES = dict(zip('abfnrtv"\\', b'\a\b\f\n\r\t\v"\\', strict=True))
_BOOLEANS = {"true": True, "false": False}
_MARKS = {"{": "LEFTBRACE", "}": "RIGHTBRACE", "[": "LEFTBRACKET", "]": "RIGHTBRACKET", "=": "EQUAL", ",": "COMMA"}
_OPENERS = {"}": "{", "]": "["}
_UNQUOTED = "A value needs double quotes, unless it is a number, true or false"
_UNFINISHED = {
    "/*": "The comment is never closed",
    "<<": "A heredoc starts with <<TAG and ends with TAG, each at the very end of a line, with no space after it",
}


class _Word(Key):
    """Text without quotes, which can only be a key."""


@dataclass
class _Token:
    """What pyhcl's parser takes. The types are its own."""

    type: str
    value: object
    lineno: int
    text: str = ""


class _Mistake(Exception):
    def __init__(self, line: int, problem: str) -> None:
        self.line = line
        self.problem = problem


def parse(text: str, file: str) -> FromFile:
    """The object that an HCL file holds, with keys that know their lines. Raises SettingsError, naming the line.

    A block is an object, and repeated blocks are a list of them. Only one thread may call this at a time.
    """
    try:
        return FromFile(file, _parser().document(text.replace("\r\n", "\n"), file))
    except _Mistake as mistake:
        raise SettingsError(f"{at_line(file, mistake.line)}{mistake.problem}.") from None


class _Parser(HclParser):  # type: ignore[misc]  # pyhcl has no types
    """pyhcl's parser, with our tokens, our messages, and Consul's rules for a key that comes twice."""

    def document(self, text: str, file: str) -> dict[str, object]:
        self._file = file
        self._stream = _for_pyhcl(_scan(text))
        self._line = 1
        fields: dict[str, object] = self.yacc.parse(lexer=self)
        return fields

    def token(self) -> _Token | None:
        token = next(self._stream, None)
        if token:
            self._line = token.lineno
        return token

    def p_error(self, token: _Token | None) -> NoReturn:
        if token is None:
            raise _Mistake(self._line, "The file ends too soon")
        what = repr(token.text) if token.text in _MARKS else "This name or value"
        raise _Mistake(token.lineno, f'{what} is not expected here. Write Name = "value", and commas between items')

    def objectlist_flat(self, items: list[tuple[Key, object]], replace: bool) -> dict[str, object]:
        """One object from its items."""
        fields: dict[str, object] = {}
        for key, value in items:
            if isinstance(value, list):
                # The first item is the filler.
                del value[0]
            if key not in fields:
                fields[key] = value
            elif isinstance(value, dict | list) and isinstance(fields[key], dict | list):
                fields[key] = _as_list(fields[key]) + _as_list(value)
            elif replace and key.lower() == "kind":
                raise _Mistake(key.line, "A second entry starts here. Put each in a file of its own")
            else:
                log.warning(
                    "%s%s is given again, and only this value counts.", at_line(self._file, key.line), ascii(key)
                )
                del fields[key]
                fields[key] = value
        return fields


@functools.cache
def _parser() -> _Parser:
    """One parser serves every file, because building its tables takes far longer than reading one."""
    return _Parser()


def _as_list(value: object) -> list[object]:
    return value if isinstance(value, list) else [value]


def _for_pyhcl(tokens: Iterator[_Token]) -> Iterator[_Token]:
    """The tokens as pyhcl's grammar needs them. Those that it would take for a Terraform expression are mistakes."""
    opened: list[_Token] = []
    previous = _Token("COMMA", ",", 1, ",")
    for count, token in enumerate(tokens):
        in_list = bool(opened) and opened[-1].text == "["
        if count == MAX_TOKENS:
            raise _Mistake(token.lineno, f"The file has more than {MAX_TOKENS:,} names, values and marks")
        if count == 0 and token.text in _OPENERS.values():
            raise _Mistake(token.lineno, "JSON cannot have comments. Remove those before this line, or write HCL")
        if isinstance(token.value, _Word) and (in_list or previous.text == "="):
            raise _Mistake(token.lineno, _UNQUOTED)
        if token.text == "[" and previous.text != "=":
            raise _Mistake(token.lineno, "A list must follow Name =, and cannot be an item of a list")
        if token.text in _OPENERS.values():
            opened.append(token)
        elif token.text in _OPENERS and (not opened or opened.pop().text != _OPENERS[token.text]):
            raise _Mistake(token.lineno, f"This {token.text!r} closes no {_OPENERS[token.text]!r}")
        # Commas between fields are optional, and pyhcl takes no last one at the top, so they are not passed on.
        if token.text != "," or in_list or previous.text in (",", "=", "{"):
            yield token
        if token.text == "[":
            # The grammar reads a list of any items only if the first is a number, so each list gets one as a filler.
            yield _Token("NUMBER", 0, token.lineno)
            yield _Token("COMMA", ",", token.lineno)
        previous = token
    if opened:
        raise _Mistake(opened[-1].lineno, f"This {opened[-1].text!r} is never closed")


def _scan(text: str) -> Iterator[_Token]:
    line = 1
    start = 0
    while start < len(text):
        match = _TOKEN.match(text, start)
        if match:
            end = match.end()
            if not match["blank"]:
                yield _token(match, line)
        elif text[start] == '"':
            value, end = _string(text, start + 1, line)
            yield _Token("STRING", _on_line(Key(value), line), line)
        elif text[start].isdecimal():
            raise _Mistake(line, _UNQUOTED)
        else:
            stray = f"The character {text[start]!a} cannot start a name or a value here"
            raise _Mistake(line, _UNFINISHED.get(text[start : start + 2], stray))
        line += text.count("\n", start, end)
        start = end


def _token(match: re.Match[str], line: int) -> _Token:
    text = match[0]
    if match["mark"]:
        return _Token(_MARKS[text], text, line, text)
    if match["number"]:
        return _Token("NUMBER", _number(text, line), line)
    if match["heredoc"]:
        return _Token("STRING", _on_line(Key(_heredoc(match)), line), line)
    if text in _BOOLEANS:
        # pyhcl takes a number in a list, but no boolean.
        return _Token("NUMBER", _BOOLEANS[text], line)
    return _Token("IDENTIFIER", _on_line(_Word(text), line), line)


def _on_line(key: Key, line: int) -> Key:
    key.line = line
    return key


def _number(text: str, line: int) -> int | float:
    digits = text.removeprefix("-").lower()
    try:
        if digits.startswith("0x"):
            return int(text, 16)
        if digits.isdecimal():
            return int(text, 8 if digits.startswith("0") else 10)
        return float(text)
    except ValueError:
        raise _Mistake(line, "The number is too long, or starts with 0 and is not octal") from None


def _heredoc(match: re.Match[str]) -> str:
    """The lines of a heredoc. After `<<-` they lose the closing tag's indentation, but only if they all have it."""
    if not match["dash"]:
        return match["body"] + match["indent"]
    lines = match["body"].split("\n")[:-1]
    if all(line.startswith(match["indent"]) for line in lines):
        return "".join(line.removeprefix(match["indent"]) + "\n" for line in lines)
    return match["body"]


def _string(text: str, start: int, line: int) -> tuple[str, int]:
    """The value of the string whose opening quote is just before `start`, and where its closing quote ends."""
    # The value is built from bytes, because that is what the hexadecimal and octal escapes stand for.
    value = bytearray()
    while piece := _STRING_PIECE.match(text, start):
        end = piece.end()
        if piece["code"]:
            end = _end_of_braces(text, start, line)
        if piece["code"] or piece["plain"]:
            value += text[start:end].encode(errors="surrogatepass")
        elif piece["unicode"]:
            value += chr(int(piece["unicode"][1:], 16)).encode(errors="surrogatepass")
        elif piece["letter"]:
            value.append(_ESCAPES[piece["letter"]])
        else:
            value.append(int(piece["hex"], 16) if piece["hex"] else int(piece["octal"], 8))
        start = end
    if text.startswith("\\", start):
        raise _Mistake(line, "The string has an unknown escape. Write a backslash as two")
    if not text.startswith('"', start):
        raise _Mistake(line, "The string is not closed on its line")
    return value.decode(errors="surrogateescape"), start + 1


def _end_of_braces(text: str, start: int, line: int) -> int:
    """Where the `${` at `start` is closed. All in between is kept as it is, quotes and backslashes included."""
    depth = 0
    for brace in _BRACE.finditer(text, start):
        depth += 1 if brace[0] == "{" else -1
        if not depth:
            return brace.end()
    raise _Mistake(line, "The string has a '${' that is never closed")
