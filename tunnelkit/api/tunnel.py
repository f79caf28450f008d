"""A tunnel for async code."""

from collections.abc import Awaitable, Callable, Sequence

from tunnelkit.api.forwards import Addressed, HasForwards, spec_of
from tunnelkit.control.handle import TunnelHandle
from tunnelkit.model.addresses import ForwardKind, parse_target
from tunnelkit.model.status import MAX_OUTPUT, ForwardStatus, RemoteResult, Status
from tunnelkit.relay.remote import RemoteStream
from tunnelkit.relay.stream import Stream


class Forward(Addressed):
    """One of a tunnel's forwards: a listener, and the target that it leads to."""

    def __init__(self, status: ForwardStatus, remove: Callable[["Forward"], Awaitable[None]]) -> None:
        super().__init__(status)
        self._remove = remove

    async def aclose(self) -> None:
        """Stop listening, deliver what this forward's clients have sent, and reset those that are still connected.

        Other forwards are untouched. Raises UndeliveredError, after closing, if an upload that a client had finished
        was cut off.
        """
        await self._remove(self)


class Tunnel(HasForwards[Forward]):
    """A tunnel for async code, from `async with tunnelkit.open(...)` or `async with tunnelkit.attach(...)`.

    Use it only from the event loop that opened it. Leaving the block closes it.
    """

    def __init__(self, handle: TunnelHandle) -> None:
        self._handle = handle
        self._latest_status = handle.follow_status()
        self._plan = handle.plan
        self._forwards = {each.name: Forward(each, self._remove) for each in self._latest_status().forwards}

    def __repr__(self) -> str:
        return f"<Tunnel {self._plan.shown_gateway} {list(self._forwards.values())}>"

    async def forward(self, target: str, *, kind: ForwardKind = "local") -> Forward:
        """Add a forward, and return it. It lasts until it or this tunnel is closed.

        `target` is written like a target of `open` or, for those kinds, like a value of its `reverse` or `socks`
        setting. Raises TunnelError, and then nothing was added.
        """
        (added,) = await self._handle.add([spec_of(target, kind)])
        forward = self._forwards[added.name] = Forward(added, self._remove)
        return forward

    async def connect(self, target: str) -> Stream:
        """Open a stream to `host:port`, `consul://SERVICE` or a unix socket, with no listener. The caller closes it.

        While the SSH connection is down, this waits for a new one, for up to the `hold` setting's time. Raises
        TargetError if the gateway cannot reach the target, or the SSH connection's error if it is not back in time.
        """
        return await self._handle.connect(parse_target(target))

    async def open_remote(self, command: str | Sequence[str], *, forward_agent: bool = True) -> RemoteStream:
        """Start a command on the gateway, with its stdin and stdout as a stream. The caller closes it.

        A string is read by the remote shell; the items of a list reach the command as they are.
        `forward_agent=False` keeps this command from asking for an agent that the tunnel forwards.
        """
        return await self._handle.open_remote(command, RemoteStream, forward_agent)

    async def remote(
        self, command: str | Sequence[str], *, input: bytes | str = b"", max_output: int = MAX_OUTPUT
    ) -> RemoteResult:
        """Run a command on the gateway with `input` as its stdin, and return its status and output when it ends.

        `command` is as for `open_remote`. A non-zero status is not an error. Raises TunnelError if the link is lost, or
        if the output exceeds `max_output` bytes.
        """
        return await self._handle.remote(command, input, max_output)

    def status(self) -> Status:
        """Return the tunnel's status, which for an attached tunnel may be a quarter of a second old.

        Raises GatewayError in a forked child.
        """
        return self._latest_status()

    async def wait(self) -> None:
        """Wait until the tunnel is closed. If it fails instead, or its closing cuts off an upload, raise the cause."""
        await self._handle.wait()

    async def aclose(self, *, drain: bool = False) -> None:
        """Stop listening, deliver what clients have sent, and close. Leaving the block does this.

        With `drain`, open connections first get the `drain` setting's time to finish. If cancelled, it closes at once.
        A tunnel from `attach` keeps running, and loses only the streams and forwards that were made through this
        object. Raises UndeliveredError, after closing, if an upload that a client had finished was cut off.
        """
        await self._handle.close(drain=drain)

    async def _remove(self, forward: Forward) -> None:
        # If this forward was closed before, a newer one may have its name, and must not be removed.
        if self._forwards.get(forward.name) is forward:
            try:
                await self._handle.remove([forward.name])
            finally:
                if self._forwards.get(forward.name) is forward:
                    del self._forwards[forward.name]
