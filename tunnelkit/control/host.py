"""Answering the calls of a `SocketHandle`, in the process that has the engine."""

import contextlib
import logging
import socket
from collections.abc import Iterator, Sequence
from typing import Any, cast

from tunnelkit.config.plan import Plan, forward_from_json
from tunnelkit.control.loans import CommandLoan, ConnectionLoan, Loan, PassedSockets
from tunnelkit.control.local import LocalHandle, PortMemory
from tunnelkit.control.peer import Peer, PeerLost
from tunnelkit.engine.engine import Engine
from tunnelkit.errors import GatewayError, TunnelError, UndeliveredError
from tunnelkit.model.addresses import Endpoint, Target, parse_target
from tunnelkit.model.events import Audience, Prompt
from tunnelkit.relay.remote import RemoteCommand

log = logging.getLogger(__name__)

MAX_STREAMS = 1024
"""The most streams that one caller may have open, or opening, at once."""


async def prompt_through(peer: Peer, prompt: Prompt) -> str | None:
    """Send a prompt to the process at the other end of `peer`. Return its answer, or None if that process has gone."""
    with contextlib.suppress(PeerLost):
        return cast(str | None, await peer.ask("prompt", prompt))
    return None


class Host:
    """Answers the calls that one other process, the caller, makes to an engine.

    The Host owns the streams and temporary forwards that the caller opens. Whoever made the Host calls `release` to
    close them, unless the engine itself is closed instead. `memory` stores the ports of forwards that are to stay.
    """

    def __init__(self, engine: Engine, peer: Peer, memory: PortMemory | None = None) -> None:
        self._engine = engine
        self._peer = peer
        self._tunnel = LocalHandle(engine, memory)
        self._held = contextlib.ExitStack()
        self._loans: dict[int, Loan] = {}
        self._opening = 0
        self._sockets: PassedSockets | None = None

    async def answer(self, name: str, arguments: Sequence[Any]) -> object:
        """Carry out one call, and return its result. Raises TunnelError if the call fails or is unknown.

        This is the `Handler` of the caller's connection.
        """
        engine = self._engine
        tunnel = self._tunnel
        match name, arguments:
            case "status", []:
                return engine.status()
            case "close", [] | [bool()]:  # The closing goes on even if the caller cancels this call.
                engine.lifecycle.why_closed = "It was closed with `tunnelkit close`."
                await engine.close_in_background(drain=all(arguments))
                return engine.status()
            case "borrow", []:  # The tunnel is not idle until the caller hangs up.
                self._held.enter_context(engine.borrow())
                return None if engine.lifecycle.is_ending else engine.plan.to_json()
            case "release", []:
                await self._release()
            case "wait_ready", []:
                return await tunnel.wait_ready()
            case "wait", []:
                await tunnel.wait()
            case "settle", []:
                await tunnel.settle()
            case "note_for", [str(error_text)]:
                return await tunnel.note_for(error_text)
            case "add", [list(specs), bool(keep)]:
                return await tunnel.add([*map(forward_from_json, specs)], keep=keep)
            case "remove", [list(names)]:
                await tunnel.remove(names)
            case "reload", [plan, bool(can_ask)]:
                audience = Audience(self._ask if can_ask else None, lambda notice: self._peer.notify("notice", *notice))
                return await tunnel.reload(Plan.from_json(plan), audience)
            case "probe", [str(target)]:
                await tunnel.probe(parse_target(target))
            case "connect", [int(number), str(target), sock, callers_end]:
                with self._room_for(sock, callers_end):
                    self._loans[number] = await self._connect(parse_target(target), sock, callers_end)
            case "carry", [str(host), int(port), sock]:
                tunnel.carry(sock, Endpoint(host, port))
            case "carry_and_wait", [str(host), int(port), sock]:
                await tunnel.carry_and_wait(sock, Endpoint(host, port))
            case "open_remote", [int(number), command, bool(with_agent), sock, callers_end]:
                with self._room_for(sock, callers_end):
                    remote = await tunnel.open_remote(command, RemoteCommand, with_agent)
                    self._loans[number] = CommandLoan(engine, remote, sock, callers_end)
            case _, [int(number), *details]:
                return await self._answer_for_stream(name, number, details)
            case _:
                raise TunnelError(f"The running tunnel does not know the call {name!r}.")
        return None

    async def release(self) -> None:
        """Close the caller's streams and temporary forwards, and stop counting the caller as a user of the tunnel.

        Call this after the caller has hung up. An upload that is cut off is logged, as nobody is left to raise it to.
        """
        with self._held:
            try:
                await self._release()
            except UndeliveredError as error:
                log.warning("%s", error)

    async def _release(self) -> None:
        try:
            await self._tunnel.release()
        finally:
            # Close our copies of the caller's sockets only after their relays have ended. A live relay would take the
            # close for a clean EOF from the caller, and pass a cut upload on as complete.
            if self._sockets is not None:
                self._sockets.reset_clients()
            while self._loans:
                self._loans.popitem()[1].close()

    async def _answer_for_stream(self, name: str, number: int, details: Sequence[Any]) -> object:
        match name, self._loans.get(number), details:
            case "ending", Loan() as loan, []:
                return loan.ending()
            case "exit_status", CommandLoan() as loan, []:
                return await loan.exit_status()
            case "signal", CommandLoan() as loan, [str(signal_name)]:
                loan.command.signal(signal_name)
            case "release_stream", Loan() as loan, []:
                await loan.release()
                self._loans.pop(number, None)
            case "abort_stream", Loan(), []:
                await self._loans.pop(number).abort()
            case _:
                raise GatewayError("The stream has been closed.")
        return None

    async def _connect(self, target: Target, sock: socket.socket, callers_end: socket.socket) -> Loan:
        if self._sockets is None:
            self._sockets = PassedSockets(self._engine)
            self._engine.forwards.admit(self._sockets)
            self._tunnel.lent.add(self._sockets)
        upstream = await self._engine.open_upstream(target, self._sockets.counters)
        return ConnectionLoan(self._sockets.relay(sock, upstream), upstream, callers_end)

    @contextlib.contextmanager
    def _room_for(self, *sockets: socket.socket) -> Iterator[None]:
        """Count a stream against MAX_STREAMS while the block opens it, and close its sockets if that fails."""
        self._opening += 1
        try:
            if len(self._loans) + self._opening > MAX_STREAMS:
                raise TunnelError(
                    f"A running tunnel lends a process at most {MAX_STREAMS} streams at once. Use a forward."
                )
            yield
        except BaseException:
            for sock in sockets:
                sock.close()
            raise
        finally:
            self._opening -= 1

    async def _ask(self, prompt: Prompt) -> str | None:
        return await prompt_through(self._peer, prompt)
