"""The one interface to a tunnel, wherever it runs."""

import contextlib
import socket
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Self, TypeVar

from tunnelkit.config.plan import Plan
from tunnelkit.errors import TunnelError, UndeliveredError
from tunnelkit.model.addresses import Endpoint, ForwardSpec, Target
from tunnelkit.model.status import ForwardStatus, RemoteResult, Status
from tunnelkit.relay.remote import RemoteCommand, RemoteStream
from tunnelkit.relay.stream import Stream

Remote = TypeVar("Remote", bound=RemoteStream)


class TunnelHandle(ABC):
    """The use of a tunnel that may be on this loop, in a worker process or behind a control socket.

    Use a handle only from the loop that made it. Whoever got it closes it, with `close` or `async with`. Every method
    raises TunnelError if the tunnel cannot do what is asked.
    """

    plan: Plan
    """The plan of the tunnel, as it was when the handle was made."""
    asked: Plan
    """The plan that the handle's user asked for. A borrowed tunnel may differ from it in settings for tuning."""

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        """Close the handle. An `error` that is on its way out is never replaced: it gains notes instead."""
        try:
            if isinstance(error, Exception):
                with contextlib.suppress(TunnelError):
                    if note := await self.note_for(str(error)):
                        error.add_note(note)
        finally:
            try:
                await self.close()
            except UndeliveredError as undelivered:
                if error is None:
                    raise
                error.add_note(f"tunnelkit: {undelivered}")

    @abstractmethod
    async def status(self) -> Status:
        """Return the tunnel's status. Once the handle is closed, its state is `closed`."""

    @abstractmethod
    def follow_status(self) -> Callable[[], Status]:
        """Return a function that gives a recent status without waiting, for callers that cannot await."""

    @abstractmethod
    async def wait_ready(self) -> bool:
        """Return True once the tunnel is ready, or False if it ends instead.

        Raises GatewayError if an outage outlasts the `hold` setting.
        """

    @abstractmethod
    async def add(self, specs: Sequence[ForwardSpec], *, keep: bool = False) -> list[ForwardStatus]:
        """Add all of these forwards, or none of them.

        They go when the handle is closed. With `keep` they stay with the tunnel, which remembers their ports.
        """

    @abstractmethod
    async def remove(self, names: Sequence[str]) -> None:
        """Remove the forwards of these names, if they are there. UndeliveredError is raised after all have gone."""

    @abstractmethod
    async def probe(self, target: Target) -> None:
        """Open and close one connection to a target, which no counter shows."""

    @abstractmethod
    async def connect(self, target: Target) -> Stream:
        """Open a stream to a target. The caller closes it."""

    @abstractmethod
    def carry(self, sock: socket.socket, target: Endpoint) -> None:
        """Take over a connected socket, and relay it to a target like a forward's client, until the handle is closed.

        It raises nothing. A failure is counted, and closes the socket, which the caller has set to reset on close.
        """

    @abstractmethod
    async def carry_and_wait(self, sock: socket.socket, target: Endpoint) -> None:
        """Do as `carry`, but wait for the target, and raise if it cannot be reached. Cancelling ends only the wait."""

    @abstractmethod
    async def open_remote(self, command: str | Sequence[str], kind: type[Remote], with_agent: bool = True) -> Remote:
        """Start a command on the gateway, and return it as that `kind` of stream. The caller closes it."""

    async def remote(self, command: str | Sequence[str], stdin: bytes | str, max_output: int) -> RemoteResult:
        """Run a command on the gateway to its end."""
        running = await self.open_remote(command, RemoteCommand)
        return await running.run_to_end(stdin.encode() if isinstance(stdin, str) else stdin, max_output)

    @abstractmethod
    async def note_for(self, error_text: str) -> str | None:
        """Return the tunnel's latest failure as a note for a program's exception, unless `error_text` says it."""

    @abstractmethod
    async def settle(self) -> None:
        """Wait for the finished uploads of clients that came after the handle was made. Raises UndeliveredError."""

    @abstractmethod
    async def wait(self) -> None:
        """Wait until the tunnel or the handle is closed. If the tunnel fails instead, raise the cause."""

    @abstractmethod
    async def close(self, *, drain: bool = False) -> None:
        """Close the tunnel or, if it is borrowed, only the streams and forwards that were made through this handle.

        With `drain`, the open connections of a tunnel that closes first get the `drain` setting's time to finish.
        Raises UndeliveredError, after closing, if a finished upload was cut off. A second call raises nothing.
        """
