"""A tunnel for async code."""

from collections.abc import Awaitable, Callable, Sequence

from tunnelkit.api.forwards import Addressed, HasForwards
from tunnelkit.control import commands
from tunnelkit.control.attachment import Attachment
from tunnelkit.control.commands import Caller, Controller
from tunnelkit.engine.engine import Engine
from tunnelkit.model.addresses import ForwardKind, parse_target
from tunnelkit.model.status import MAX_OUTPUT, ForwardStatus, RemoteResult, Status
from tunnelkit.relay.remote import RemoteStream
from tunnelkit.relay.stream import Stream


class Forward(Addressed):
    """One of a tunnel's forwards: `name`, `target`, `kind`, `host`, `port`, `address`, `url` and `aclose()`."""

    def __init__(self, status: ForwardStatus, remove: Callable[["Forward"], Awaitable[None]]) -> None:
        super().__init__(status)
        self._remove = remove

    async def aclose(self) -> None:
        """Stop listening, pass on what its clients have sent, and reset those still there. Others are untouched."""
        await self._remove(self)


class Tunnel(HasForwards[Forward]):
    """What `async with tunnelkit.open(...)` and `attach(...)` give. Use it only from the event loop that opened it."""

    def __init__(self, engine: Engine | Attachment) -> None:
        self._engine = engine
        self._caller: Controller = Caller(engine) if isinstance(engine, Engine) else engine
        status = engine.status()
        self._gateway = status.gateway
        self._forwards = {forward.name: Forward(forward, self._remove) for forward in status.forwards}
        if isinstance(engine, Attachment):  # `status` cannot wait for an answer.
            engine.tasks.spawn(engine.keep_refreshing)

    def __repr__(self) -> str:
        return f"<Tunnel {self._gateway} {self._engine.state} {list(self._forwards.values())}>"

    async def forward(self, target: str, *, kind: ForwardKind = "local") -> Forward:
        """Add a forward, written as for `open`, or for its `reverse` or `socks`. If this raises, nothing was added."""
        forward = Forward(await self._caller.call(commands.forward, target, kind), self._remove)
        self._forwards[forward.name] = forward
        return forward

    async def connect(self, target: str) -> Stream:
        """A stream to `host:port`, `consul://SERVICE` or a socket, with no listener. The caller closes it.

        During an outage it waits like any client. Raises TargetError, or the link's error if none comes in time.
        """
        return await self._engine.connect(parse_target(target))

    async def open_remote(self, command: str | Sequence[str], *, forward_agent: bool = True) -> RemoteStream:
        """Start a command on the gateway, with its stdin and stdout as a stream. The caller closes it.

        A string is read by the remote shell; the items of a list reach the command as they are.
        `forward_agent=False` keeps this command from asking for an agent that the tunnel forwards.
        """
        return await self._engine.open_remote(command, RemoteStream, forward_agent)

    async def remote(
        self, command: str | Sequence[str], *, input: bytes | str = b"", max_output: int = MAX_OUTPUT
    ) -> RemoteResult:
        """Run a command on the gateway to its end. A status other than 0 is no error; a lost link is."""
        return await self._caller.call(commands.remote, command, input, max_output)

    def status(self) -> Status:
        """That of an attached tunnel may be a quarter of a second old. Raises GatewayError in a forked child."""
        return self._engine.status()

    async def wait(self) -> None:
        """Wait until the tunnel is closed. If it fails instead, raise the cause."""
        await self._engine.wait()

    async def aclose(self, *, drain: bool = False) -> None:
        """Stop listening, pass on what was received, and close. Leaving the block does this.

        With `drain`, open connections first get the `drain` setting's time to finish. If cancelled, it closes at once.
        """
        await self._engine.close(drain=drain)

    async def _remove(self, forward: Forward) -> None:
        if self._forwards.get(forward.name) is forward:  # Its name may have gone to another since it was closed.
            try:
                await self._caller.call(commands.remove, forward.name)
            finally:
                if self._forwards.get(forward.name) is forward:
                    del self._forwards[forward.name]
