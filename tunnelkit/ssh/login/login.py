"""One login to one host: which keys, passwords and answers are sent, and what to say if none will do."""

import re
from collections.abc import Sequence

import asyncssh

from tunnelkit.errors import AuthError
from tunnelkit.model.events import PromptKind
from tunnelkit.model.secrets import printable
from tunnelkit.ssh.login.kerberos import Ticket
from tunnelkit.ssh.login.person import Person
from tunnelkit.ssh.login.search import KeySearch
from tunnelkit.ssh.memory import HopMemory
from tunnelkit.ssh.notices import safe_lines

_MAX_ROUNDS = 32
"""A server gets this many rounds of questions, and this many questions in each."""
_MAX_LISTED = 8
_MAX_HEADING_LINES = 40
_MAX_QUOTED = 80
_MAX_REASON = 300
_A_PASSWORD = "a password"
_PASSWORD = re.compile(r"pass(word|wort)|first factor", re.IGNORECASE)
_ONE_TIME = re.compile(
    r"one.?time|otp|token|code|verif|second|(?<!first )factor|\bnew\b|oath|yubi|duo|2fa|mfa|authenticator|digit|\bsms"
    r"|einmal|c[oó]digo|codice|usage unique|nouveau|neues|nuev[ao]|код|验证码|コード",
    re.IGNORECASE,
)
"""Words, in several languages, that show that a question wants a one-time code or a new password."""
_ACCOUNT = re.compile(r"\S+@\S+")
"""An account's name within a question. Its words say nothing about what is wanted."""


class LoginRefused(AuthError):
    """A password or an answer was rejected, or nobody could give one. Trying again would not help."""


class OutOfTries(AuthError):
    """The gateway hung up after the wrong keys in `offered`, so other keys may be left untried."""

    offered: frozenset[bytes] = frozenset()


class Login:
    """Decides what one connection is sent, and remembers what the server wanted that nobody could give."""

    def __init__(self, memory: HopMemory, keys: KeySearch, ticket: Ticket, person: Person, is_unattended: bool) -> None:
        self.person = person
        self.ticket = ticket
        self.must_change_password = False
        """Whether the server has said that the password must be changed."""
        self.was_push_announced = False
        """Whether the server has sent instructions with no question, as in "A push has been sent"."""
        self._hop = memory.hop
        self._memory = memory
        self._keys = keys
        self._is_unattended = is_unattended
        self._said_before = ""
        """What the server had said when the password was sent. Anything later may be its reason for a rejection."""
        self._offers = (offer async for group in keys.offers() for offer in group)
        self._sent_keys: dict[bytes, str] = {}
        self._out_of_keys = False
        self._stored_password = memory.hop.password or memory.password
        self._sent_password: str | None = None
        self._answered: list[str] = []
        """What was sent besides keys, as a message names it."""
        self._unanswered: str | None = None
        """What the server asked for that nobody could give, as a message names it."""
        self._sent_code = False
        self._password_prompts = self._challenges = self._rounds = 0

    @property
    def offered(self) -> list[str]:
        """Everything that was sent, as a message names it."""
        ticket = ["a Kerberos ticket"] * self.ticket.was_sent
        return [*ticket, *self._sent_keys.values(), *dict.fromkeys(self._answered)]

    @property
    def is_by_key_alone(self) -> bool:
        """Whether the server has been sent no password, and no request for keyboard-interactive."""
        return not self._answered and not self._challenges

    @property
    def needed_person(self) -> bool:
        """Whether there was a prompt, a keyboard-interactive round, or a signature that may have taken a touch."""
        return bool(self.person.answers or self._rounds or self._keys.agent.has_signed_slowly)

    @property
    def sent_typed_answer(self) -> bool:
        """Whether the server was sent a password or a code that a person typed for this login."""
        return bool(self._answered and self.person.answers)

    async def next_key(self) -> asyncssh.SSHKeyPair | None:
        """Return the next key to offer, or None if there is no other."""
        async for label, pair, _ in self._offers:
            if pair.public_data not in (*self._sent_keys, *self._memory.spent_keys):
                self._sent_keys[pair.public_data] = label
                return pair
        self._out_of_keys = True
        return None

    async def password(self, text: str | None = None) -> str | None:
        """Return the password to send: first the one at hand, and after that a person's answers to `text`."""
        config = self._hop.config
        answer, self._stored_password = self._stored_password, None
        if answer is None and self._hop.password is None and self._password_prompts < config.number_of_password_prompts:
            self._password_prompts += 1
            answer = await self._ask("password", text or f"Password for {config.user}@{config.hostname}: ")
        if answer is not None:
            if not self._answered:
                self._said_before = self.person.latest_notice
            self._sent_password = answer
            self._answered.append(_A_PASSWORD)
        elif self._sent_password is None:
            self._unanswered = self._unanswered or _A_PASSWORD
        return answer

    def wants_challenge(self) -> bool:
        """Whether to start keyboard-interactive, or to start it again after a wrong answer."""
        if self._is_unattended:
            return False
        self._challenges += 1
        if self._sent_code:  # It may be only the code that was wrong, so the password is worth sending again.
            self._stored_password = self._hop.password
            self._sent_code = False
        return self._challenges == 1 or (
            bool(self._answered) and self._challenges <= self._hop.config.number_of_password_prompts
        )

    async def answer(self, heading: str, questions: Sequence[tuple[str, bool]]) -> list[str] | None:
        """Return the answers to one round of keyboard-interactive, or None to give it up.

        Each question comes with whether its answer may be shown as it is typed.
        """
        self._rounds += 1
        if max(self._rounds, len(questions)) > _MAX_ROUNDS:
            return None
        self.was_push_announced |= not questions and bool(heading.strip())
        shown = "".join(f"{line}\n" for line in safe_lines(heading)[:_MAX_HEADING_LINES])
        before = (self._stored_password, self._sent_password, list(self._answered))
        prompts_before = self.person.answers
        is_alone = sum(not echo for _, echo in questions) == 1
        answers: list[str] = []
        for question, echo in questions:
            is_first_prompt = self.person.answers == prompts_before
            answer = await self._answer_one(shown if is_first_prompt else "", question, echo, is_alone)
            if answer is None:  # Then none of this round's answers is sent.
                self._stored_password, self._sent_password, self._answered = before
                break
            answers.append(answer)
        self.person.hear_server(heading, was_prompted=self.person.answers > prompts_before)
        return answers if len(answers) == len(questions) else None

    def succeeded(self) -> None:
        """Keep what the next login needs to know of this one, which the server has accepted."""
        self._memory.has_logged_in = True
        self._memory.needed_answers = bool(self._answered)
        self._memory.password = self._sent_password

    def rejection(self, detail: str = "") -> AuthError:
        """Return the error for a login that was rejected. `detail` is the server's reason, if it hung up."""
        offered = self.offered
        if len(offered) > _MAX_LISTED:
            offered[_MAX_LISTED:] = [f"{len(offered) - _MAX_LISTED} more"]
        listed = f"Offered: {', '.join(offered)}." if offered else "There was no key or password to offer."
        lines = [
            f"The {self._hop} rejected the login as {self._hop.user}{detail}. {listed}",
            *self._keys.notes,
            *self.ticket.notes(is_last_hope=not self._answered and (self._key_accepted or not self._sent_keys)),
            *self._reason(),
            self._advice(),
        ]
        # A lack of keys is not final: one may yet turn up, as when the agent is restarting.
        was_declined = self._keys.agent.refused_keys or self._keys.cards.was_pin_refused
        is_final = self._answered or (self._unanswered and self._keys_are_not_enough) or was_declined
        if detail and self._sent_keys and self._hop.is_gateway and not is_final:
            error = OutOfTries("\n".join(lines))
            error.offered = frozenset(self._sent_keys)
            return error
        self._memory.spent_keys.clear()  # Every key has now been tried, so the next login starts from the first.
        return (LoginRefused if is_final else AuthError)("\n".join(lines))

    @property
    def _key_accepted(self) -> bool:
        """Whether the server moved on to another method before the keys ran out, as it does for a second factor."""
        return bool(self._sent_keys) and not self._out_of_keys

    @property
    def _keys_are_not_enough(self) -> bool:
        """Whether the server is known to want a password or a code, from this login or the last one."""
        return self._key_accepted or self._memory.needed_answers

    def _reason(self) -> list[str]:
        """Return a line with what the server has said since the password was sent, if it has said anything."""
        said = self.person.latest_notice
        return [f"It said: {said[-_MAX_REASON:]}"] if said and said != self._said_before else []

    def _advice(self) -> str:
        wanted = self._unanswered
        if self.must_change_password or (
            self._answered and self._reason() and "expired" in self.person.latest_notice.lower()
        ):
            return "If the password has expired, log in once with ssh to change it."
        if self._hop.user != self._hop.config.user and not self._answered:
            return "If what follows the colon in the user name is a password, put it in TUNNELKIT_PASSWORD."
        if self._answered:
            more = f" It then wanted {wanted}, and nobody could be asked." if wanted else ""
            return f"Check the user name and the password or code.{more}"
        if wanted and (self._keys_are_not_enough or not self._sent_keys):
            key = "" if self._key_accepted else "give a key with -i, "
            password = "set TUNNELKIT_PASSWORD, " if wanted == _A_PASSWORD and self._hop.is_gateway else ""
            return f"It wants {wanted}, and nobody could be asked: {key}{password}use a terminal, or pass on_prompt."
        if self.ticket.was_sent and not self._sent_keys:
            return "Check the user name (-l), and that `klist` shows a principal that may log in as that user."
        if not self._sent_keys:
            return "Give a key with -i or TUNNELKIT_KEY, or add one to the agent with ssh-add."
        return "Check the user name (-l) and that the key (-i) is in that user's authorized_keys there."

    async def _answer_one(self, heading: str, question: str, echo: bool, is_alone: bool) -> str | None:
        config = self._hop.config
        text = f"{heading}({config.user}@{config.hostname}) {printable(question)} "
        if not echo and self._wants_password(question, is_alone):
            return await self.password(text)
        answer = await self._ask("challenge", text, echo)
        what = f"an answer to {printable(question, _MAX_QUOTED)!r}"
        if answer is None:
            self._unanswered = what
        else:
            self._sent_code = True
            self._answered.append(what)
        return answer

    def _wants_password(self, question: str, is_alone: bool) -> bool:
        """Whether a hidden question is for the password. A lone one is, in any language, unless it names a code."""
        words = _ACCOUNT.sub("", question).replace(f" {self._hop.config.user}", " ")
        has_one_to_give = is_alone and self._hop.password is not None and self._stored_password is not None
        return not _ONE_TIME.search(words) and (has_one_to_give or bool(_PASSWORD.search(words)))

    async def _ask(self, kind: PromptKind, text: str, echo: bool = False) -> str | None:
        # If a key was enough last time, we fail and wait for that key to work again. A prompt would hold up the
        # reconnect until somebody noticed it.
        if self._memory.has_logged_in and not self._keys_are_not_enough:
            return None
        return await self.person.ask(kind, text, echo)
