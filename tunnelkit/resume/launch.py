"""Starting a far end, the process on the gateway that holds resumable connections, over an SSH session.

Nothing is installed there. The session runs Python, which reads the far end's code and its secret token from stdin.
"""

import contextlib
import functools
import json
import re
from collections.abc import AsyncIterator
from importlib import resources

import anyio

from tunnelkit.errors import TargetError
from tunnelkit.model.secrets import printable
from tunnelkit.relay.channel import Channel
from tunnelkit.relay.opener import LinkDied
from tunnelkit.relay.sessions import Sessions
from tunnelkit.runtime.tasks import Notifier
from tunnelkit.runtime.threads import in_thread
from tunnelkit.ssh.link import Link

SHIPPED = (
    "runtime.horizon",
    "runtime.gauge",
    "runtime.limits",
    "runtime.sockets",
    "relay.budget",
    "relay.window",
    "resume.protocol.frames",
    "resume.protocol.lane",
    "resume.protocol.delivery",
    "resume.protocol.streams",
    "resume.far.connector",
    "resume.far.folder",
    "resume.far.sshd",
    "resume.far.targets",
    "resume.far.server",
    "resume.far.daemon",
)
"""The modules that run on the gateway, each after those that it imports."""
PROGRAM = (
    'import sys; print("", "tunnelkit python", *sys.version_info[:2], sep=":", flush=True); '
    "exec(sys.stdin.buffer.read(int(sys.stdin.buffer.readline())))"
)
"""The code on Python's command line. It prints its version, and then reads a length and runs that much code."""
COMMAND = f"python3 -I -S -c '{PROGRAM}'"
"""The command for the session, quoted so that every shell reads it alike.

We send nothing until Python has printed its version, so that a forced command is never fed our code or the token.
"""
OLDEST_PYTHON = (3, 8)
"""The oldest version that the modules in SHIPPED run on."""
SEARCH = (
    "/bin/sh -c 'IFS=:; for d in $PATH; do for p in $d/python $d/python3.? $d/python3.??; do "
    f'$p -I -S -c "import sys; sys.exit(sys.version_info < {OLDEST_PYTHON})" </dev/null 2>/dev/null '
    f"""&& exec $p -I -S -c "$0"; done; done; exit 127' '{PROGRAM}'"""
)
"""The command for a gateway whose `python3` is missing or too old. It runs any recent enough Python on PATH."""
DEMO_SERVER = "tunnelkit_demo"
"""The server name of the gateway of `tunnelkit demo`. Apart from OpenSSH, only it may run a far end."""

_HELLO = re.compile(rb":tunnelkit python:(\d+):(\d+)\r?\n")
_ANSWER = re.compile(rb"tunnelkit far end:(\[.*\])\r?\n")
_KEPT_OUTPUT = 8192
_NOT_FOUND = 127
_PARTING = 1.5
"""Seconds to wait for a session that failed to close by itself."""


def cannot_resume(link: Link, why: str) -> TargetError:
    """Return the error for a gateway on which `resume` cannot work. `why` is one or more whole sentences."""
    return TargetError(
        f"Cannot use `resume` with {link.hop}. {why} Without `resume`, none of this is needed.", "prohibited"
    )


@contextlib.asynccontextmanager
async def launched(
    sessions: Sessions, link: Link, settings: dict[str, object], timeout: float
) -> AsyncIterator[tuple[str, bool]]:
    """Start a far end with these `settings`, and yield its socket's path and whether it has replaced a live one.

    The block must prove the token on a channel to that socket, or else the far end exits when the block ends. Raises
    TargetError or LinkDied.
    """
    if not link.is_openssh and not link.server_version.endswith(DEMO_SERVER):
        raise cannot_resume(
            link,
            f"Its server is not OpenSSH, but {printable(link.server_version)}. A far end can reach any target, and "
            "only OpenSSH is known to refuse its socket to a user whose targets are limited, as by permitopen.",
        )
    program = await in_thread(_program)
    launch = await _start_python(sessions, link, timeout)
    try:
        if launch.channel.accepts_data:  # If it does not, no answer comes, and `expect` explains why.
            launch.channel.write(program + json.dumps(settings).encode() + b"\n")
        path, has_superseded = json.loads((await launch.expect(_ANSWER))[1])
        yield path, has_superseded
    except TargetError:
        await launch.see_off()
        raise
    finally:
        launch.channel.discard(flush=True)


async def _start_python(sessions: Sessions, link: Link, timeout: float) -> "_Launch":
    """Return a session in which a recent Python waits for our code. If there is none, raise the error of `python3`."""
    errors = []
    for command in (COMMAND, SEARCH):
        try:
            launch = _Launch(await sessions.open_on(link, command), timeout)
        except TargetError as error:
            errors.append(cannot_resume(link, f"It has to run python3 there. {error}"))
            break
        try:
            major, minor = map(int, (await launch.expect(_HELLO)).groups())
            if (major, minor) >= OLDEST_PYTHON:
                return launch
            errors.append(cannot_resume(link, f"Its python3 is {major}.{minor}, and 3.8 or later is needed."))
        except TargetError as error:
            errors.append(error)
        except BaseException:
            launch.channel.discard()
            raise
        await launch.see_off()
    raise errors[0]


class _Launch:
    """The SSH session that starts a far end. The user's start-up files may write any amount to its output."""

    def __init__(self, channel: Channel, timeout: float) -> None:
        self.channel = channel
        self._timeout = timeout
        self._output = b""
        self._has_python = False
        self._changes = Notifier()
        channel.on_change = self._changes.notify

    async def expect(self, pattern: re.Pattern[bytes]) -> re.Match[bytes]:
        """Wait for output that matches. Raises TargetError, which explains why none came, or LinkDied."""
        channel = self.channel
        with anyio.move_on_after(self._timeout):
            while channel.backlog or not channel.closed:
                await self._changes.until(lambda: channel.backlog or channel.closed)
                self._output = self._output[-_KEPT_OUTPUT:] + (channel.take() if channel.backlog else b"")
                if found := pattern.search(self._output):
                    self._output = self._output[found.end() :]
                    self._has_python = True
                    return found
        if not channel.link.is_answering:
            raise LinkDied(f"The link to {channel.link.hop} was lost.")
        raise cannot_resume(channel.link, self._explain())

    async def see_off(self) -> None:
        """Ask the session's command to end, wait a moment for that, and close the channel."""
        channel = self.channel
        if channel.accepts_data:
            channel.write_eof()
            if not self._has_python:
                channel.ssh.send_signal("TERM")
        try:
            with anyio.move_on_after(_PARTING):
                await self._changes.until(lambda: channel.closed)
        finally:
            channel.discard()

    def _explain(self) -> str:
        words = printable(self._output[-300:].decode(errors="replace"))
        said = f" It said: {words.rstrip('.')}." if words else ""
        status = self.channel.ssh.get_returncode() if self.channel.closed else None
        if self._has_python:
            return f"The far end did not start under its python3.{said}"
        if status == _NOT_FOUND:
            return f"There is no python3 on the PATH that a command gets there.{said}"
        if self.channel.closed:
            how = f"The command ended with status {status}, and python3 never ran."
        else:
            how = f"python3 had not started after {self._timeout:g} s (target_timeout)."
        return (
            f"{how}{said} python3 may be missing, or the account may have no shell or a forced command: "
            "see ForceCommand in sshd_config, and command= in authorized_keys."
        )


@functools.cache
def _program() -> bytes:
    """Return what PROGRAM reads: the length of the first code, that code, and a line with the modules that it loads."""
    names = [f"tunnelkit.{name}" for name in SHIPPED]
    packages = sorted({name.rsplit(".", depth)[0] for name in names for depth in range(1, name.count(".") + 1)})
    modules = [(name, "") for name in packages] + [(f"tunnelkit.{name}", _source(name)) for name in SHIPPED]
    boot = _source("resume.far.boot").encode()
    return b"%d\n%b%b\n" % (len(boot), boot, json.dumps(modules).encode())


def _source(module: str) -> str:
    return resources.files("tunnelkit").joinpath(module.replace(".", "/") + ".py").read_text("utf-8")
