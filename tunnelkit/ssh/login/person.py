"""The person who is logging in, if there is one."""

import contextlib
from collections.abc import AsyncIterator

from tunnelkit.model.events import Prompt, PromptHandler, PromptKind, ask
from tunnelkit.ssh.chain import Hop
from tunnelkit.ssh.clock import DialClock
from tunnelkit.ssh.turns import Turns


class Person:
    """Puts one hop's questions to `on_prompt`, with the dial's clock stopped."""

    def __init__(self, hop: Hop, on_prompt: PromptHandler | None, clock: DialClock, turns: Turns) -> None:
        self._hop = hop
        self._on_prompt = on_prompt
        self._clock = clock
        self._turns = turns
        self.answers = 0

    async def ask(self, kind: PromptKind, text: str, echo: bool = False) -> str | None:
        """The answer, or None if nobody can give one."""
        if self._hop.config.batch_mode or self._clock.has_expired:
            return None
        prompt = Prompt(kind, self._hop.masked(text), self._hop.config.hostname, echo)
        async with self.turn():
            with self._clock.stopped():
                answer = await ask(self._on_prompt, prompt)
        self.answers += answer is not None
        return answer

    @contextlib.asynccontextmanager
    async def turn(self) -> AsyncIterator[None]:
        """Within this, no other dial of the race asks anything or logs in."""
        await self.take_turn()
        try:
            yield
        finally:
            self._turns.give_back(self)

    async def take_turn(self) -> None:
        with self._clock.stopped():
            await self._turns.take(self)
