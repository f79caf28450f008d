"""The one table of what can be asked of a tunnel from another thread or process.

Arguments and results must be able to travel: see messages.py. A named tunnel may be older or newer than whoever
calls it, so a command that is `on_socket` keeps its name, arguments and result for good.
"""

import contextlib
import logging
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Concatenate, Generic, NotRequired, ParamSpec, Protocol, TypedDict, TypeVar

import anyio

from tunnelkit.control.lending import LentStreams
from tunnelkit.errors import GatewayError, SettingsError, TunnelError, UndeliveredError
from tunnelkit.model.addresses import ForwardKind, ForwardSpec, parse_forward, parse_target
from tunnelkit.model.events import Audience
from tunnelkit.model.status import ForwardStatus, Reloaded, RemoteResult, Status
from tunnelkit.relay.remote import STDERR, RemoteCommand

if TYPE_CHECKING:  # A caller needs only the table. It loads neither asyncssh nor pydantic.
    from tunnelkit.config.plan import ForwardJson, PlanJson
    from tunnelkit.engine.engine import Engine
    from tunnelkit.forward.base import Forward

log = logging.getLogger(__name__)

P = ParamSpec("P")
T = TypeVar("T")

_LEAST_PATIENCE = 30.0
"""How long a borrower waits for a tunnel whose `hold` is 0."""


class PortMemory:
    """Where a tunnel notes its free ports. This one, for a tunnel without a name, notes nothing."""

    def recall(self) -> Mapping[str, int]:
        return {}

    def note(self) -> None:
        """Its forwards or its gateway have changed. Raises TunnelError."""


@dataclass
class Caller:
    """One party that controls an engine. What it has borrowed is `held` until it hangs up."""

    engine: "Engine"
    memory: PortMemory = field(default_factory=PortMemory)
    audience: Audience = field(default_factory=lambda: Audience(None, lambda notice: None))
    """The way back to the caller, for a login that it causes."""
    held: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)
    streams: LentStreams = field(default_factory=LentStreams)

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
    commands: NotRequired[list[str]]
    entry: NotRequired[str | None]
    has_env: NotRequired[bool]
    overridden: NotRequired[list[str]]
    """The settings that it has from flags or variables."""
    planned: NotRequired[dict[str, str | None]]
    """The targets that it was started or last reloaded with, by forward."""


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
    return Description(
        file=plan.file,
        settings=[name for name, _ in plan.settings],
        commands=[name for name, command in COMMANDS.items() if command.on_socket],
        entry=plan.entry,
        has_env=plan.has_env,
        overridden=plan.overridden,
        planned={spec.name: str(spec.target) if spec.target else None for spec in plan.forwards},
    )


@_command()
async def forward(caller: Caller, target: str, kind: ForwardKind) -> ForwardStatus:
    (added,) = await caller.engine.add(spec_of(target, kind))
    return added.status()


@_command(on_socket=True)
async def add(caller: Caller, specs: "Sequence[ForwardJson]", is_lent: bool) -> list[ForwardStatus]:
    """Add all of these forwards, or none. Those that are lent go when the caller hangs up."""
    from tunnelkit.config.plan import forward_from_json

    engine = caller.engine
    added = await engine.add(*map(forward_from_json, specs), remembered={} if is_lent else caller.memory.recall())
    if is_lent:
        for each in added:
            each.is_lent = True
            caller.held.callback(engine.tasks.spawn, _take_back, engine, each)
    else:
        _note_ports(caller)
    return [each.status() for each in added]


@_command(on_socket=True)
async def reload(caller: Caller, wanted: "PlanJson", can_ask: bool) -> Reloaded:
    from tunnelkit.engine import reloading

    engine = caller.engine
    audience = caller.audience if can_ask else caller.audience._replace(on_prompt=None)
    done = await reloading.reload(engine, engine.plan.from_json(wanted), caller.memory.recall(), audience)
    _note_ports(caller)
    return done


@_command(on_socket=True)
async def remove(caller: Caller, name: str) -> None:
    found = caller.engine.forwards.get(name)
    if found is not None:
        await caller.engine.remove(found)


@_command(on_socket=True)
async def remote(caller: Caller, command: str | Sequence[str], stdin: bytes | str, max_output: int) -> RemoteResult:
    running = await caller.engine.open_remote(command, RemoteCommand)
    return await running.run_to_end(stdin.encode() if isinstance(stdin, str) else stdin, max_output)


@_command(on_socket=True)
async def wait(caller: Caller) -> None:
    await caller.engine.wait()


@_command(on_socket=True)
async def probe(caller: Caller, target: str) -> None:
    await caller.engine.probe(parse_target(target))


@_command(on_socket=True)
async def note_for(caller: Caller, error_text: str) -> str | None:
    return caller.engine.reporter.note_for(error_text)


@_command(on_socket=True)
async def close(caller: Caller, drain: bool = True) -> Status:
    """It goes on even if the caller is interrupted."""
    caller.engine.lifecycle.why_closed = "It was closed with `tunnelkit close`."
    await caller.engine.close_in_background(drain=drain)
    return caller.engine.status()


@_command(on_socket=True)
async def borrow(
    caller: Caller, wanted: "PlanJson | None", ignored: Sequence[str], waits: bool = True
) -> Status | None:
    """Keep the tunnel from being idle. Gives its status once it is ready, or None if it ends instead.

    It must be the same as `wanted`, if that is given, but for the `ignored` settings.
    A caller that needs only the link, and no forward, `waits` for nothing here.
    """
    engine = caller.engine
    plan = engine.plan
    caller.held.enter_context(engine.borrow())
    if wanted is not None and not engine.lifecycle.is_ending:
        differences = [name for name in plan.differences(plan.from_json(wanted)) if name not in ignored]
        if differences:
            raise other_settings(plan.name, differences, plan.file is not None and plan.file == wanted.get("file"))
    if not waits:
        return None if engine.lifecycle.is_ending else engine.status()
    while True:
        with anyio.move_on_after(plan.settings.hold or _LEAST_PATIENCE):
            try:
                await engine.wait_ready()
            except TunnelError:
                return None
            return engine.status()
        if engine.state != "connecting":  # A first login may be waiting for a person.
            raise GatewayError(f"The tunnel {plan.name} is running but not ready. {engine.status().reason}")


@_command(on_socket=True)
async def open_stream(caller: Caller, number: int, target: str) -> None:
    caller.streams.check_room()
    caller.streams.add(number, await caller.engine.connect(parse_target(target)))


@_command(on_socket=True)
async def open_command(caller: Caller, number: int, command: str | Sequence[str], with_agent: bool) -> None:
    caller.streams.check_room()
    caller.streams.add(number, await caller.engine.open_remote(command, RemoteCommand, with_agent))


@_command(on_socket=True)
async def receive(caller: Caller, number: int) -> bytes:
    return await caller.streams.receive(number)


@_command(on_socket=True)
async def receive_output(caller: Caller, number: int) -> tuple[bool, bytes]:
    """Whether it is stderr, and a chunk of a command's output. That is empty at the end."""
    with caller.streams.using_command(number) as command, contextlib.suppress(anyio.EndOfStream):
        descriptor, chunk = await command.next_output()
        return descriptor == STDERR, chunk
    return False, b""


@_command(on_socket=True)
async def send(caller: Caller, number: int, data: bytes) -> None:
    with caller.streams.using(number) as stream:
        await stream.send(data)


@_command(on_socket=True)
async def send_eof(caller: Caller, number: int) -> None:
    with caller.streams.using(number) as stream:
        await stream.send_eof()


@_command(on_socket=True)
async def signal(caller: Caller, number: int, name: str) -> None:
    with caller.streams.using_command(number) as command:
        command.signal(name)


@_command(on_socket=True)
async def exit_status(caller: Caller, number: int) -> int:
    with caller.streams.using_command(number) as command:
        return await command.wait()


@_command(on_socket=True)
async def close_stream(caller: Caller, number: int) -> None:
    await caller.streams.close(number)


async def _take_back(engine: "Engine", lent: "Forward") -> None:
    try:
        await engine.remove(lent)
    except UndeliveredError as error:  # Its borrower has gone, so only the log is left to tell.
        log.error("%s", error)


def _note_ports(caller: Caller) -> None:
    """The change has been made, so it must not be reported as failed."""
    try:
        caller.memory.note()
    except TunnelError as error:
        log.warning("%s Until then, new ports are not remembered.", error)


def spec_of(target: str, kind: ForwardKind) -> ForwardSpec:
    if kind not in ("local", "reverse", "socks"):
        raise SettingsError("The kind of a forward is 'local', 'reverse' or 'socks'.")
    return parse_forward(target, kind)


def other_settings(name: str | None, differences: Sequence[str], is_from_same_file: bool = False) -> SettingsError:
    first = f"If its file has changed, run `tunnelkit reload {name}`. Or use" if is_from_same_file else "Use"
    return SettingsError(
        f"The tunnel {name} is already running with other settings: {', '.join(differences)}. "
        f"{first} another name, or end it with `tunnelkit close {name}`."
    )
