"""A tunnel that runs in another process, with those methods of an Engine that its borrowers need."""

import contextlib
import itertools
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from typing import ParamSpec, TypeVar, cast

import anyio

from tunnelkit.control import commands
from tunnelkit.control.borrowed import BorrowedSession, BorrowedUpstream
from tunnelkit.control.commands import Command, Description
from tunnelkit.control.peer import Peer, PeerLost
from tunnelkit.errors import GatewayError, TunnelError, tunnel_closed, tunnel_forked
from tunnelkit.model.addresses import ForwardKind, ForwardSpec, Target
from tunnelkit.model.status import ForwardStatus, State, Status
from tunnelkit.relay.counters import Counters
from tunnelkit.relay.remote import RemoteStream
from tunnelkit.relay.stream import Stream, StreamSet
from tunnelkit.runtime.fork import Owner
from tunnelkit.runtime.tasks import TaskScope

P = ParamSpec("P")
T = TypeVar("T")
Remote = TypeVar("Remote", bound=RemoteStream)

STATUS_INTERVAL = 0.25
_FLUSH_PATIENCE = 5.0
"""How long closing waits for the tunnel to take what was written to streams."""


class Attachment:
    """Owns a connection to the tunnel's control socket, and the streams on it. Closing leaves the tunnel running.

    It is a Controller, whose `forward` lasts until it closes and whose `close` closes only itself.
    """

    def __init__(self, peer: Peer, status: Status, description: Description | None) -> None:
        self.description = description
        """The first release has none."""
        self.tasks = TaskScope()
        self.held = contextlib.AsyncExitStack()
        """What is closed along with it."""
        self._peer = peer
        self._status = status
        self._numbers = itertools.count()
        self._streams = StreamSet(Counters())
        self._stream_tasks = TaskScope()
        self._is_closed = False
        self._owner = Owner()

    @property
    def state(self) -> State:
        return self._status.state

    async def call(self, command: Command[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        own: dict[str, Callable[..., Awaitable[object]]] = {
            commands.forward.name: self._forward,
            commands.remove.name: self._remove,
            commands.wait.name: self.wait,
            commands.close.name: self._close_and_tell,
            commands.status.name: self.refresh,
        }
        if command.name in own:
            return cast(T, await own[command.name](*args))
        return await self._ask(command, *args, **kwargs)

    def status(self) -> Status:
        """As it was at the last `refresh`."""
        if self._owner.was_forked:
            raise tunnel_forked(self._owner.pid)
        return self._status

    async def refresh(self) -> Status:
        try:
            self._status = replace(await self._peer.call(commands.status), name=self._status.name)
        except PeerLost:
            self._note_closed()
        return self._status

    async def keep_refreshing(self) -> None:
        while (await self.refresh()).state != "closed":
            await anyio.sleep(STATUS_INTERVAL)

    async def add(self, spec: ForwardSpec) -> ForwardStatus:
        """Add a forward for as long as this attachment lasts."""
        from tunnelkit.config.plan import forward_to_json

        (added,) = await self._ask(commands.add, [forward_to_json(spec)], True)
        await self.refresh()
        return added

    async def probe(self, target: Target) -> None:
        await self._ask(commands.probe, str(target))

    async def connect(self, target: Target) -> Stream:
        number = await self._open(lambda number: self._ask(commands.open_stream, number, str(target)))
        return Stream(BorrowedUpstream(self, number, self._stream_tasks), self._streams)

    async def open_remote(self, command: str | Sequence[str], kind: type[Remote], with_agent: bool = True) -> Remote:
        words = command if isinstance(command, str) else [str(word) for word in command]
        number = await self._open(lambda number: self._ask(commands.open_command, number, words, with_agent))
        return kind(BorrowedSession(self, number, self._stream_tasks), self._streams)

    async def wait(self) -> None:
        """Wait until the tunnel, or this attachment, is closed. If the tunnel fails instead, raise the cause."""
        with contextlib.suppress(PeerLost):
            await (self._peer.call(commands.wait) if lends_link(self.description) else self._peer.wait_closed())
        self._note_closed()

    async def close(self, *, drain: bool = False) -> None:
        """Pass on what was written to streams, and hang up. There is nothing else to `drain`."""
        if self._owner.was_forked:
            return
        self.tasks.cancel()
        self._streams.close()
        try:
            with anyio.move_on_after(_FLUSH_PATIENCE):
                await self._stream_tasks.wait()
        finally:
            self._is_closed = True
            self._stream_tasks.cancel()
            self._peer.close()
            self._note_closed()
            await self.held.aclose()

    async def _ask(self, command: Command[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        if self._is_closed:
            raise tunnel_closed()
        try:
            return await self._peer.call(command, *args, **kwargs)
        except PeerLost:
            raise GatewayError(f"The running tunnel {self._status.name} has ended.") from None

    async def _open(self, request: Callable[[int], Awaitable[None]]) -> int:
        number = next(self._numbers)
        try:
            await request(number)
        except anyio.get_cancelled_exc_class():  # The tunnel may have opened it all the same.
            self._stream_tasks.spawn(self._give_back, number)
            raise
        return number

    async def _give_back(self, number: int) -> None:
        with contextlib.suppress(TunnelError):
            await self._ask(commands.close_stream, number)

    async def _forward(self, target: str, kind: ForwardKind) -> ForwardStatus:
        return await self.add(commands.spec_of(target, kind))  # A socket's path is relative to our folder.

    async def _remove(self, name: str) -> None:
        if not self._is_closed:  # Its lent forwards have gone with it, and the others are no longer ours.
            await self._ask(commands.remove, name)
            await self.refresh()

    async def _close_and_tell(self, drain: bool) -> Status:
        await self.close()
        return self._status

    def _note_closed(self) -> None:
        self._status = replace(self._status, state="closed", ready=False, reason="The tunnel is closed.")


def lends_link(description: Description | None) -> bool:
    """Whether the tunnel's release can open streams and change forwards for another process."""
    return description is not None and commands.open_stream.name in description.get("commands", ())
