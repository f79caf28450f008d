"""A gateway that asks for passwords and codes, which sshd could do only with a real account."""

import asyncssh

from tests.lab.background import Background


class Quiz(Background):
    """Takes `password`, or else the answers in `rounds`: a list of {question: answer}. Every command prints "in".

    With `key`, that key must be accepted first. `heard` has every secret that was sent.
    With `approve`, an async function, its verdict decides the login. It may call `say(text)` for a banner. With a
    `push`, that text is first sent as keyboard-interactive instructions with no question. `expired` is a reason for
    which the password must be changed.
    """

    user = "quiz"

    def __init__(self, password=None, rounds=(), key=None, host_key=None, approve=None, push=None, expired=None):
        self.password, self.rounds, self.key = password, list(rounds), key
        self.approve, self.push, self.expired = approve, push, expired
        self.users = []
        self.host_key = host_key or asyncssh.generate_private_key("ssh-ed25519")
        self.heard, self.links = [], set()

    @property
    def address(self):
        return f"quiz@127.0.0.1:{self.port}"

    @property
    def settings(self):
        return {"host_key": self.host_key.get_fingerprint(), "ssh_config": "none"}

    @property
    def flags(self):
        return ["--host-key", self.host_key.get_fingerprint(), "-F", "none"]

    def trusted_in(self, home):
        self.known_hosts = home / "quiz_hosts"
        self.known_hosts.write_bytes(b"127.0.0.1 " + self.host_key.export_public_key())
        return self

    def cut(self):
        self.call(self._cut)

    def connection_requested(self, host, port):
        return False

    async def start(self):
        self.server = await asyncssh.listen(
            "127.0.0.1",
            0,
            server_host_keys=[self.host_key],
            server_factory=lambda: _Server(self),
            process_factory=_greet,
            gss_host=None,
        )
        self.port = self.server.get_port()

    async def stop(self):
        self.server.close()
        self._cut()

    def _cut(self):
        for link in list(self.links):
            link.abort()


def _greet(process):
    process.stdout.write("in\n")
    process.exit(0)


class _Server(asyncssh.SSHServer):
    def __init__(self, quiz):
        self.quiz, self.round, self.wants_key = quiz, 0, quiz.key is not None

    def connection_made(self, conn):
        self.link = conn
        self.quiz.links.add(conn)

    def connection_lost(self, exc):
        self.quiz.links.discard(self.link)

    def connection_requested(self, dest_host, dest_port, orig_host, orig_port):
        return self.quiz.connection_requested(dest_host, dest_port)

    async def begin_auth(self, username):
        self.quiz.users.append(username)
        if self.quiz.approve is None or self.quiz.push:
            return True
        return not await self.quiz.approve(self.link.send_auth_banner)

    def public_key_auth_supported(self):
        return self.wants_key

    def validate_public_key(self, username, key):
        # Failing, with other methods left, is what a client sees of sshd's partial success.
        self.wants_key = key != asyncssh.read_public_key(f"{self.quiz.key}.pub")
        return False

    def password_auth_supported(self):
        return self.quiz.password is not None and not self.wants_key

    def validate_password(self, username, password):
        self.quiz.heard.append(password)
        if self.quiz.expired:
            raise asyncssh.PasswordChangeRequired(self.quiz.expired)
        return password == self.quiz.password

    def kbdint_auth_supported(self):
        return bool(self.quiz.rounds or self.quiz.push) and not self.wants_key

    def get_kbdint_challenge(self, username, lang, submethods):
        self.round = 0
        return ("", self.quiz.push, "", []) if self.quiz.push else self._challenge()

    async def validate_kbdint_response(self, username, responses):
        if self.quiz.push:
            return await self.quiz.approve(self.link.send_auth_banner)
        self.quiz.heard += responses
        if list(responses) != list(self.quiz.rounds[self.round].values()):
            return False
        self.round += 1
        return self.round == len(self.quiz.rounds) or self._challenge()

    def _challenge(self):
        return "", "", "", [(question, False) for question in self.quiz.rounds[self.round]]
