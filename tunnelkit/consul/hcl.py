"""A reader for HCL as `consul config write` takes it, which is version 1 of the language. It does no I/O.

The Python libraries for HCL either read version 2, or give other values than Consul does for escapes, heredocs and
octal numbers. The grammar is small:

    fields = { key ( "=" value | block ) [ "," ] }
    block  = { key } "{" fields "}"
    value  = string | heredoc | number | "true" | "false" | "{" fields "}" | "[" value, … "]"

No message quotes a value, because a value may be a secret.
"""

import logging
import re
from typing import NoReturn

from tunnelkit.consul.origins import FromFile, LocatedKey, at_line
from tunnelkit.errors import SettingsError

log = logging.getLogger("tunnelkit.consul")

MAX_TOKENS = 100_000
"""The most names, values and marks in one file. It allows thousands of intentions, and bounds the parser's time."""

MAX_NESTING = 100
"""How deep blocks and lists may nest. It keeps the parser well within Python's limit on recursion."""

_TOKEN = re.compile(
    r"""
      (?P<number>  -?(?: 0[xX][0-9a-fA-F]+ | (?:[0-9]++\.?[0-9]*+|\.[0-9]+)(?:[eE][-+]?[0-9]+)? )(?![\w.-]) )
    | (?P<boolean> (?:true|false)(?![\w.-]) )
    | (?P<word>    [^\W\d][\w.-]* )
    | (?P<heredoc> <<(?P<dash>-?)(?P<tag>\w+)\n (?P<body>(?:.*\n)*?) (?P<indent>[ \t]*+)(?P=tag)(?=\n|\Z) )
    | (?P<string>  " )
    | (?P<mark>    [][{}=,] )
    | (?P<end>     \Z )
    """,
    re.VERBOSE,
)
_BLANK = re.compile(r"(?:[ \t\r\n]+|(?:#|//).*|/\*(?s:.*?)\*/)++")
_STRING_PIECE = re.compile(
    r"""
      [^"\\$\n]+ | \$(?!\{)
    | (?P<interpolation> \$\{ )
    | (?P<byte>    \\(?: [abfnrtv"\\] | x[0-9a-fA-F]{2} | [0-3][0-7]{2} ) )
    | (?P<unicode> \\(?: u[0-9a-fA-F]{4} | U00(?:0[0-9a-fA-F]|10)[0-9a-fA-F]{4} ) )
    """,
    re.VERBOSE,
)
_UNQUOTED = "A value needs double quotes, unless it is a number, true or false"
_UNFINISHED = {
    "/*": "The comment is never closed",
    "<<": "A heredoc starts with <<TAG and ends with TAG, each at the very end of a line, with no space after it",
}


def parse(text: str, file: str) -> FromFile:
    """Return the object that an HCL file holds, with keys that know their lines. Raises SettingsError, naming the line.

    A block is an object, and repeated blocks are a list of objects.
    """
    scanner = _Scanner(text.replace("\r\n", "\n"), file)
    if scanner.kind in ("{", "["):
        scanner.fail("JSON cannot have comments. Remove those before this line, or write HCL")
    return FromFile(file, _fields(scanner, ()))


class _Scanner:
    """A cursor over the tokens of a file. Its attributes describe the current token, and `advance` moves on."""

    kind: str
    """A mark itself, such as `{`, or else the name of a group of `_TOKEN`."""
    value: object

    def __init__(self, text: str, file: str) -> None:
        self.file = file
        self.line = 1
        self._text = text
        self._start = self._end = self._count = 0
        self.advance()

    def advance(self) -> None:
        blank = _BLANK.match(self._text, self._end)
        start = blank.end() if blank else self._end
        # The end of the file keeps the line of the last token, which is where something is missing.
        if start < len(self._text):
            self.line += self._text.count("\n", self._start, start)
            self._count += 1
        if self._count > MAX_TOKENS:
            self.fail(f"The file has more than {MAX_TOKENS:,} names, values and marks")
        token = _TOKEN.match(self._text, start)
        if token is None:
            stray = self._text[start]
            problem = _UNQUOTED if stray.isdecimal() else f"The character {stray!a} cannot start a name or a value here"
            self.fail(_UNFINISHED.get(self._text[start : start + 2], problem))
        self._start, self._end = token.span()
        self.kind = token["mark"] or str(token.lastgroup)
        self.value = self._value_of(token)

    def skip(self, mark: str) -> bool:
        """Move past the current token if it is this mark, and return whether it was."""
        if found := self.kind == mark:
            self.advance()
        return found

    def fail(self, problem: str, line: int | None = None) -> NoReturn:
        raise SettingsError(f"{at_line(self.file, line or self.line)}{problem}.")

    def _value_of(self, token: re.Match[str]) -> object:
        if token["number"]:
            return self._number(token[0])
        if token["boolean"]:
            return token[0] == "true"
        if token["heredoc"]:
            return _heredoc(token)
        return self._string() if token["string"] else token[0]

    def _number(self, text: str) -> int | float:
        digits = text.removeprefix("-").lower()
        base = 16 if digits.startswith("0x") else 8 if digits.startswith("0") else 10
        try:
            return int(text, base) if base == 16 or digits.isdecimal() else float(text)
        except ValueError:
            self.fail("The number is too long, or starts with 0 and is not octal")

    def _string(self) -> str:
        """Read from after an opening quote to after the closing one, and return the value in between."""
        # The value is built from bytes, because that is what the hexadecimal and octal escapes stand for.
        value = bytearray()
        while piece := _STRING_PIECE.match(self._text, self._end):
            self._end = self._end_of_interpolation() if piece["interpolation"] else piece.end()
            text = self._text[piece.start() : self._end]
            if piece["byte"] or piece["unicode"]:
                text = text.encode().decode("unicode_escape")
            value += text.encode("latin-1" if piece["byte"] else "utf-8", "surrogatepass")
        if self._text.startswith("\\", self._end):
            self.fail("The string has an unknown escape. Write a backslash as two")
        if not self._text.startswith('"', self._end):
            self.fail("The string is not closed on its line")
        self._end += 1
        return value.decode(errors="surrogateescape")

    def _end_of_interpolation(self) -> int:
        """Return where the `${` at the cursor is closed. HCL keeps all in between as it is, even quotes."""
        depth = 0
        for brace in re.compile("[{}]").finditer(self._text, self._end):
            depth += 1 if brace[0] == "{" else -1
            if not depth:
                return brace.end()
        self.fail("The string has a '${' that is never closed")


def _heredoc(token: re.Match[str]) -> str:
    """Return a heredoc's lines. After `<<-` they lose the closing tag's indentation, but only if they all have it."""
    if not token["dash"]:
        return token["body"] + token["indent"]
    lines = token["body"].split("\n")[:-1]
    indent = token["indent"] if all(line.startswith(token["indent"]) for line in lines) else ""
    return "".join(line.removeprefix(indent) + "\n" for line in lines)


_Enclosing = tuple[tuple[str, int], ...]
"""The kind and the line of each bracket or label that the parser is inside, with the innermost last."""


def _fields(scanner: _Scanner, enclosing: _Enclosing) -> dict[str, object]:
    """Parse the fields of an object and its closing brace or, at the top, those of the whole file."""
    fields: dict[str, object] = {}
    while not scanner.skip("}" if enclosing else "end"):
        key = _key(scanner, enclosing)
        value = _value(scanner, enclosing) if scanner.skip("=") else _block(scanner, enclosing)
        earlier = fields.pop(key, None)
        if isinstance(earlier, dict | list) and isinstance(value, dict | list):
            merged = earlier if isinstance(earlier, list) else [earlier]
            merged += value if isinstance(value, list) else [value]
            value = merged
        elif earlier is not None and not enclosing and key.lower() == "kind":
            scanner.fail("A second entry starts here. Put each in a file of its own", key.line)
        elif earlier is not None:
            log.warning("%s%a is given again, and only this value counts.", at_line(scanner.file, key.line), key)
        fields[key] = value
        scanner.skip(",")
    return fields


def _key(scanner: _Scanner, enclosing: _Enclosing) -> LocatedKey:
    if scanner.kind not in ("word", "string"):
        _fail_as_unexpected(scanner, enclosing)
    key = LocatedKey(scanner.value)
    key.line = scanner.line
    scanner.advance()
    return key


def _block(scanner: _Scanner, enclosing: _Enclosing) -> object:
    """Parse what follows a key that has no `=`. Each label before the brace is an object around what follows it."""
    if scanner.kind == "{":
        return _value(scanner, enclosing)
    label = _key(scanner, enclosing)
    return {label: _block(scanner, _enter(scanner, enclosing))}


def _value(scanner: _Scanner, enclosing: _Enclosing) -> object:
    kind, value = scanner.kind, scanner.value
    if kind == "word":
        scanner.fail(_UNQUOTED)
    if kind in ("}", "]", "=", ",", "end"):
        _fail_as_unexpected(scanner, enclosing)
    inside = _enter(scanner, enclosing)
    scanner.advance()
    if kind == "{":
        return _fields(scanner, inside)
    return _items(scanner, inside) if kind == "[" else value


def _items(scanner: _Scanner, enclosing: _Enclosing) -> list[object]:
    """Parse the items of a list and its closing bracket. As in Consul, spare commas do no harm."""
    items = []
    while not scanner.skip("]"):
        if not scanner.skip(","):
            items.append(_value(scanner, enclosing))
            if scanner.kind not in (",", "]"):
                _fail_as_unexpected(scanner, enclosing)
    return items


def _enter(scanner: _Scanner, enclosing: _Enclosing) -> _Enclosing:
    if len(enclosing) == MAX_NESTING:
        scanner.fail(f"Blocks and lists are nested more than {MAX_NESTING} deep")
    return (*enclosing, (scanner.kind, scanner.line))


def _fail_as_unexpected(scanner: _Scanner, enclosing: _Enclosing) -> NoReturn:
    if scanner.kind != "end":
        what = repr(scanner.kind) if len(scanner.kind) == 1 else "This name or value"
        scanner.fail(f'{what} is not expected here. Write Name = "value", and commas between items')
    for kind, line in reversed(enclosing):
        if kind in ("{", "["):
            scanner.fail(f"This {kind!r} is never closed", line)
    scanner.fail("The file ends too soon")
