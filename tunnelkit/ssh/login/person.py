"""Putting one login's questions and notices to the person who is logging in, if there is one."""

from tunnelkit.model.events import Audience, Notice, Prompt, PromptKind
from tunnelkit.model.questions import ask
from tunnelkit.ssh.clock import DialClock, Wait
from tunnelkit.ssh.memory import HopMemory
from tunnelkit.ssh.notices import MAX_LINES, safe_lines
from tunnelkit.ssh.turns import Turns

_MAX_REMEMBERED = 1000


class Person:
    """Puts questions to the `audience`, and passes on the notices that it has not seen in an earlier dial.

    When dials to several gateways race, only the one that holds `turns` may prompt. This object stands for its dial
    there.
    """

    def __init__(self, memory: HopMemory, audience: Audience, clock: DialClock, turns: Turns) -> None:
        self._hop = memory.hop
        self._told = memory.told
        self._audience = audience
        self._clock = clock
        self._turns = turns
        self._lines_left = MAX_LINES
        self.answers = 0
        """How many questions the person has answered."""
        self.latest_notice = ""
        """The last thing that the server said, on one line."""
        self.has_news = False
        """Whether the server has said anything that it had not said in an earlier dial."""
        self.proxy_gave_url = False
        """Whether the ProxyCommand has printed a URL, which is usually one for the person to sign in at."""

    async def ask(self, kind: PromptKind, text: str, echo: bool = False) -> str | None:
        """Return the answer, or None if nobody can give one. The question waits its turn, with the clock stopped."""
        if self._hop.config.batch_mode or self._clock.expired_after is not None:
            return None
        prompt = Prompt(kind, self._hop.masked(text), self._hop.config.hostname, echo)
        had_turn = self._turns.holder is self
        try:
            with self._clock.stopped():
                await self._turns.take(self)
                answer = await ask(self._audience.on_prompt, prompt)
        finally:
            if not had_turn:
                self._turns.give_back(self)
        self.answers += answer is not None
        return answer

    def hear_server(self, text: str, was_prompted: bool = False) -> None:
        """Pass on a banner or instructions. `was_prompted` says that a prompt has shown this text already."""
        if lines := self._accept(text):
            self.latest_notice = " ".join(" ".join(lines).split())
            self.has_news |= self._tell(Notice(f"{self._hop.alias} says: ", "\n".join(lines), was_prompted))

    def hear_proxy(self, text: str) -> None:
        """Pass on a ProxyCommand's stderr. Each line is a notice, as the pieces that it arrives in vary."""
        for line in self._accept(text):
            self.proxy_gave_url |= "://" in line
            self._tell(Notice("ProxyCommand: ", line))

    def explain_wait(self, what: Wait) -> None:
        """Say what the login is waiting for, unless that has been said since the last login."""
        text = f"Waiting up to {self._hop.settings.login_timeout:g} s for {what.value.format(self._hop)}."
        self._tell(Notice("", text, is_ours=True), topic=what)

    def _accept(self, text: str) -> list[str]:
        lines = safe_lines(self._hop.masked(text))[: self._lines_left]
        self._lines_left -= len(lines)
        return lines

    def _tell(self, notice: Notice, topic: object = None) -> bool:
        """Pass a notice on if its topic, or else its text, is new. Return whether it was."""
        if (topic or notice.text) in self._told:
            return False
        if len(self._told) >= _MAX_REMEMBERED:
            self._told.clear()
        self._told.add(topic or notice.text)
        self._audience.on_notice(notice)
        return True
