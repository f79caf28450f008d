"""The callbacks that asyncssh makes while it connects to one host, checks its key and logs in."""

from collections.abc import Awaitable, Callable, Sequence
from typing import cast

import asyncssh

from tunnelkit.ssh import asyncssh_compat
from tunnelkit.ssh.login.keyring import as_secret
from tunnelkit.ssh.login.login import Login
from tunnelkit.ssh.trust.check import HostCheck
from tunnelkit.ssh.trust.judge import Certificate, Shown
from tunnelkit.ssh.trust.known_hosts import public_line


class Client(asyncssh.SSHClient):
    """Passes the host's key to `check`, and the server's requests for credentials to `login`.

    It calls `on_proof` once the handshake has shown that the host holds its key, and awaits `before_credential` each
    time that the server asks for one. Either may raise, to end the connection. `asyncssh.SSHClient` has the contracts
    of the public methods.
    """

    def __init__(
        self,
        check: HostCheck,
        login: Login,
        on_proof: Callable[[], None],
        before_credential: Callable[[], Awaitable[None]],
    ) -> None:
        self._check = check
        self._login = login
        self._on_proof = on_proof
        self._before_credential = before_credential
        self._host_key_blob = b""
        self.lost: Exception | None = None
        """Why the connection ended, unless we closed it."""

    def connection_made(self, conn: asyncssh.SSHClientConnection) -> None:
        # A user name that messages show masked may hold a password, and asyncssh would log it as it is.
        if self._check.lookup.hop.user != self._check.lookup.hop.config.user:
            asyncssh_compat.silence(conn)
        asyncssh_compat.watch_host_key(conn, self._note_host_key, self._key_known_without_certificate)
        asyncssh_compat.offer_ticket(conn, self._login.ticket.context, self._note_ticket_taken, self._before_ticket)

    def connection_lost(self, exc: Exception | None) -> None:
        self.lost = exc

    def validate_host_public_key(self, host: str, addr: str, port: int, key: asyncssh.SSHKey) -> bool:
        return self._accept(Shown(key, addr))

    def validate_host_ca_key(self, host: str, addr: str, port: int, key: asyncssh.SSHKey) -> bool:
        blob = self._host_key_blob
        certificate = asyncssh.import_certificate(public_line(blob))
        return self._accept(Shown(certificate.key, addr, Certificate(blob, key)))

    def begin_auth(self, username: str) -> None:
        self._on_proof()

    def auth_banner_received(self, msg: str, lang: str) -> None:
        self._login.person.hear_server(msg)

    def password_change_requested(self, prompt: str, lang: str) -> tuple[str, str]:
        self._login.must_change_password = True
        self._login.person.hear_server(prompt)
        return cast(tuple[str, str], NotImplemented)

    async def public_key_auth_requested(self) -> asyncssh.SSHKeyPair | None:
        await self._before_credential()
        return await self._login.next_key()

    async def password_auth_requested(self) -> str | None:
        await self._before_credential()
        answer = await self._login.password()
        return None if answer is None else as_secret(answer)

    async def kbdint_auth_requested(self) -> str | None:
        await self._before_credential()
        return "" if self._login.wants_challenge() else None

    async def kbdint_challenge_received(
        self, name: str, instructions: str, lang: str, prompts: Sequence[tuple[str, bool]]
    ) -> list[str] | None:
        await self._before_credential()
        answers = await self._login.answer(f"{name}\n{instructions}", prompts)
        return None if answers is None else list(map(as_secret, answers))

    def _note_ticket_taken(self) -> None:
        self._login.ticket.is_taken = True

    async def _before_ticket(self) -> None:
        await self._before_credential()
        self._login.ticket.was_sent = True

    def _note_host_key(self, blob: bytes) -> None:
        self._host_key_blob = blob

    def _key_known_without_certificate(self) -> asyncssh.SSHKey | None:
        """Return the key inside a certificate that asyncssh has rejected, if that key is itself in known_hosts.

        As in ssh, a certificate that is out of date, or for another name, then does no harm.
        """
        shown = self._check.shown
        if shown is None or shown.certificate is None or shown.certificate.blob != self._host_key_blob:
            return None
        return shown.key if self._check.knows_plain_key() else None

    def _accept(self, shown: Shown) -> bool:
        """Return True if the check accepts what the host has shown. Otherwise the check raises HostKeyError."""
        try:
            self._check.see(shown)
        except ValueError as error:  # asyncssh would take this for the host's fault, and it is ours.
            raise RuntimeError("The host key check failed.") from error
        return True
