"""The person who is logging in, if there is one."""

from tunnelkit.model.events import Prompt, PromptHandler, PromptKind, ask
from tunnelkit.ssh.clock import DialClock
from tunnelkit.ssh.route import Hop


class Person:
    """Puts one hop's questions to `on_prompt`, with the dial's clock stopped meanwhile."""

    def __init__(self, hop: Hop, on_prompt: PromptHandler | None, clock: DialClock) -> None:
        self._hop = hop
        self._on_prompt = on_prompt
        self._clock = clock
        self.answers = 0

    async def ask(self, kind: PromptKind, text: str, echo: bool = False) -> str | None:
        """The answer, or None if nobody can give one."""
        if self._hop.config.batch_mode or self._clock.has_expired:
            return None
        with self._clock.stopped():
            answer = await ask(self._on_prompt, Prompt(kind, self._hop.masked(text), self._hop.config.hostname, echo))
        self.answers += answer is not None
        return answer
