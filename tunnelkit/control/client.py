"""The handle of a tunnel in another process. Its methods send calls over a socket to a `Host` (host.py) there."""

import contextlib
import itertools
import os
import socket
import weakref
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import anyio

from tunnelkit.config.plan import Plan, forward_to_json
from tunnelkit.control.borrowed import BorrowedSession, BorrowedUpstream
from tunnelkit.control.handle import Remote, TunnelHandle
from tunnelkit.control.peer import Peer, PeerLost
from tunnelkit.errors import GatewayError, TunnelError, UndeliveredError, tunnel_closed, tunnel_forked
from tunnelkit.model.addresses import Endpoint, ForwardSpec, Target
from tunnelkit.model.status import ForwardStatus, Reloaded, Status
from tunnelkit.relay.counters import Counters
from tunnelkit.relay.stream import Stream, StreamSet
from tunnelkit.runtime.fork import Owner
from tunnelkit.runtime.tasks import Notifier, TaskScope

Borrowed = TypeVar("Borrowed", bound=BorrowedUpstream)

STATUS_INTERVAL = 0.25
"""How many seconds `follow_status` waits between requests for the tunnel's status."""
_LEAST_FLUSH = 1.5
"""How many seconds `close` allows for handing written data to the tunnel, if the `drain` setting is shorter."""


class SocketHandle(TunnelHandle):
    """The handle of a borrowed tunnel, which is one that runs in another process and keeps running after `close`.

    The handle owns the connection `peer` and the streams that were opened through it. `TunnelHandle` documents the
    methods.
    """

    def __init__(self, peer: Peer, plan: Plan, status: Status) -> None:
        self.plan = self.asked = plan
        self._peer = peer
        self._status = status
        self._numbers = itertools.count()
        self._streams = StreamSet(Counters())
        self._upstreams: weakref.WeakSet[BorrowedUpstream] = weakref.WeakSet()
        self._writes = Notifier()
        self._tasks = TaskScope(on_crash=lambda error: peer.close())  # A crash fails this handle, and all its streams.
        self._is_closed = False
        self._was_end_reported = False
        """Whether a call or a stream has raised the error that the tunnel's process has gone."""
        self._owner = Owner()

    async def status(self) -> Status:
        try:
            # Keep the name that we have. A tunnel configured by TUNNELKIT_* variables is listed under a derived name,
            # which its own status lacks.
            self._status = replace(await self._peer.ask("status"), name=self._status.name)
        except PeerLost:
            self._status = replace(self._status, state="closed", ready=False, reason="The tunnel is closed.")
        return self._status

    def follow_status(self) -> Callable[[], Status]:
        async def keep_asking() -> None:
            while (await self.status()).state != "closed":
                await anyio.sleep(STATUS_INTERVAL)

        def latest() -> Status:
            if self._owner.was_forked:
                raise tunnel_forked(self._owner.pid)
            return self._status

        self._tasks.spawn(keep_asking)
        return latest

    async def wait_ready(self) -> bool:
        with contextlib.suppress(PeerLost):
            return bool(await self._peer.ask("wait_ready")) and (await self.status()).state != "closed"
        return False

    async def add(self, specs: Sequence[ForwardSpec], *, keep: bool = False) -> list[ForwardStatus]:
        added: list[ForwardStatus] = await self._ask("add", [forward_to_json(spec) for spec in specs], keep)
        await self.status()
        return added

    async def remove(self, names: Sequence[str]) -> None:
        # Closing removed the forwards that this handle added, and a closed handle must not remove any others.
        if not self._is_closed:
            await self._ask("remove", names)
            await self.status()

    async def reload(self, plan: Plan, can_ask: bool) -> Reloaded:
        """Give the tunnel a new plan, and return what changed. Raises TunnelError.

        If the change needs a login and `can_ask` is true, the login's prompts go to the handler of `peer`.
        """
        done: Reloaded = await self._ask("reload", plan.to_json(), can_ask)
        return done

    async def probe(self, target: Target) -> None:
        await self._ask("probe", str(target))

    async def connect(self, target: Target) -> Stream:
        return Stream(await self._open(BorrowedUpstream, "connect", str(target)), self._streams)

    def carry(self, sock: socket.socket, target: Endpoint) -> None:
        self._peer.notify("carry", target.host, target.port, sockets=[sock])

    async def carry_and_wait(self, sock: socket.socket, target: Endpoint) -> None:
        await self._ask("carry_and_wait", target.host, target.port, sockets=[sock])

    async def open_remote(self, command: str | Sequence[str], kind: type[Remote], with_agent: bool = True) -> Remote:
        if isinstance(command, str | bytes):
            words: str | list[str] = os.fsdecode(command)
        else:
            items = [command] if isinstance(command, os.PathLike) else command
            words = [os.fsdecode(word) if isinstance(word, bytes) else str(word) for word in items]
        return kind(await self._open(BorrowedSession, "open_remote", words, with_agent), self._streams)

    async def note_for(self, error_text: str) -> str | None:
        note: str | None = await self._ask("note_for", error_text)
        return note

    async def settle(self) -> None:
        # A tunnel that has closed reported any loss to whoever closed it. Of one that was killed, `close` tells.
        with contextlib.suppress(PeerLost):
            await self._peer.ask("settle")

    async def wait(self) -> None:
        with contextlib.suppress(PeerLost):
            await self._peer.ask("wait")
        await self.status()
        if self._peer.has_vanished and not self._is_closed:
            self._note_end_reported()
            raise await self._why_lost()

    async def close(self, *, drain: bool = False) -> None:
        if self._owner.was_forked or self._is_closed:
            return
        self._is_closed = True
        upstreams = list(self._upstreams)
        try:
            self._streams.close()
            # A command need not read all of its input, so only what is on its way to a target counts as lost.
            uploads = [upstream for upstream in upstreams if not isinstance(upstream, BorrowedSession)]
            with anyio.move_on_after(max(self.plan.settings.drain, _LEAST_FLUSH)):
                await self._writes.until(lambda: not any(upstream.unsent for upstream in upstreams))
            unsent = sum(upstream.unsent for upstream in uploads)
            with contextlib.suppress(PeerLost):
                await self._let_go(drain)
            if self._peer.has_vanished and not self._was_end_reported:
                raise UndeliveredError(
                    "The tunnel's process ended without closing, so an upload may not have been delivered in full. "
                    "Check what the target has, and send the rest again."
                )
            if unsent:
                raise UndeliveredError(
                    "What was written to a stream was not delivered: its target is slow, or `drain` is too short."
                )
        finally:
            self._peer.close()
            self._tasks.cancel()
            for upstream in upstreams:
                upstream.hang_up()
            self._status = replace(self._status, state="closed", ready=False, reason="The tunnel is closed.")

    async def _let_go(self, drain: bool) -> None:
        """Tell the tunnel that this handle is closing. A subclass that owns the tunnel closes it instead."""
        await self._peer.ask("release")

    async def _why_lost(self) -> GatewayError:
        return GatewayError(f"The running tunnel {self._status.name} has ended.")

    def _note_end_reported(self) -> None:
        self._was_end_reported = self._peer.is_lost

    async def _ask(self, name: str, *arguments: object, sockets: Sequence[socket.socket] = ()) -> Any:
        try:
            return await self._peer.ask(name, *arguments, sockets=sockets)
        except PeerLost:
            self._note_end_reported()
            raise (tunnel_closed() if self._is_closed else await self._why_lost()) from None

    async def _open(self, kind: type[Borrowed], call: str, *arguments: object) -> Borrowed:
        """Make a `call` that opens a stream over a new socket pair, and return our side of it as a `kind`.

        The tunnel gets its own end and a copy of ours. It holds the copy open, so that this process's death does not
        look like a clean end of file.
        """
        number = next(self._numbers)
        with contextlib.ExitStack() as undo:
            try:
                ours, theirs = map(undo.enter_context, socket.socketpair())
                copy = ours.dup()
            except OSError as error:
                raise TunnelError(f"Cannot make a socket for the stream: {error.strerror}.") from error
            undo.pop_all()
        try:
            await self._ask(call, number, *arguments, sockets=[theirs, copy])
        except BaseException:
            ours.close()
            self._peer.notify("abort_stream", number)  # If this was cancelled, the tunnel may have opened it.
            raise
        upstream = kind(ours, self._peer, number, self._tasks, self._writes)
        upstream.on_error_read = self._note_end_reported
        self._upstreams.add(upstream)
        return upstream
