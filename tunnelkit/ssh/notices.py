"""Text that a server or a ProxyCommand has for the person who is logging in, and word of what a login waits for."""

import re
from collections.abc import Callable

from tunnelkit.model.events import Notice
from tunnelkit.ssh.chain import Hop
from tunnelkit.ssh.clock import Wait

MAX_LINE = 4096
"""A sign-in URL can be long."""
MAX_LINES = 200
"""Of one try. The rest are dropped."""
_MAX_REMEMBERED = 1000
_ESCAPE = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|\x1b\][^\x07\x1b\n]*(?:\x07|\x1b\\)")


def safe_lines(text: str) -> list[str]:
    """The lines that are not blank, with nothing in them that a terminal would act on. Indents stay, for QR codes."""
    lines = _ESCAPE.sub("", text[: MAX_LINE * MAX_LINES]).splitlines()
    cleaned = ("".join(char if char.isprintable() else " " for char in line[:MAX_LINE]).rstrip() for line in lines)
    return [line for line in cleaned if line]


class NoticeMemory:
    """What the person has been told of one hop, so that a reconnect does not repeat it."""

    def __init__(self) -> None:
        self.texts: set[str] = set()
        self.waits: set[Wait] = set()
        """Those that were mentioned since the last login."""


class Notices:
    """Owns what one try has been told, and passes on what is new."""

    def __init__(self, hop: Hop, memory: NoticeMemory, on_notice: Callable[[Notice], None]) -> None:
        self._hop = hop
        self._memory = memory
        self._on_notice = on_notice
        self._lines_left = MAX_LINES
        self.latest = ""
        """The last that the server said, on one line."""
        self.has_news = False
        """Whether the server has said anything that it had not said before."""
        self.proxy_gave_url = False

    def from_server(self, text: str, was_prompted: bool = False) -> None:
        if lines := self._accept(text):
            self.latest = " ".join(" ".join(lines).split())
            self.has_news |= self._tell(f"{self._hop.alias} says: ", lines, was_prompted)

    def from_proxy(self, text: str) -> None:
        for line in self._accept(text):  # How its output is cut into pieces differs from run to run.
            self.proxy_gave_url |= "://" in line
            self._tell("ProxyCommand: ", [line])

    def waiting(self, what: Wait) -> None:
        if what not in self._memory.waits:
            self._memory.waits.add(what)
            limit = self._hop.settings.login_timeout
            self._on_notice(Notice("", f"Waiting up to {limit:g} s for {what.value.format(self._hop)}.", is_ours=True))

    def _accept(self, text: str) -> list[str]:
        lines = safe_lines(self._hop.masked(text))[: self._lines_left]
        self._lines_left -= len(lines)
        return lines

    def _tell(self, speaker: str, lines: list[str], was_prompted: bool = False) -> bool:
        """Returns whether it was new."""
        text = "\n".join(lines)
        told = self._memory.texts
        if text in told:
            return False
        if len(told) >= _MAX_REMEMBERED:
            told.clear()
        told.add(text)
        self._on_notice(Notice(speaker, text, was_prompted=was_prompted))
        return True
