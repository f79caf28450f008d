"""The one table of what can be asked of a tunnel from another thread or process.

Arguments and results must be able to travel: see messages.py. A named tunnel may be older or newer than whoever
calls it, so a command that is `on_socket` keeps its name, arguments and result for good.
"""

import contextlib
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Concatenate, Generic, ParamSpec, Protocol, TypedDict, TypeVar

from tunnelkit.errors import GatewayError, SettingsError, TunnelError
from tunnelkit.model.addresses import ForwardKind, parse_forward
from tunnelkit.model.status import ForwardStatus, RemoteResult, Status

if TYPE_CHECKING:  # A caller needs only the table. It loads neither asyncssh nor pydantic.
    from tunnelkit.config.plan import PlanJson
    from tunnelkit.engine.engine import Engine

P = ParamSpec("P")
T = TypeVar("T")

_LEAST_PATIENCE = 30.0
"""How long a borrower waits for a tunnel whose `hold` is 0."""


@dataclass
class Caller:
    """One party that controls an engine. What it has borrowed is `held` until it hangs up."""

    engine: "Engine"
    held: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)

    async def call(self, command: "Command[P, T]", *args: P.args, **kwargs: P.kwargs) -> T:
        return await command.perform(self, *args, **kwargs)


@dataclass(frozen=True)
class Command(Generic[P, T]):
    """A row of the table. `on_socket` says whether a named tunnel's control socket takes it."""

    name: str
    perform: Callable[Concatenate[Caller, P], Awaitable[T]]
    on_socket: bool


class Controller(Protocol):
    """Carries commands to a tunnel, wherever that is. Arguments are given by position."""

    async def call(self, command: Command[P, T], *args: P.args, **kwargs: P.kwargs) -> T: ...


class Description(TypedDict):
    """What a tunnel says of itself, so that a caller can tell whether it is the one that it wants."""

    file: str | None
    settings: list[str]
    """The names of those that its release knows."""


COMMANDS: dict[str, Command[..., object]] = {}


def _command(on_socket: bool = False) -> Callable[[Callable[Concatenate[Caller, P], Awaitable[T]]], Command[P, T]]:
    def register(perform: Callable[Concatenate[Caller, P], Awaitable[T]]) -> Command[P, T]:
        command = Command(perform.__name__, perform, on_socket)
        COMMANDS[command.name] = command  # type: ignore[assignment]  # The table forgets each row's own types.
        return command

    return register


@_command()
async def start(caller: Caller) -> Status:
    await caller.engine.start()
    return caller.engine.status()


@_command(on_socket=True)
async def status(caller: Caller) -> Status:
    return caller.engine.status()


@_command(on_socket=True)
async def describe(caller: Caller) -> Description:
    plan = caller.engine.plan
    return Description(file=plan.file, settings=[name for name, _ in plan.settings])


@_command()
async def forward(caller: Caller, target: str, kind: ForwardKind) -> ForwardStatus:
    if kind not in ("local", "reverse", "socks"):
        raise SettingsError("The kind of a forward is 'local', 'reverse' or 'socks'.")
    added = await caller.engine.add(parse_forward(target, kind))
    return added.status()


@_command()
async def remove(caller: Caller, name: str) -> None:
    found = caller.engine.forwards.get(name)
    if found is not None:
        await caller.engine.remove(found)


@_command()
async def remote(caller: Caller, command: str | Sequence[str], stdin: bytes | str, max_output: int) -> RemoteResult:
    from tunnelkit.relay.remote import RemoteCommand

    running = await caller.engine.open_remote(command, RemoteCommand)
    return await running.run_to_end(stdin.encode() if isinstance(stdin, str) else stdin, max_output)


@_command()
async def wait(caller: Caller) -> None:
    await caller.engine.wait()


@_command()
async def note_for(caller: Caller, error_text: str) -> str | None:
    return caller.engine.reporter.note_for(error_text)


@_command(on_socket=True)
async def close(caller: Caller, drain: bool = True) -> Status:
    """It goes on even if the caller is interrupted."""
    await caller.engine.close_in_background(drain=drain)
    return caller.engine.status()


@_command(on_socket=True)
async def borrow(caller: Caller, wanted: "PlanJson | None", ignored: Sequence[str]) -> Status | None:
    """Keep the tunnel from being idle. Gives its status once it is ready, or None if it ends instead.

    It must be the same as `wanted`, if that is given, but for the `ignored` settings.
    """
    import anyio

    engine = caller.engine
    plan = engine.plan
    caller.held.enter_context(engine.borrow())
    if wanted is not None and not engine.lifecycle.is_ending:
        differences = [name for name in plan.differences(plan.from_json(wanted)) if name not in ignored]
        if differences:
            raise other_settings(plan.name, differences)
    while True:
        with anyio.move_on_after(plan.settings.hold or _LEAST_PATIENCE):
            try:
                await engine.wait_ready()
            except TunnelError:
                return None
            return engine.status()
        if engine.state != "connecting":  # A first login may be waiting for a person.
            raise GatewayError(f"The tunnel {plan.name} is running but not ready. {engine.status().reason}")


def other_settings(name: str | None, differences: Sequence[str]) -> SettingsError:
    return SettingsError(
        f"The tunnel {name} is already running with other settings: {', '.join(differences)}. "
        f"Use another name, or end it with `tunnelkit close {name}`."
    )
