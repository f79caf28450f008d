"""`tunnelkit logs`."""

import contextlib
import itertools
import os
import sys
import time
from typing import Annotated, Any

import typer

from tunnelkit.named import registry
from tunnelkit.named.state import StateFiles
from tunnelkit_cli.arguments import Name
from tunnelkit_cli.help import FILE_AND_LOG, Command

_FOLLOW_INTERVAL = 0.2


class Parser(Command):
    """`-f` names the file, as in other commands, if the word after it is not needed as the name. Else it follows."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        pairs = list(itertools.pairwise(["", *args, "-"]))
        words = [word for before, word in pairs if word[:1] != "-" and before not in ("-n", "--lines", "--file")]
        spelt = ["--file" if word == "-f" and after[:1] != "-" else word for word, after in pairs[1:]]
        return super().parse_args(ctx, spelt if len(words) > 1 else args)


def logs(
    name: Name,
    follow: Annotated[bool, typer.Option("-f", "--follow", help="Keep printing new lines.")] = False,
    lines: Annotated[int | None, typer.Option("-n", "--lines", min=0, metavar="N", help="Only the last N.")] = None,
    file: Annotated[
        str | None,
        typer.Option("--file", metavar="FILE", help="The tunnelkit.toml; also -f FILE.", rich_help_panel=FILE_AND_LOG),
    ] = None,
) -> None:
    """Print a tunnel's log, also after it has ended."""
    path = StateFiles(registry.find(name, file)).path("log")
    inode, text = _read(path)
    kept = (_read(path + ".1")[1] + text).splitlines(keepends=True)
    new = b"".join(kept if lines is None else kept[max(len(kept) - lines, 0) :])
    while True:
        sys.stdout.buffer.write(new)
        sys.stdout.buffer.flush()
        if not follow:
            return
        time.sleep(_FOLLOW_INTERVAL)
        old_inode = inode
        seen = len(text)
        inode, text = _read(path)
        new = text[seen:] if inode == old_inode or not seen else _read(path + ".1")[1][seen:] + text


def _read(path: str) -> tuple[int, bytes]:
    """Return a log file's inode and content. The inode changes when the log is rotated."""
    with contextlib.suppress(OSError), open(path, "rb") as file:
        return os.fstat(file.fileno()).st_ino, file.read()
    return 0, b""
