"""One try at logging in to one hop: which keys, passwords and answers are sent, and what to say if none will do."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

import asyncssh

from tunnelkit.errors import AuthError
from tunnelkit.model.events import PromptKind
from tunnelkit.model.secrets import printable
from tunnelkit.ssh.chain import Hop
from tunnelkit.ssh.login.person import Person
from tunnelkit.ssh.login.search import KeySearch, Offer
from tunnelkit.ssh.notices import Notices, safe_lines

_MAX_ROUNDS = 32
"""A server gets this many rounds of questions, and this many questions in each."""
_MAX_LISTED = 8
_MAX_HEADING_LINES = 40
_MAX_QUOTED = 80
_MAX_REASON = 300
_PASSWORD = re.compile(r"pass(word|wort)|first factor", re.IGNORECASE)
_ONE_TIME = re.compile(
    r"one.?time|otp|token|code|verif|second|(?<!first )factor|\bnew\b|oath|yubi|duo|2fa|mfa|authenticator|digit|\bsms"
    r"|einmal|c[oó]digo|codice|usage unique|nouveau|neues|nuev[ao]|код|验证码|コード",
    re.IGNORECASE,
)
_ACCOUNT = re.compile(r"\S+@\S+")
"""A question may name the account, whose words say nothing about what is wanted."""


class LoginRefused(AuthError):
    """A password or an answer was rejected, or nobody could give one. Trying again would not help."""


@dataclass
class LoginMemory:
    """What one hop's last login leaves for the next. One-time codes are never part of it."""

    succeeded: bool = False
    needed_answers: bool = False
    password: str | None = field(default=None, repr=False)


@dataclass(frozen=True)
class _Question:
    """Something that the server asked for. `text` is None for the password."""

    text: str | None = None

    def __str__(self) -> str:
        return "a password" if self.text is None else f"an answer to {printable(self.text, _MAX_QUOTED)!r}"


class Login:
    """Owns what has been sent to one connection, and what it wanted that nobody could give."""

    def __init__(
        self, hop: Hop, keys: KeySearch, memory: LoginMemory, person: Person, notices: Notices, is_unattended: bool
    ) -> None:
        self._hop = hop
        self._keys = keys
        self._memory = memory
        self._person = person
        self._notices = notices
        self._is_unattended = is_unattended
        self._said_before = ""
        """What the server had said when the password was sent. Anything later may be its reason."""
        self._must_change = False
        self._groups = keys.offers()
        self._waiting: list[Offer] = []
        self._sent_keys: dict[bytes, str] = {}
        self._out_of_keys = False
        self._stored_password = hop.password or memory.password
        self._sent_password: str | None = None
        self._answered: list[_Question] = []
        self._unanswered: _Question | None = None
        self._sent_code = False
        self._password_prompts = 0
        self._challenges = 0
        self._rounds = 0
        self._tries = hop.config.number_of_password_prompts
        """How often a person may get a password or a code wrong."""

    @property
    def offered(self) -> list[str]:
        """What was sent, as a message names it."""
        return [*self._sent_keys.values(), *dict.fromkeys(map(str, self._answered))]

    @property
    def needed_person(self) -> bool:
        """Whether there was a prompt, a keyboard-interactive round, or a signature that may have taken a touch."""
        return bool(self._person.answers or self._rounds or self._keys.agent.has_signed_slowly)

    @property
    def sent_typed_answer(self) -> bool:
        """Whether the server was sent a password or a code that a person typed for this login."""
        return bool(self._answered and self._person.answers)

    async def next_key(self) -> asyncssh.SSHKeyPair | None:
        while True:
            while self._waiting:
                label, pair, _ = self._waiting.pop(0)
                if pair.public_data not in self._sent_keys:
                    self._sent_keys[pair.public_data] = label
                    return pair
            group = await anext(self._groups, None)
            if group is None:
                self._out_of_keys = True
                return None
            self._waiting = list(group)

    async def password(self, text: str | None = None) -> str | None:
        """The password that is at hand, once; after that, one from a person."""
        config = self._hop.config
        answer = self._stored_password
        self._stored_password = None
        if answer is None and self._hop.password is None and self._password_prompts < self._tries:
            self._password_prompts += 1
            answer = await self._ask("password", text or f"Password for {config.user}@{config.hostname}: ")
        if answer is not None:
            if not self._answered:
                self._said_before = self._notices.latest
            self._sent_password = answer
            self._answered.append(_Question())
        elif self._sent_password is None:
            self._unanswered = self._unanswered or _Question()
        return answer

    def wants_challenge(self) -> bool:
        """Whether to start keyboard-interactive, or to start it again after a wrong answer."""
        if self._is_unattended:
            return False
        self._challenges += 1
        if self._sent_code:  # It may be only the code that was wrong, so the password is worth sending again.
            self._stored_password = self._hop.password
            self._sent_code = False
        return self._challenges == 1 or (bool(self._answered) and self._challenges <= self._tries)

    async def answer(self, heading: str, questions: Sequence[tuple[str, bool]]) -> list[str] | None:
        """The answers to one round of keyboard-interactive, or None to give it up. Each question says if it echoes."""
        self._rounds += 1
        if max(self._rounds, len(questions)) > _MAX_ROUNDS:
            return None
        shown = "".join(f"{line}\n" for line in safe_lines(heading)[:_MAX_HEADING_LINES])
        before = (self._stored_password, self._sent_password, list(self._answered))
        prompts_before = self._person.answers
        is_alone = sum(not echo for _, echo in questions) == 1
        answers: list[str] = []
        for question, echo in questions:
            is_first_prompt = self._person.answers == prompts_before
            answer = await self._answer_one(shown if is_first_prompt else "", question, echo, is_alone)
            if answer is None:  # Then none of this round's answers is sent.
                self._stored_password, self._sent_password, self._answered = before
                break
            answers.append(answer)
        self._notices.from_server(heading, was_prompted=self._person.answers > prompts_before)
        return answers if len(answers) == len(questions) else None

    def must_change_password(self, reason: str) -> None:
        self._must_change = True
        self._notices.from_server(reason)

    def succeeded(self) -> None:
        self._memory.succeeded = True
        self._memory.needed_answers = bool(self._answered)
        self._memory.password = self._sent_password

    def rejection(self, detail: str = "") -> AuthError:
        """The error for a login that did not succeed."""
        offered = self.offered
        if len(offered) > _MAX_LISTED:
            offered[_MAX_LISTED:] = [f"{len(offered) - _MAX_LISTED} more"]
        listed = f"Offered: {', '.join(offered)}." if offered else "There was no key or password to offer."
        lines = [
            f"The {self._hop} rejected the login as {self._hop.user}{detail}. {listed}",
            *self._keys.notes,
            *self._reason(),
            self._advice(),
        ]
        # With no key at hand just now, as when the agent is restarting, one may yet turn up.
        is_final = self._answered or (self._unanswered and self._keys_are_not_enough) or self._keys.agent.has_refused
        return (LoginRefused if is_final else AuthError)("\n".join(lines))

    @property
    def _key_accepted(self) -> bool:
        """The server moved on to another method before the keys ran out, so it wants a second factor."""
        return bool(self._sent_keys) and not self._out_of_keys

    @property
    def _keys_are_not_enough(self) -> bool:
        return self._key_accepted or self._memory.needed_answers

    def _reason(self) -> list[str]:
        said = self._notices.latest
        return [f"It said: {said[-_MAX_REASON:]}"] if said and said != self._said_before else []

    def _advice(self) -> str:
        wanted = self._unanswered
        if self._must_change or (self._answered and self._reason() and "expired" in self._notices.latest.lower()):
            return "If the password has expired, log in once with ssh to change it."
        if self._hop.user != self._hop.config.user and not self._answered:
            return "If what follows the colon in the user name is a password, put it in TUNNELKIT_PASSWORD."
        if self._answered:
            more = f" It then wanted {wanted}, and nobody could be asked." if wanted else ""
            return f"Check the user name and the password or code.{more}"
        if wanted and (self._keys_are_not_enough or not self._sent_keys):
            key = "" if self._key_accepted else "give a key with -i, "
            password = "set TUNNELKIT_PASSWORD, " if wanted.text is None and self._hop.is_gateway else ""
            return f"It wants {wanted}, and nobody could be asked: {key}{password}use a terminal, or pass on_prompt."
        if not self._sent_keys:
            return "Give a key with -i or TUNNELKIT_KEY, or add one to the agent with ssh-add."
        return "Check the user name (-l) and that the key (-i) is in that user's authorized_keys there."

    async def _answer_one(self, heading: str, question: str, echo: bool, is_alone: bool) -> str | None:
        config = self._hop.config
        text = f"{heading}({config.user}@{config.hostname}) {printable(question)} "
        if not echo and self._wants_password(question, is_alone):
            return await self.password(text)
        answer = await self._ask("challenge", text, echo)
        if answer is None:
            self._unanswered = _Question(question)
        else:
            self._sent_code = True
            self._answered.append(_Question(question))
        return answer

    def _wants_password(self, question: str, is_alone: bool) -> bool:
        """In whatever language, a lone hidden question gets a password that was given, unless it is for a code."""
        words = _ACCOUNT.sub("", question).replace(f" {self._hop.config.user}", " ")
        has_one_to_give = is_alone and self._hop.password is not None and self._stored_password is not None
        return not _ONE_TIME.search(words) and (has_one_to_give or bool(_PASSWORD.search(words)))

    async def _ask(self, kind: PromptKind, text: str, echo: bool = False) -> str | None:
        # A key that used to be enough is waited for; a prompt would hold up the reconnect until someone noticed.
        if self._memory.succeeded and not self._keys_are_not_enough:
            return None
        return await self._person.ask(kind, text, echo)
