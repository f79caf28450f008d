"""asyncssh's callbacks for one connection, answered by the host check and the login."""

import base64
from collections.abc import Sequence
from functools import partial
from typing import Protocol, cast

import asyncssh

from tunnelkit.ssh import asyncssh_compat
from tunnelkit.ssh.clock import DialClock, Wait
from tunnelkit.ssh.login.agent import Bind
from tunnelkit.ssh.login.approval import Approval
from tunnelkit.ssh.login.keyring import as_secret
from tunnelkit.ssh.login.login import Login
from tunnelkit.ssh.notices import Notices
from tunnelkit.ssh.trust.check import HostCheck
from tunnelkit.ssh.trust.judge import Certificate, CertificateRejected, Shown
from tunnelkit.ssh.trust.known_hosts import wire_type


class KeyProved(Exception):
    """Ends a connection that was made only to see the host's key."""


class Attempt(Protocol):
    """What the callbacks need of the try that they belong to."""

    clock: DialClock
    notices: Notices
    approval: Approval

    async def settle(self) -> None:
        """Finish the host check."""

    def begin_login(self, bind_agent: Bind) -> None: ...


class Client(asyncssh.SSHClient):
    """Sees to it that `settle` has been awaited before any credential is sent. With no `login`, none ever is."""

    _connection: asyncssh.SSHClientConnection

    def __init__(self, check: HostCheck, login: Login | None, attempt: Attempt) -> None:
        self._check = check
        self._login = login
        self._attempt = attempt
        self._host_key_blob: bytes | None = None
        self.proved = False
        """Whether the handshake has shown that the host holds its key."""
        self.lost: Exception | None = None
        """Why the connection ended, unless we closed it."""

    def connection_made(self, conn: asyncssh.SSHClientConnection) -> None:
        self._connection = conn
        if self._check.lookup.hop.user != self._check.lookup.hop.config.user:  # asyncssh would log it unmasked.
            asyncssh_compat.silence(conn)
        asyncssh_compat.watch_host_key(conn, self._note_host_key, self._key_known_without_certificate)

    def connection_lost(self, exc: Exception | None) -> None:
        self.lost = exc

    def validate_host_public_key(self, host: str, addr: str, port: int, key: asyncssh.SSHKey) -> bool:
        self._see(Shown(key, addr))
        return True

    def validate_host_ca_key(self, host: str, addr: str, port: int, key: asyncssh.SSHKey) -> bool:
        if self._host_key_blob is None:
            raise CertificateRejected("it cannot be inspected")
        certificate = _read_certificate(self._host_key_blob)
        self._see(Shown(certificate.key, addr, Certificate(self._host_key_blob, key)))
        return True

    def begin_auth(self, username: str) -> None:
        self.proved = True
        if self._login is None:
            raise KeyProved
        self._attempt.begin_login(partial(asyncssh_compat.bind_agent, self._connection))

    def auth_banner_received(self, msg: str, lang: str) -> None:
        self._attempt.notices.from_server(msg)

    def password_change_requested(self, prompt: str, lang: str) -> tuple[str, str]:
        assert self._login is not None
        self._login.must_change_password(prompt)
        return cast(tuple[str, str], NotImplemented)

    def auth_completed(self) -> None:
        assert self._login is not None
        self._login.succeeded()

    async def public_key_auth_requested(self) -> asyncssh.SSHKeyPair | None:
        login = await self._settled_login()
        return await login.next_key()

    async def password_auth_requested(self) -> str | None:
        login = await self._settled_login()
        answer = await login.password()
        return None if answer is None else as_secret(answer)

    async def kbdint_auth_requested(self) -> str | None:
        login = await self._settled_login()
        return "" if login.wants_challenge() else None

    async def kbdint_challenge_received(
        self, name: str, instructions: str, lang: str, prompts: Sequence[tuple[str, bool]]
    ) -> list[str] | None:
        login = await self._settled_login()
        if not prompts and (name + instructions).strip():
            self._attempt.approval.was_announced = True
        answers = await login.answer(f"{name}\n{instructions}", prompts)
        return None if answers is None else list(map(as_secret, answers))

    async def _settled_login(self) -> Login:
        self._attempt.clock.wait_for(Wait.VERDICT)  # The last wait is over, as the server has answered.
        await self._attempt.settle()
        assert self._login is not None
        return self._login

    def _note_host_key(self, blob: bytes) -> None:
        self._host_key_blob = blob

    def _key_known_without_certificate(self) -> asyncssh.SSHKey | None:
        """As in ssh, a certificate that is out of date, or for another name, does no harm to a key that is known."""
        shown = self._check.shown
        if shown is None or shown.certificate is None or shown.certificate.blob != self._host_key_blob:
            return None
        return shown.key if self._check.knows_plain_key() else None

    def _see(self, shown: Shown) -> None:
        try:
            self._check.see(shown)
        except ValueError as error:  # asyncssh would take this for the host's fault, and it is ours.
            raise RuntimeError("The host key check failed.") from error


def _read_certificate(blob: bytes) -> asyncssh.SSHCertificate:
    return asyncssh.import_certificate(wire_type(blob) + b" " + base64.b64encode(blob))
