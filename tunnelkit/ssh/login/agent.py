"""One login's use of the ssh-agent, which may be dead, or may be asking its owner."""

import asyncio
import time
from collections.abc import Awaitable, Callable

import anyio
import asyncssh

from tunnelkit.errors import TunnelError
from tunnelkit.runtime.tasks import TaskScope
from tunnelkit.ssh.clock import DialClock, Wait
from tunnelkit.ssh.login import keyring
from tunnelkit.ssh.login.keyring import KeyReads
from tunnelkit.ssh.trust.known_hosts import key_fingerprint, wire_type

Bind = Callable[[asyncssh.SSHAgentClient], Awaitable[None]]
"""Tells an agent which host its connection is for. A key with destination constraints needs that."""

_SLOW_SIGNATURE = 0.5
"""An agent that signs by itself takes far less."""


class _Connection(asyncssh.SSHAgentClient):
    """Is bound before it signs, and notes a refusal to sign, which asyncssh passes over in silence."""

    def __init__(self, path: str, clock: DialClock) -> None:
        super().__init__(path)
        self.bind: Bind | None = None
        self.refusals: list[str] = []
        self.was_slow = False
        self._clock = clock

    async def bind_once(self) -> None:
        bind = self.bind
        self.bind = None
        if bind is not None:
            await bind(self)

    async def sign(self, key_blob: bytes, data: bytes, flags: int = 0) -> bytes:
        with self._clock.waiting_for(Wait.AGENT):
            await self.bind_once()
            started = time.monotonic()
            try:
                signature = await super().sign(key_blob, data, flags)
            except ValueError:
                self.refusals.append(key_fingerprint(key_blob))
                raise
        needs_touch = wire_type(key_blob).startswith(b"sk-")
        self.was_slow |= needs_touch or time.monotonic() - started > _SLOW_SIGNATURE
        return signature


class AgentKeys:
    """Owns the connection, and the request for its keys, which goes on while other keys are tried."""

    def __init__(self, path: str | None, reads: KeyReads, clock: DialClock) -> None:
        self._path = path
        self._reads = reads
        self._clock = clock
        self._connection = _Connection(path or "", clock)
        self._tasks = TaskScope()
        self._was_asked = False
        self._has_answered = asyncio.Event()
        self._pairs: list[asyncssh.SSHKeyPair] | None = None
        self._failure: TunnelError | None = None

    @property
    def is_pending(self) -> bool:
        return self._was_asked and not self._has_answered.is_set()

    @property
    def has_refused(self) -> bool:
        return bool(self._connection.refusals)

    @property
    def has_signed_slowly(self) -> bool:
        return self._connection.was_slow

    @property
    def notes(self) -> list[str]:
        if self._was_asked and self._pairs is None:
            return [f"The agent at {self._path} does not answer."]
        why = "It does if the use is not confirmed, or the key is limited to other hosts (ssh-add -h)."
        return [f"The agent refused to sign with {key}. {why}" for key in self._connection.refusals]

    def bind_with(self, bind: Bind) -> None:
        self._connection.bind = bind

    def close(self) -> None:
        self._tasks.cancel()
        self._connection.close()

    async def keys(self, patient: bool = False) -> list[asyncssh.SSHKeyPair]:
        """Unless `patient`, there are none while a slow agent `is_pending`. Raises Unavailable."""
        if not self._path:
            return []
        with self._clock.waiting_for(Wait.AGENT):
            if not self._was_asked:
                self._was_asked = True
                self._tasks.spawn(self._ask, self._path)
                with anyio.move_on_after(keyring.AGENT_TIMEOUT):
                    await self._has_answered.wait()
            if patient:
                await self._has_answered.wait()
        if self._failure is not None:
            raise self._failure
        return self._pairs or []

    async def _ask(self, path: str) -> None:
        try:
            self._pairs = await self._reads.agent(path, self._list)
        except TunnelError as error:
            self._failure = error
        finally:
            self._has_answered.set()

    async def _list(self) -> list[asyncssh.SSHKeyPair]:
        await self._connection.bind_once()  # It then leaves out the keys that are not for this host.
        return list(await self._connection.get_keys())
