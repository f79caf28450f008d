"""`tunnelkit ls`."""

import contextlib
import os
import select
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from typing import Annotated

import typer

from tunnelkit.model.secrets import printable
from tunnelkit.model.status import ForwardStatus, Status
from tunnelkit.named import registry
from tunnelkit.named.registry import Ended
from tunnelkit.named.state import known_identities
from tunnelkit_cli import output
from tunnelkit_cli.parsing import TakesText

Parser = TakesText

_WATCH_INTERVAL = 1.0
_MAX_REASON = 1000
_STATE_COLOURS = {"up": "green", "idle": "green", "failed": "red"}
"""Every other state is yellow."""

Amounts = Callable[[Status, ForwardStatus], list[str]]
"""Gives what a forward has sent and received, as two cells of a table."""


def ls(
    every: Annotated[bool, typer.Option("-a", "--all", help="Also those that have ended, with the reason.")] = False,
    watch: Annotated[bool, typer.Option("-w", "--watch", help="Keep showing it, with byte rates. q quits.")] = False,
    as_json: output.Json = False,
) -> None:
    """List the named and background tunnels that are running, of every project."""
    is_for_person = not as_json and sys.stdout.isatty()
    amounts: Amounts = (
        _Rates() if watch else lambda _, each: [*map(output.size, (each.bytes_sent, each.bytes_received))]
    )
    with _live_screen() if watch and is_for_person else contextlib.nullcontext((_print, _sleep)) as (show, pause):
        while True:
            tunnels = registry.statuses()
            ended = registry.ended(known_identities()) if every else []
            if as_json:
                output.print_json([*(tunnel.to_json() for tunnel in tunnels), *map(_ended_json, ended)])
            elif tunnels or ended:
                show((_blocks if is_for_person else _table)(tunnels, ended, amounts))
            elif watch and is_for_person:
                show("No tunnel is running.")
            else:
                print("No tunnel is running.", file=sys.stderr, flush=True)
            if not watch or not pause():
                return


class _Rates:
    """`Amounts` as rates. It keeps each forward's counts as they were when it was last asked."""

    def __init__(self) -> None:
        self._seen: dict[tuple[int, str | None, str], tuple[float, ForwardStatus]] = {}

    def __call__(self, tunnel: Status, forward: ForwardStatus) -> list[str]:
        now = time.monotonic()
        then, old = self._seen.get((tunnel.pid, tunnel.name, forward.name), (now - 1, forward))
        self._seen[tunnel.pid, tunnel.name, forward.name] = (now, forward)
        moved = (forward.bytes_sent - old.bytes_sent, forward.bytes_received - old.bytes_received)
        return [output.size(max(count, 0) / (now - then)) + "/s" for count in moved]  # `reload` may set them back.


def _table(tunnels: Sequence[Status], ended: Sequence[Ended], amounts: Amounts) -> str:
    """Return the listing for a program: one line for each forward."""
    rows: list[Sequence[object]] = [
        ("NAME", "STATE", "GATEWAY", "FORWARD", "ADDRESS", "TARGET", "OPEN", "SENT", "RECEIVED", "FILE")
    ]
    for tunnel in tunnels:
        start = (tunnel.name, _state(tunnel), tunnel.gateway)
        middles = [_row(tunnel, each, amounts) for each in tunnel.forwards] or ["------"]
        rows += [(*start, *middle, tunnel.file or "-") for middle in middles]
    rows += [(each.name, "ended", each.gateway or "-", *"------", each.file or "-") for each in ended]
    if ended:
        reasons = ["REASON", *[""] * (len(rows) - len(ended) - 1), *(each.reason for each in ended)]
        rows = [(*row, reason) for row, reason in zip(rows, reasons, strict=True)]
    return output.table(rows)


def _blocks(tunnels: Sequence[Status], ended: Sequence[Ended], amounts: Amounts) -> str:
    """Return the listing for a person: each tunnel's forwards below its state, so that it fits a narrow screen."""
    blocks = []
    for tunnel in tunnels:
        state = _state(tunnel)
        length = f" for {output.duration(time.time() - tunnel.down_since)}" if tunnel.down_since else ""
        shown = output.coloured(state + length, _STATE_COLOURS.get(state, "yellow"))
        lines = [f"{tunnel.name}: {shown}, through {printable(tunnel.gateway)}{_from(tunnel.file)}"]
        if tunnel.reason:
            lines.append(output.wrapped(printable(tunnel.reason, _MAX_REASON), "  "))
        if tunnel.forwards:
            header = ("FORWARD", "ADDRESS", "TARGET", "OPEN", "SENT", "RECEIVED")
            lines.append(output.fitted([header, *(_row(tunnel, each, amounts) for each in tunnel.forwards)], "  "))
        blocks.append("\n".join(lines))
    for each in ended:
        when = "" if each.time is None else f" {output.duration(time.time() - each.time)} ago"
        way = f", through {printable(each.gateway)}" if each.gateway else ""
        reason = output.wrapped(printable(each.reason, _MAX_REASON), "  ")
        blocks.append(f"{each.name}: ended{when}{way}{_from(each.file)}\n{reason}")
    return "\n\n".join(blocks)


def _from(file: str | None) -> str:
    return f"\n  from {printable(file, _MAX_REASON)}" if file else ""


def _row(tunnel: Status, forward: ForwardStatus, amounts: Amounts) -> Sequence[object]:
    place = forward.listen or forward.address
    return forward.name, place, forward.target or "SOCKS", forward.connections, *amounts(tunnel, forward)


def _state(tunnel: Status) -> str:
    return "unready" if tunnel.state == "up" and not tunnel.ready else tunnel.state


def _ended_json(ended: Ended) -> dict[str, object]:
    """Return an ended tunnel with every key of a status, so that one program can read the whole list."""
    status = Status(ended.name, ended.gateway, 0, "closed", [], False, ended.reason, 0, 0, 0, 0, 0, {})
    return asdict(status) | {"pid": None, "file": ended.file, "ended": ended.time}


def _print(text: str) -> None:
    print(text, flush=True)


def _sleep() -> bool:
    time.sleep(_WATCH_INTERVAL)
    return True


def _wait_for_key() -> bool:
    """Wait for the next round, and return whether to go on."""
    if not select.select([0], [], [], _WATCH_INTERVAL)[0]:
        return True
    keys = os.read(0, 64)
    return bool(keys) and b"q" not in keys.lower()


@contextlib.contextmanager
def _live_screen() -> Iterator[tuple[Callable[[str], None], Callable[[], bool]]]:
    """Give a function that shows a text in place of the last, and one that pauses until the next."""
    import termios  # Only `--watch` needs these. rich is slow to load, and the others exist only on Unix.
    import tty

    from rich.live import Live
    from rich.text import Text

    with contextlib.ExitStack() as stack:
        if has_keyboard := os.isatty(0):
            stack.callback(termios.tcsetattr, 0, termios.TCSANOW, termios.tcgetattr(0))
            tty.setcbreak(0, termios.TCSANOW)
        live = stack.enter_context(Live(auto_refresh=False))
        yield (lambda text: live.update(Text.from_ansi(text), refresh=True)), _wait_for_key if has_keyboard else _sleep
