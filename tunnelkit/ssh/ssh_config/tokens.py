"""The `%` tokens and `${VARIABLES}` of ssh_config values. The caller says what each token stands for."""

import os
import re
from collections.abc import Callable, Iterator
from functools import cache

from tunnelkit.ssh.ssh_config.syntax import Invalid

# Each keyword takes the tokens that ssh_config(5) lists for it.
ALL_TOKENS = "CdhijkLlnpru"
PROXY_TOKENS = "hknpr"
USER_TOKENS = "dhijkLlnpu"  # %r and %C are left out, because they are made from the user name.
KEY_TOKENS = "fHIKt"  # Only KnownHostsCommand takes these.

NAME_TOKENS = "Hhjknru"
"""The tokens that stand for a host or user name, which may come from someone other than the file's author."""

_TOKEN = r"%.?"
_VARIABLE = r"\$\{[^}]*\}?"


def substitute(text: str, tokens: str, lookup: Callable[[str], str], *, variables: bool) -> str:
    """Replace each of `tokens` with what `lookup` gives for its letter, and variables too if asked.

    It takes one pass, so that what a token or variable yields is never expanded again. Raises Invalid for
    any other token, and for a variable that is not set.
    """
    lookup = cache(lookup)

    def replace(found: re.Match[str]) -> str:
        if found[0].startswith("$"):
            return _variable(found[0])
        letter = found[0][1:]
        if letter == "%":
            return "%"
        if not letter or letter not in tokens:
            raise Invalid(f"has an unknown token. It takes %{' %'.join(tokens)}; write %% for a percent sign.")
        return lookup(letter)

    return re.sub(f"{_TOKEN}|{_VARIABLE}" if variables else _TOKEN, replace, text)


def substitute_except(text: str, tokens: str, lookup: Callable[[str], str], *, kept: str) -> str:
    """Expand `text` but for the `kept` tokens, so that a later `substitute` of those finishes the job.

    Every other percent sign is doubled in the result, so the later pass does not expand what this one yields.
    """

    def replace(found: re.Match[str]) -> str:
        if found[0] in (f"%{letter}" for letter in kept):
            return found[0]
        return substitute(found[0], tokens + kept, lookup, variables=True).replace("%", "%%")

    return re.sub(f"{_TOKEN}|{_VARIABLE}", replace, text)


def find_tokens(text: str) -> Iterator[tuple[str, slice]]:
    """Yield the letter and place of each token. The letter of `%%` is `%`, and that of a final `%` is empty."""
    for found in re.finditer(_TOKEN, text):
        yield found[0][1:], slice(*found.span())


def expand_variables(text: str) -> str:
    """Replace variables, and leave tokens as they are. Raises Invalid for one that is not set."""
    return re.sub(_VARIABLE, lambda found: _variable(found[0]), text)


def _variable(reference: str) -> str:
    if not re.fullmatch(r"\$\{\w+\}", reference, re.ASCII):
        raise Invalid("has a malformed variable. Write it as ${NAME}.")
    value = os.environ.get(reference[2:-1])
    if value is None:
        raise Invalid(f"uses {reference}, which is not set. Set it, or write the value out.")
    return value
