"""asyncssh's callbacks for one connection, answered by the host check and the login."""

import base64
from collections.abc import Awaitable, Callable, Sequence

import asyncssh

from tunnelkit.ssh import asyncssh_compat
from tunnelkit.ssh.login.keyring import as_secret
from tunnelkit.ssh.login.login import Login
from tunnelkit.ssh.trust.check import HostCheck
from tunnelkit.ssh.trust.judge import Certificate, CertificateRejected, Shown
from tunnelkit.ssh.trust.known_hosts import wire_type


class KeyProved(Exception):
    """Ends a connection that was made only to see the host's key."""


class Client(asyncssh.SSHClient):
    """Sees to it that `settle` has been awaited before any credential is sent. With no `login`, none ever is."""

    def __init__(self, check: HostCheck, login: Login | None, settle: Callable[[], Awaitable[None]]) -> None:
        self._check = check
        self._login = login
        self._settle = settle
        self._host_key_blob: bytes | None = None
        self.proved = False
        """Whether the handshake has shown that the host holds its key."""
        self.lost: Exception | None = None
        """Why the connection ended, unless we closed it."""

    def connection_made(self, conn: asyncssh.SSHClientConnection) -> None:
        asyncssh_compat.watch_host_key(conn, self._note_host_key)

    def connection_lost(self, exc: Exception | None) -> None:
        self.lost = exc

    def validate_host_public_key(self, host: str, addr: str, port: int, key: asyncssh.SSHKey) -> bool:
        self._see(Shown(key, addr))
        return True

    def validate_host_ca_key(self, host: str, addr: str, port: int, key: asyncssh.SSHKey) -> bool:
        blob = self._host_key_blob
        if blob is None:
            raise CertificateRejected("it cannot be inspected")
        certified = asyncssh.import_certificate(wire_type(blob) + b" " + base64.b64encode(blob)).key
        self._see(Shown(certified, addr, Certificate(blob, key)))
        return True

    def begin_auth(self, username: str) -> None:
        self.proved = True
        if self._login is None:
            raise KeyProved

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
        answers = await login.answer(f"{name}\n{instructions}", prompts)
        return None if answers is None else list(map(as_secret, answers))

    async def _settled_login(self) -> Login:
        await self._settle()
        assert self._login is not None
        return self._login

    def _note_host_key(self, blob: bytes) -> None:
        self._host_key_blob = blob

    def _see(self, shown: Shown) -> None:
        try:
            self._check.see(shown)
        except ValueError as error:  # asyncssh would take this for the host's fault, and it is ours.
            raise RuntimeError("The host key check failed.") from error
