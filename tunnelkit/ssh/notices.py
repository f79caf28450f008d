"""Making the text that a server or a ProxyCommand has for a person safe to show."""

import re

MAX_LINE = 4096
"""The most characters of a line that are shown. A sign-in URL can be long."""
MAX_LINES = 200
"""The most lines that one try at a hop shows. The rest are dropped."""

_ESCAPE = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|\x1b\][^\x07\x1b\n]*(?:\x07|\x1b\\)")


def safe_lines(text: str) -> list[str]:
    """Return the lines that are not blank, with nothing that a terminal would act on. QR codes keep their indent."""
    lines = _ESCAPE.sub("", text[: MAX_LINE * MAX_LINES]).splitlines()
    cleaned = ("".join(char if char.isprintable() else " " for char in line[:MAX_LINE]).rstrip() for line in lines)
    return [line for line in cleaned if line]
