"""One attempt to log in to one hop: asyncssh's callbacks, answered from trust.py, the keyring and prompts."""

import re
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field

import asyncssh

from tunnelkit.config.secrets import printable
from tunnelkit.errors import AuthError
from tunnelkit.events import Prompt
from tunnelkit.ssh import internals
from tunnelkit.ssh.keyring import Ask, KeySearch, secret_bytes
from tunnelkit.ssh.trust import HostTrust

_MAX_TRIES = 3
_MAX_ROUNDS = 32
_MAX_LISTED = 8
_PASSWORD = re.compile(r"pass(word|wort)", re.IGNORECASE)
_ONE_TIME = re.compile(r"one.?time|otp|token|code|verif|second|factor|\bnew\b|oath|yubi", re.IGNORECASE)


class LoginRefused(AuthError):
    """A password or an answer was rejected, or nobody could give one. Trying again would not help."""


class KeyProved(Exception):
    """Ends a connection that was made only to see the host's key."""


@dataclass
class LoginMemory:
    """What one hop's last login leaves for the next. One-time codes are never part of it."""

    succeeded: bool = False
    needed_answers: bool = False
    password: str | None = field(default=None, repr=False)


class Login(asyncssh.SSHClient):
    def __init__(
        self,
        trust: HostTrust,
        keys: KeySearch | None,
        memory: LoginMemory,
        ask: Ask,
        settle: Callable[[], Awaitable[None]],
    ) -> None:
        """`settle` is awaited before any credential is sent. Without `keys`, the handshake ends with KeyProved."""
        self._settle = settle
        self._hop, self._trust, self._keys, self._memory, self._ask = trust.hop, trust, keys, memory, ask
        self.proved = False
        self.offered: list[str] = []
        self.lost: Exception | None = None
        self._host_key: bytes | None = None
        self._offers = keys.offers() if keys else None
        self._seen: set[bytes] = set()
        self._out_of_keys = False
        self._given = self._hop.settings.password if self._hop.is_gateway else None
        self._stored = self._given or memory.password
        self._sent_password: str | None = None
        self._answered = self._sent_code = False
        self._unanswered = ""
        self._tries = self._challenges = self._rounds = 0

    def connection_made(self, conn: asyncssh.SSHClientConnection) -> None:
        internals.watch_host_key(conn, lambda blob: setattr(self, "_host_key", blob))

    def connection_lost(self, exc: Exception | None) -> None:
        self.lost = exc

    def validate_host_public_key(self, host: str, addr: str, port: int, key: asyncssh.SSHKey) -> bool:
        self._trust.check_key(key, addr)
        return True

    def validate_host_ca_key(self, host: str, addr: str, port: int, key: asyncssh.SSHKey) -> bool:
        self._trust.check_certificate(key, self._host_key)
        return True

    def begin_auth(self, username: str) -> None:
        self.proved = True
        if self._keys is None:
            raise KeyProved

    def auth_completed(self) -> None:
        self._memory.succeeded, self._memory.needed_answers = True, self._answered
        self._memory.password = self._sent_password

    async def public_key_auth_requested(self) -> asyncssh.SSHKeyPair | None:
        await self._settle()
        assert self._offers is not None
        async for label, pair in self._offers:
            if pair.public_data not in self._seen:
                self._seen.add(pair.public_data)
                self.offered.append(label)
                return pair
        self._out_of_keys = True
        return None

    async def password_auth_requested(self) -> str | None:
        answer = await self._password(f"Password for {self._hop.config.user}@{self._hop.config.hostname}: ")
        return None if answer is None else secret_bytes(answer)

    def kbdint_auth_requested(self) -> str | None:
        self._challenges += 1
        if self._sent_code:  # it may be only the code that was wrong
            self._stored, self._sent_code = self._given, False
        return "" if self._challenges == 1 or (self._answered and self._challenges <= _MAX_TRIES) else None

    async def kbdint_challenge_received(
        self, name: str, instructions: str, lang: str, prompts: Sequence[tuple[str, bool]]
    ) -> list[str] | None:
        await self._settle()
        self._rounds += 1
        if max(self._rounds, len(prompts)) > _MAX_ROUNDS:
            return None
        heading = "".join(
            printable(line) + "\n" for line in f"{name}\n{instructions}".splitlines()[:40] if line.strip()
        )
        answers = []
        before = self._stored, self._sent_password, self._answered, list(self.offered)
        for question, echo in prompts:
            text = f"{heading}({self._hop.config.user}@{self._hop.config.hostname}) {printable(question)} "
            if _PASSWORD.search(question) and not _ONE_TIME.search(question) and not echo:
                answer = await self._password(text)
            else:
                answer = await self._from_person(Prompt("challenge", text, self._hop.config.hostname, echo))
                if answer is None:
                    self._unanswered = f"an answer to {printable(question, 80)!r}"
                else:
                    self._sent_code = True
                    self._sent(f"an answer to {printable(question, 80)!r}")
            if answer is None:  # so none of this round's answers is sent
                self._stored, self._sent_password, self._answered, self.offered = before
                return None
            answers.append(secret_bytes(answer))
            heading = ""
        return answers

    def rejection(self, detail: str = "") -> AuthError:
        """The error for a login that did not succeed."""
        offered = self.offered[:_MAX_LISTED] + [f"{len(self.offered) - _MAX_LISTED} more"] * (
            len(self.offered) > _MAX_LISTED
        )
        lines = [
            f"The {self._hop} rejected the login as {self._hop.config.user}{detail}. "
            + (f"Offered: {', '.join(offered)}." if offered else "There was no key or password to offer."),
            *dict.fromkeys(self._keys.notes if self._keys else ()),
        ]
        needs_person = bool(self._unanswered) and (self._key_accepted or self._memory.needed_answers or not self._seen)
        if needs_person and not self._answered:
            how = "set TUNNELKIT_PASSWORD, " if self._unanswered == "a password" and self._hop.is_gateway else ""
            key = "" if self._key_accepted else "give a key with -i, "
            lines.append(
                f"It wants {self._unanswered}, and nobody could be asked: {key}{how}use a terminal, or pass on_prompt."
            )
        elif self._answered:
            more = f" It then wanted {self._unanswered}, and nobody could be asked." if self._unanswered else ""
            lines.append(f"Check the user name and the password or code.{more}")
        elif not offered:
            lines.append("Give a key with -i or TUNNELKIT_KEY, or add one to the agent with ssh-add.")
        else:
            lines.append("Check the user name (-l) and that the key (-i) is in that user's authorized_keys there.")
        # With no key at hand just now, as when the agent is restarting, one may yet turn up.
        final = self._answered or (needs_person and (self._key_accepted or self._memory.needed_answers))
        return (LoginRefused if final else AuthError)("\n".join(lines))

    @property
    def _key_accepted(self) -> bool:
        """The server moved on to another method before the keys ran out, so it wants a second factor."""
        return bool(self._seen) and not self._out_of_keys

    async def _password(self, text: str) -> str | None:
        await self._settle()
        answer, self._stored = self._stored, None
        if answer is None and self._given is None and self._tries < _MAX_TRIES:
            self._tries += 1
            answer = await self._from_person(Prompt("password", text, self._hop.config.hostname))
        if answer is not None:
            self._sent_password = answer
            self._sent("a password")
        elif self._sent_password is None:
            self._unanswered = self._unanswered or "a password"
        return answer

    async def _from_person(self, prompt: Prompt) -> str | None:
        # A key that used to be enough is waited for; a prompt would hold up the reconnect until someone noticed.
        if self._memory.succeeded and not self._memory.needed_answers and not self._key_accepted:
            return None
        return await self._ask(prompt)

    def _sent(self, what: str) -> None:
        self._answered = True
        if what not in self.offered:
            self.offered.append(what)
