"""Starting commands on the gateway. No command is started twice: once its session is open, a lost link is an error."""

import asyncio
import contextlib
import os
import re
import shlex
from collections.abc import Sequence
from functools import partial
from typing import cast

import anyio
import asyncssh

from tunnelkit.errors import GatewayError, SettingsError, TargetError
from tunnelkit.links.pool import LinkPool
from tunnelkit.model.secrets import printable
from tunnelkit.relay.channel import Channel
from tunnelkit.relay.counters import Counters
from tunnelkit.relay.opener import LinkDied, Opener, Sizes
from tunnelkit.relay.remote import Session
from tunnelkit.relay.stream import StreamSet
from tunnelkit.ssh import asyncssh_compat
from tunnelkit.ssh.link import Link

MAX_COMMAND = 128 * 1024
"""The remote shell gets a command as one argument, and this is Linux's limit on the size of one."""

_TRIES_ALONE = 5
_RETRY = 0.05
"""sshd frees a session a moment after it has closed, so even with none of ours open, one refusal is not final."""
_RECHECK = 1.0


class _CommandChannel(Channel, Session):
    """The SSH channel of a remote command."""

    with_agent = True
    closes_when_drained = False

    @property
    def returncode(self) -> int | None:
        return self.ssh.get_returncode()

    def send_signal(self, name: str) -> None:
        self.ssh.send_signal(name)

    def connection_made(self, chan: asyncssh.SSHClientChannel[bytes]) -> None:
        if not self.with_agent:
            asyncssh_compat.withhold_agent(chan)
        super().connection_made(chan)


class Sessions:
    """Starts a tunnel's remote commands, and queues them while the server has no session to give (MaxSessions)."""

    def __init__(self, opener: Opener, pool: LinkPool, streams: StreamSet) -> None:
        self._opener = opener
        self._pool = pool
        self._streams = streams
        self._queue = asyncio.Lock()

    async def open(self, command: str | Sequence[str], with_agent: bool) -> Session:
        """Start a command, and return its upstream. Raises TunnelError.

        The remote shell reads a string, while the items of a list reach the command as they are.
        """
        line = _command_line(command)
        if not self._queue.locked():
            with contextlib.suppress(asyncssh.ChannelOpenError):
                return await self._try(line, with_agent)
        async with self._queue:
            return await self._keep_trying(line, with_agent)

    async def open_on(self, link: Link, command: str) -> Channel:
        """Start a command of tunnelkit's own on this very link, uncounted. Raises TargetError or LinkDied."""
        session = _CommandChannel(link, self._opener.budget, Counters(), set())
        session.with_agent = False
        try:
            await self._start(session, _command_line(command))
        except asyncssh.ChannelOpenError as error:
            raise _no_sessions(error) from error
        return session

    async def _keep_trying(self, line: bytes, with_agent: bool) -> Session:
        tries_alone = 0
        while True:
            open_before = self._count_open()
            try:
                return await self._try(line, with_agent)
            except asyncssh.ChannelOpenError as error:
                open_now = self._count_open()
                tries_alone = 0 if open_now else tries_alone + 1
                if tries_alone == _TRIES_ALONE:
                    raise _no_sessions(error) from error
            if open_now and open_now >= open_before:
                with anyio.move_on_after(_RECHECK):
                    await self._streams.endings.wait()
            else:
                await anyio.sleep(_RETRY)

    def _count_open(self) -> int:
        return sum(isinstance(channel, _CommandChannel) for channel in self._opener.channels)

    async def _try(self, line: bytes, with_agent: bool) -> Session:
        opener = self._opener
        while True:
            link = await self._pool.acquire(opener.hold_deadline())
            session = _CommandChannel(link, opener.budget, self._streams.counters, opener.channels)
            session.with_agent = with_agent
            try:
                await self._start(session, line)
                return session
            except LinkDied as error:
                if session.has_opened:
                    raise GatewayError(f"{error} The command may or may not have run.") from None

    async def _start(self, session: _CommandChannel, line: bytes) -> None:
        """Start a command. Raises TargetError, LinkDied, or ChannelOpenError if the server has no session to give."""
        hop = session.link.hop
        try:
            sizes = self._opener.sizes(session.first_window)
            await self._opener.see_through(session, partial(_request, session, line, sizes))
        except TimeoutError:
            raise TargetError(f"Starting a command on {hop} timed out. Raise target_timeout.", "timeout") from None
        except asyncssh.ChannelOpenError as error:
            if not session.has_opened:
                raise
            raise TargetError(f"The {hop} does not let this user run commands.", "prohibited") from error


def _no_sessions(error: asyncssh.ChannelOpenError) -> TargetError:
    return TargetError(
        f"The gateway refuses to open a session: {printable(error.reason)}. "
        "It may allow forwarding only: see MaxSessions in its sshd_config.",
        "prohibited",
    )


async def _request(session: Channel, line: bytes, sizes: Sizes) -> None:
    command = cast(str, line)  # asyncssh sends bytes as they are, so a command need not be UTF-8.
    await session.link.connection.create_session(lambda: session, command, request_pty=False, encoding=None, **sizes)


def _command_line(command: str | Sequence[str]) -> bytes:
    if isinstance(command, str | bytes):
        text = _text(command)
    else:
        text = shlex.join(map(_text, [command] if isinstance(command, os.PathLike) else command))
        if re.match(r"\w+=|-", text):  # The shell would take this word for an assignment or an option.
            text = "''" + text
    try:
        line = text.encode("utf-8", "surrogateescape")
    except UnicodeError:
        raise SettingsError("A remote command must be text that UTF-8 can encode.") from None
    if not line.strip() or b"\0" in line or len(line) > MAX_COMMAND:
        raise SettingsError(f"A remote command must not be empty, hold a NUL, or be longer than {MAX_COMMAND} bytes.")
    return line


def _text(word: object) -> str:
    return word.decode("utf-8", "surrogateescape") if isinstance(word, bytes) else str(word)
