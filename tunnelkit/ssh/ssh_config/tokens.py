"""The `%` tokens and `${VARIABLES}` of ssh_config values. The caller says what each token stands for."""

import os
import re
from collections.abc import Callable
from functools import cache

from tunnelkit.ssh.ssh_config.syntax import Invalid

# Each keyword takes the tokens that ssh_config(5) lists for it.
ALL_TOKENS = "CdhijkLlnpru"
PROXY_TOKENS = "hknpr"
USER_TOKENS = "dhijkLlnpu"  # %r and %C are left out, because they are made from the user name.

NAME_TOKENS = frozenset("Hhjknru")
"""The tokens that stand for a host or user name, which may come from someone other than the file's author."""

TOKEN = re.compile(r"%(.?)")
"""A token and its letter. The letter of `%%` is `%`, and that of a final `%` is empty."""

_VARIABLE = r"\$\{[^}]*\}?"


def substitute(text: str, tokens: str, lookup: Callable[[str], str], *, variables: bool) -> str:
    """Replace each of `tokens` with what `lookup` gives for its letter, and variables too if asked.

    It takes one pass, so that what a token or variable yields is never expanded again. Raises Invalid for
    any other token, and for a variable that is not set.
    """
    lookup = cache(lookup)

    def replace(found: re.Match[str]) -> str:
        if (letter := found[1]) is None:
            return _variable(found)
        if letter not in ("%", *tokens):
            raise Invalid(f"has an unknown token. It takes %{' %'.join(tokens)}; write %% for a percent sign.")
        return "%" if letter == "%" else lookup(letter)

    return re.sub(f"{TOKEN.pattern}|{_VARIABLE}" if variables else TOKEN.pattern, replace, text)


def expand_variables(text: str) -> str:
    """Replace variables, and leave tokens as they are. Raises Invalid for one that is not set."""
    return re.sub(_VARIABLE, _variable, text)


def _variable(found: re.Match[str]) -> str:
    if not re.fullmatch(r"\$\{\w+\}", found[0], re.ASCII):
        raise Invalid("has a malformed variable. Write it as ${NAME}.")
    if (value := os.environ.get(found[0][2:-1])) is None:
        raise Invalid(f"uses {found[0]}, which is not set. Set it, or write the value out.")
    return value
