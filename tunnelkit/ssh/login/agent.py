"""One login's use of the ssh-agent, which may be dead, or may be slow because it is asking its owner for approval."""

import asyncio
import time
from collections.abc import Awaitable, Callable

import anyio
import asyncssh

from tunnelkit.ssh.clock import DialClock, Wait
from tunnelkit.ssh.login import keyring
from tunnelkit.ssh.trust.known_hosts import key_fingerprint, wire_type

_SLOW_SIGNATURE = 0.5
"""An agent that asks nobody signs in far fewer seconds than this."""


class LoginAgent(asyncssh.SSHAgentClient):
    """A connection to the agent at `path`, if there is one. Its owner runs `list_when_wanted` as a task, and closes it.

    Listing is a task of its own so that other keys can be tried while a slow agent asks its owner.
    """

    def __init__(self, path: str | None, reads: keyring.KeyReads, clock: DialClock) -> None:
        super().__init__(keyring.agent_at(path or ""))
        self.bind: Callable[[asyncssh.SSHAgentClient], Awaitable[None]] | None = None
        """A function that tells the agent which host the login is for. Keys that are limited to some hosts need that.
        """
        self.refused_keys: list[str] = []
        """The fingerprints of the keys that the agent would not sign with. asyncssh passes over those in silence."""
        self.has_signed_slowly = False
        """Whether a signature took so long, or came from such a key, that a person probably confirmed it."""
        self._path = path
        self._reads = reads
        self._clock = clock
        self._wanted = asyncio.Event()
        self._answered = asyncio.Event()
        self._pairs: list[asyncssh.SSHKeyPair] | None = None

    @property
    def is_pending(self) -> bool:
        """Whether the agent has been asked for its keys, and has yet to answer."""
        return self._wanted.is_set() and not self._answered.is_set()

    @property
    def notes(self) -> list[str]:
        """Sentences on what went wrong with the agent, for the message of a rejected login."""
        if self._wanted.is_set() and self._pairs is None:
            return [f"The agent at {self._path} does not answer."]
        why = "It does if the use is not confirmed, or the key is limited to other hosts (ssh-add -h)."
        return [f"The agent refused to sign with {key}. {why}" for key in self.refused_keys]

    async def keys(self, patient: bool = False) -> list[asyncssh.SSHKeyPair]:
        """Return the agent's keys, or none if it is dead.

        Unless the caller is `patient`, the first call waits only briefly and later ones not at all, so a slow agent
        seems to have no keys while it `is_pending`.
        """
        if self._path and (patient or not self._wanted.is_set()):
            self._wanted.set()
            with self._clock.waiting_for(Wait.AGENT), anyio.move_on_after(None if patient else keyring.AGENT_TIMEOUT):
                await self._answered.wait()
        return self._pairs or []

    async def list_when_wanted(self) -> None:
        """Fetch the keys once `keys` is called. Raises Unavailable if this process is out of descriptors."""

        async def list_keys() -> list[asyncssh.SSHKeyPair]:
            await self._bind_once()  # The agent then leaves out the keys that are not for this host.
            return list(await self.get_keys())

        await self._wanted.wait()
        self._pairs = await self._reads.agent(self._path or "", list_keys)
        self._answered.set()

    async def sign(self, key_blob: bytes, data: bytes, flags: int = 0) -> bytes:
        """Have the agent sign, and note how that went. asyncssh calls this, and takes ValueError for a refusal."""
        with self._clock.waiting_for(Wait.AGENT):
            await self._bind_once()
            started = time.monotonic()
            try:
                signature = await super().sign(key_blob, data, flags)
            except ValueError:
                self.refused_keys.append(key_fingerprint(key_blob))
                raise
        needs_touch = wire_type(key_blob).startswith(b"sk-")
        self.has_signed_slowly |= needs_touch or time.monotonic() - started > _SLOW_SIGNATURE
        return signature

    async def _bind_once(self) -> None:
        bind, self.bind = self.bind, None
        if bind is not None:
            await bind(self)
