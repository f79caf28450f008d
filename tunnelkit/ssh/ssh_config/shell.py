"""The rules for which host and user names may be put into a command that a shell reads.

A name is checked and never quoted, because the command may put its own quotes around the token, and may hand the
result to a second shell, as `ssh jump nc %h %p` does. Characters fall into three groups:

- Those that are harmless in any quoting, and in any number of shells, are allowed everywhere.
- Those that can split or alter an argument, but are no operator, are allowed where the command quotes the token.
- The rest, such as `;`, `|` and the backtick, can start a command and are never allowed.
"""

import os
import re
import sys

# A word starts with a letter, a digit, punctuation that no shell acts on, or a character beyond ASCII. It may not
# start with `-`, which would make it an option. `#`, `~` and `!` act only at the start of a word.
_FIRST = r"[\w.:@%+,=/\x80-\U0010ffff]"
_LATER = rf"(?:{_FIRST}|[-#~!])"
# A backslash inside a word can only escape a harmless character. At the end it would escape the command's own text.
_WORD = re.compile(rf"{_FIRST}(?:\\*+{_LATER})*+")

# These are wildcards and braces, and `^`, which is a pipe in the oldest shells.
_INERT_IN_QUOTES = "*?[]{}^"
# Each of these starts a nested context with its own quoting rules, which `_quote_around` does not follow.
_NESTING = ("`", "$(", "${", "$'")
_PIECE = re.compile(r"""\\.|'[^']*'|"(?:\\.|[^"\\])*"|.""")
_QUOTED_ARGUMENT = re.compile(r"""['"][\w.:@%+,/\\-]*['"]""")
_END_OF_ARGUMENT = re.compile(r"""['"]?(?:\s|$)""")


def is_safe(name: str, command: str, token: slice) -> bool:
    """Return whether `name` may replace `command[token]` with no risk that a shell acts on it."""
    if not name.isprintable():
        return False
    quote = _quote_around(command, token)
    if sys.platform == "win32":  # cmd.exe acts on these even in quotes, and takes a single quote for a letter.
        if any(character in name for character in "%!^"):
            return False
        quote = quote if quote == '"' else None
    if "\\" in name and _decodes_escapes(command, quote):
        return False
    # The name of a Windows machine account ends in `$`, which is literal if nothing follows it.
    if name != "$" and _END_OF_ARGUMENT.match(command, token.stop):
        name = name.removesuffix("$")
    if not quote:
        return not name or bool(_WORD.fullmatch(name))
    inert = _INERT_IN_QUOTES + ("'" if quote == '"' else "")
    plain = "".join("_" if character in inert else character for character in name)
    return all(_WORD.fullmatch(word) for word in plain.split())


def _quote_around(command: str, token: slice) -> str | None:
    """Return the quote that encloses the token in a single argument, as in `'%r@%h'`, or None.

    Quotes around more than that, as in `sh -c 'nc %h'`, do not count, because they hold a script for another shell.
    """
    if any(opening in command[: token.start] for opening in _NESTING):
        return None
    piece = next(found[0] for found in _PIECE.finditer(command) if found.end() > token.start)
    return piece[0] if _QUOTED_ARGUMENT.fullmatch(piece) else None


def _decodes_escapes(command: str, quote: str | None) -> bool:
    r"""Return whether `\x3b` could become `;` for a second shell, as it does in `$'...'`, and unquoted in fish."""
    return "$'" in command or (not quote and os.path.basename(os.environ.get("SHELL", "")) == "fish")
