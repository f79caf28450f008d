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
    """The interface to a tunnel, which may run on this event loop, in a worker process or behind a control socket.

    A handle on a running named tunnel is said to borrow it: closing such a handle leaves the tunnel running.

    Use a handle only from the loop that made it. Whoever got it closes it, with `close` or `async with`. Unless it says
    otherwise, a method raises TunnelError if the tunnel cannot do what is asked.
    """

    plan: Plan
    """The plan of the tunnel, as it was when the handle was made."""
    asked: Plan
    """The plan that the handle's user asked for. A borrowed tunnel may differ from it in settings for tuning."""

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        """Close the handle. If the block raised, add the tunnel's latest failure and any lost upload to it as notes."""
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
        """Add all of these forwards or, if this raises, none of them. Return their statuses.

        The forwards are removed when the handle is closed. With `keep` they stay for as long as the tunnel runs, and a
        named tunnel remembers their ports.
        """

    @abstractmethod
    async def remove(self, names: Sequence[str]) -> None:
        """Remove the forwards of these names, and ignore a name that no forward has.

        Raises UndeliveredError, after removing them all, if an upload that a client had finished was cut off.
        """

    @abstractmethod
    async def probe(self, target: Target) -> None:
        """Check that a target can be reached, by opening and closing one connection. The status does not count it."""

    @abstractmethod
    async def connect(self, target: Target) -> Stream:
        """Open a stream to a target. The caller closes it."""

    @abstractmethod
    def carry(self, sock: socket.socket, target: Endpoint) -> None:
        """Take over a connected socket, and relay it to a target like a forward's client, until the handle is closed.

        This returns at once and raises nothing. If the target cannot be reached, the failure is counted and the socket
        is closed. The caller must have set the socket to reset on close, so that its client sees an error.
        """

    @abstractmethod
    async def carry_and_wait(self, sock: socket.socket, target: Endpoint) -> None:
        """Relay a socket as `carry` does, but return only once the target is reached, and raise if it cannot be.

        Cancelling this ends only the wait, and not the connection.
        """

    @abstractmethod
    async def open_remote(self, command: str | Sequence[str], kind: type[Remote], with_agent: bool = True) -> Remote:
        """Start a command on the gateway, and return it as that `kind` of stream. The caller closes it."""

    async def remote(self, command: str | Sequence[str], stdin: bytes | str, max_output: int) -> RemoteResult:
        """Run a command on the gateway with `stdin` as its input, and return its status and output when it ends."""
        running = await self.open_remote(command, RemoteCommand)
        return await running.run_to_end(stdin.encode() if isinstance(stdin, str) else stdin, max_output)

    @abstractmethod
    async def note_for(self, error_text: str) -> str | None:
        """Return the tunnel's latest failure, worded as a note to add to an exception whose message is `error_text`.

        Return None if there has been no failure, or if `error_text` is that failure's own message.
        """

    @abstractmethod
    async def settle(self) -> None:
        """Wait until the uploads of clients that connected after the handle was made, and have closed, are delivered.

        This closes nothing. Raises UndeliveredError if an upload is not delivered within the `drain` setting's time.
        """

    @abstractmethod
    async def wait(self) -> None:
        """Wait until the tunnel or the handle is closed. If the tunnel fails instead, raise the cause."""

    @abstractmethod
    async def close(self, *, drain: bool = False) -> None:
        """Close the tunnel or, if it is borrowed, only the streams and forwards that were made through this handle.

        If the tunnel itself closes, `drain` first gives its open connections the `drain` setting's time to finish.
        Raises UndeliveredError, after closing, if an upload that a client had finished was cut off. A second call
        raises nothing.
        """
