"""Results go to stdout, and the log to stderr. Colour is for a terminal, and off under NO_COLOR."""

import contextlib
import json
import logging
import os
import shutil
import sys
import textwrap
from collections.abc import Iterator, Sequence
from typing import Annotated, TextIO

import typer

import tunnelkit
from tunnelkit.model.names import NOTICE_LOGGER, UPGRADE_LOGGER
from tunnelkit.model.secrets import printable
from tunnelkit.model.status import Status
from tunnelkit.named import logs
from tunnelkit_cli.help import FILE_AND_LOG

log = logging.getLogger("tunnelkit.cli")

Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Verbose = Annotated[
    int,
    typer.Option(
        "-v",
        "--verbose",
        count=True,
        show_default=False,
        help="Log more; -vv adds tracebacks.",
        rich_help_panel=FILE_AND_LOG,
    ),
]


class _Screen(logging.Handler):
    """Writes the log to whatever stderr is at that moment."""

    verbose = 0
    least = logging.WARNING
    """The lowest level that is shown. A notice counts as a warning: somebody may have to act on it."""

    def filter(self, record: logging.LogRecord) -> bool:
        level = {NOTICE_LOGGER: logging.WARNING, UPGRADE_LOGGER: logging.ERROR}.get(record.name, record.levelno)
        return level >= self.least

    def emit(self, record: logging.LogRecord) -> None:
        if sys.stderr is not None and not hasattr(record, "file_only"):
            line = self.format(record)
            if record.levelno >= logging.WARNING and isinstance(self.formatter, logs.TextFormat):
                line = coloured(line, "yellow" if record.levelno == logging.WARNING else "red", sys.stderr)
            with contextlib.suppress(OSError, ValueError):  # a closed stderr must not take the tunnel with it
                print(line, file=sys.stderr, flush=True)


_screen = _Screen()


def configure(verbose: int = 0, level: int = logging.WARNING, as_json: bool = False) -> None:
    """Set what reaches stderr: `level` and above, or more if verbose."""
    _screen.verbose = max(_screen.verbose, verbose)
    _screen.least = (level, logging.DEBUG, logs.TRACE)[min(_screen.verbose, 2)]
    _screen.setFormatter(logs.JsonFormat() if as_json else logs.TextFormat(times=bool(_screen.verbose), names=False))
    logging.getLogger("tunnelkit").setLevel(min(_screen.least, logging.INFO))  # a named tunnel's file gets INFO
    logging.getLogger("tunnelkit").addHandler(_screen)


def name_tunnels(wanted: bool) -> None:
    """Start each line with the name of the tunnel that it is about."""
    if isinstance(_screen.formatter, logs.TextFormat):
        _screen.formatter.names = wanted


@contextlib.contextmanager
def failed_connections_unlogged() -> Iterator[None]:
    """Keep failed connections out of the log, for a command that raises each such failure or tries again."""

    def wanted(record: logging.LogRecord) -> bool:
        return record.levelno > logging.WARNING or connections.isEnabledFor(logging.DEBUG)

    connections = logging.getLogger("tunnelkit.connections")
    connections.addFilter(wanted)
    try:
        yield
    finally:
        connections.removeFilter(wanted)


def report(error: BaseException, message: str | None = None) -> None:
    """Log an error, or a `message` in its place. With -vv the error's traceback follows."""
    log.error("%s", message or error, exc_info=error if log.isEnabledFor(logs.TRACE) else None)


class Failures:
    """Lets a command that works on several tunnels go on after one fails. `code` is that of the first failure."""

    code = 0

    @contextlib.contextmanager
    def reported(self) -> Iterator[None]:
        """Report a TunnelError that ends the block."""
        try:
            yield
        except tunnelkit.TunnelError as error:
            self.note(error)

    def note(self, error: tunnelkit.TunnelError, outcome: str = "") -> None:
        """Report one failure, followed by a line that gives its `outcome`."""
        report(error, f"{error}\n{outcome}".strip())
        self.code = self.code or error.exit_code


def give_up_stdout() -> int:
    """Discard what is left for a stdout whose reader has gone, and return the exit code that says so."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # Otherwise Python would complain again at exit.
    return 141


def print_version(wanted: bool) -> None:
    """Print the version and exit, if `--version` was given."""
    if wanted:
        print(f"tunnelkit {tunnelkit.__version__}")
        raise typer.Exit


def print_json(value: object) -> None:
    """Print a value as one line of JSON."""
    print(json.dumps(value), flush=True)


def table(rows: Sequence[Sequence[object]]) -> str:
    """Return left-aligned columns. Nothing is wrapped or cut, so `cut` and `awk` can read them."""
    cells = [[printable(str(cell), 10_000) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def fitted(rows: Sequence[Sequence[object]], indent: str = "") -> str:
    """Return a table. If it is too wide for the terminal, its widest column moves to lines of its own."""
    whole = textwrap.indent(table(rows), indent)
    if not sys.stdout.isatty() or max(map(len, whole.splitlines())) <= shutil.get_terminal_size().columns:
        return whole
    widest = max(range(1, len(rows[0])), key=lambda column: max(len(str(row[column])) for row in rows))
    header, *lines = table([[*row[:widest], *row[widest + 1 :]] for row in rows]).splitlines()
    label = str(rows[0][widest]).lower()
    pairs = [f"{line}\n  {label} {printable(str(row[widest]))}" for line, row in zip(lines, rows[1:], strict=True)]
    return textwrap.indent("\n".join([header, *pairs]), indent)


def wrapped(text: str, indent: str = "") -> str:
    """Return text indented and, on a terminal, broken between words."""
    if sys.stdout.isatty():
        width = shutil.get_terminal_size().columns - len(indent)
        wrapper = textwrap.TextWrapper(width, break_long_words=False, break_on_hyphens=False)
        # An indented line is a command to copy, which a break would spoil.
        text = "\n".join(line if line.startswith(" ") else wrapper.fill(line) for line in text.splitlines())
    return textwrap.indent(text, indent)


def coloured(text: str, colour: str, stream: TextIO | None = None) -> str:
    """Return text in colour if `stream`, by default stdout, is a terminal that wants colour."""
    is_wanted = (stream or sys.stdout).isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    return typer.style(text, fg=colour) if is_wanted else text


def size(count: float) -> str:
    """Return a number of bytes for a person, such as `2.5MB`."""
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.3g}{unit}"
        count /= 1000
    return f"{count:.1f}TB"


def duration(seconds: float) -> str:
    """Return a length of time for a person, in its two largest units."""
    minutes, seconds = divmod(max(int(seconds), 0), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    if days:
        return f"{days}d{hours}h"
    if hours:
        return f"{hours}h{minutes}m"
    return f"{minutes}m{seconds}s" if minutes else f"{seconds}s"


def print_ready(status: Status, as_json: bool, prefix: str = "") -> None:
    """Print a tunnel that has become ready: a line for each forward, or one line of JSON."""
    if as_json:
        print_json(status.to_json())
    elif status.forwards:
        print(forward_table(status, prefix), flush=True)


def forward_table(status: Status, prefix: str = "") -> str:
    """Return a line for each forward: its name after the `prefix`, where it listens and where it leads."""
    rows = [
        (prefix + f.name, f.listen + (" (on the gateway)" if f.kind == "reverse" else ""), "->", f.target or "SOCKS")
        for f in status.forwards
    ]
    return table(rows)
