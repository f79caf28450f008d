"""Commands on the gateway. A command is never started twice: once its session is open, a lost link is an error."""

import asyncio
import contextlib
import os
import re
import shlex
from collections.abc import AsyncIterator, Callable, Sequence
from typing import Any

import anyio
import asyncssh

from tunnelkit.config.secrets import printable
from tunnelkit.errors import GatewayError, SettingsError, TargetError
from tunnelkit.forward.channel import Channel, Stderr
from tunnelkit.forward.counters import Counters
from tunnelkit.forward.hub import Hub
from tunnelkit.forward.stream import Stream
from tunnelkit.ssh import internals
from tunnelkit.ssh.link import Link
from tunnelkit.status import RemoteResult

MAX_COMMAND = 128 * 1024  # Linux's limit on one argument, which is what the remote shell gets
KEPT_STDERR = 64 * 1024
_TRIES_ALONE = 5
_RETRY = 0.05
_RECHECK = 1.0


class _Session(Channel):
    with_agent = True

    def connection_made(self, chan: Any) -> None:
        if not self.with_agent:
            internals.withhold_agent(chan)
        super().connection_made(chan)


class RemoteStream(Stream):
    """A command's stdin and stdout, as a Stream."""

    def __init__(self, channel: Channel, on_close: Callable[[Stream], None]) -> None:
        super().__init__(channel, on_close)
        self.stderr = b""
        """The last 64 KiB of stderr that came before the stdout received so far."""

    async def wait(self) -> int:
        """The exit status, as in RemoteResult. Receive to the end first: a command with unread output may not exit."""
        while not self._channel.closed:
            self._check_open()
            await self._wait()
        code: int | None = self._channel.ssh.get_returncode()
        if code is None:
            self._check_open()
            return 255
        return code if code >= 0 else 128 - code

    async def _next_data(self) -> bytes:
        while isinstance(chunk := await self._next_chunk(), Stderr):
            self.stderr = (self.stderr + chunk)[-KEPT_STDERR:]
        return chunk

    async def _output(self) -> AsyncIterator[tuple[int, bytes]]:
        """Both outputs in the order that they came, each chunk with its descriptor: 1 or 2."""
        with contextlib.suppress(anyio.EndOfStream):
            while True:
                chunk = await self._next_chunk()
                yield (2 if isinstance(chunk, Stderr) else 1), chunk

    def _signal(self, name: str) -> None:
        self._channel.ssh.send_signal(name)


class Sessions:
    """Opens sessions, and queues them when the server has no more to give (MaxSessions)."""

    def __init__(self, hub: Hub, counters: Counters) -> None:
        self._hub, self._counters = hub, counters
        self._queue = asyncio.Lock()
        self._freed = asyncio.Event()

    async def open(self, command: str | Sequence[str], with_agent: bool) -> Channel:
        line = _command_line(command)
        if not self._queue.locked():
            with contextlib.suppress(asyncssh.ChannelOpenError):
                return await self._try(line, with_agent)
        async with self._queue:
            tries = 0
            while True:
                self._freed.clear()
                try:
                    return await self._try(line, with_agent)
                except asyncssh.ChannelOpenError as error:
                    # sshd frees a session a moment after it has closed, so even alone one refusal is not final.
                    busy = any(isinstance(channel, _Session) for channel in self._hub.channels)
                    tries = 0 if busy else tries + 1
                    if tries == _TRIES_ALONE:
                        raise TargetError(
                            f"The gateway refuses to open a session: {printable(error.reason)}. "
                            "It may allow forwarding only: see MaxSessions in its sshd_config.",
                            "prohibited",
                        ) from error
                if busy and not self._freed.is_set():
                    with contextlib.suppress(TimeoutError):
                        await asyncio.wait_for(self._freed.wait(), _RECHECK)
                else:
                    await asyncio.sleep(_RETRY)

    def freed(self) -> None:
        self._freed.set()

    async def _try(self, line: bytes, with_agent: bool) -> Channel:
        hub = self._hub
        while True:
            link = await hub.supervisor.wait_for_link(hub.hold_deadline())
            session = _Session(link, hub.budget, self._counters, hub.channels)
            session.with_agent = with_agent
            try:
                await hub.open_channel(session, _request(link, session, line, hub.opening_sizes(session.first_window)))
                return session
            except GatewayError as error:
                if session.ssh is not None:
                    raise GatewayError(f"{error} The command may or may not have run.") from None
            except TimeoutError:
                raise TargetError(
                    f"Starting a command on {link.hop} timed out. Raise target_timeout.", "timeout"
                ) from None
            except asyncssh.ChannelOpenError as error:
                if session.ssh is None:
                    raise
                raise TargetError(f"The {link.hop} does not let this user run commands.", "prohibited") from error


async def run_to_end(stream: RemoteStream, stdin: bytes, max_output: int) -> RemoteResult:
    """Feed a command and collect its output. If that is given up, the command is sent SIGTERM."""

    async def feed() -> None:
        with contextlib.suppress(anyio.BrokenResourceError, anyio.ClosedResourceError):  # it need not read it all
            await stream.send(stdin)
            await stream.send_eof()

    feeding, output = asyncio.create_task(feed()), {1: bytearray(), 2: bytearray()}
    try:
        async for descriptor, chunk in stream._output():
            output[descriptor] += chunk
            if len(output[1]) + len(output[2]) > max_output:
                raise SettingsError(
                    f"The command wrote more than max_output ({max_output} bytes). Raise that, or use open_remote."
                )
        return RemoteResult(await stream.wait(), bytes(output[1]), bytes(output[2]))
    except anyio.ClosedResourceError:
        raise GatewayError("The tunnel was closed while the command was running.") from None
    except BaseException:
        stream._signal("TERM")
        raise
    finally:
        feeding.cancel()
        stream._close()


async def _request(link: Link, session: Channel, line: Any, sizes: dict[str, Any]) -> None:
    await link.connection.create_session(lambda: session, line, request_pty=False, encoding=None, **sizes)


def _command_line(command: str | Sequence[str]) -> bytes:
    if isinstance(command, str | bytes):
        text = _text(command)
    else:
        text = shlex.join(map(_text, [command] if isinstance(command, os.PathLike) else command))
        if re.match(r"\w+=|-", text):  # unquoted, the shell would take it for an assignment or an option of its own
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
