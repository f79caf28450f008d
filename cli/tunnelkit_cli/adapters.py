"""What the `consul` and `fleet` commands share: their group's options, their tunnel and their files."""

import contextlib
import sys
from collections.abc import Awaitable, Callable, Iterator
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import typer
import webencodings

from tunnelkit.errors import SettingsError
from tunnelkit.model.secrets import shown
from tunnelkit_cli import output
from tunnelkit_cli.help import Group

if TYPE_CHECKING:
    from tunnelkit import Tunnel
    from tunnelkit.service.wanted import TunnelChoice

T = TypeVar("T")
Client = TypeVar("Client")

MAX_FILE = 16 * 1024 * 1024

DryRun = Annotated[bool, typer.Option("--dry-run", help="Print what would change, and change nothing.")]
Timeout = Annotated[str, typer.Option(metavar="TIME", help="How long the server may stay silent.")]


class OptionsAnywhere(Group):
    """A group whose own options may also follow its subcommand, whose --json and --dry-run may also come first."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        takes_value = {
            name: not (getattr(option, "is_flag", False) or getattr(option, "count", False))
            for option in self.params
            for name in (*option.opts, *option.secondary_opts)
        }
        own: list[str] = []
        others: list[str] = []
        last: list[str] = []
        words = iter(args)
        for word in words:
            name = word.partition("=")[0] if word.startswith("--") else word[:2]
            if word == "--":
                last += [word, *words]
            elif word in ("--json", "--dry-run"):
                last.append(word)
            elif name not in takes_value:
                others.append(word)
            elif word != name or not takes_value[name]:
                own.append(word)
            elif (value := next(words, None)) is not None:
                own += [word, value]
            else:
                raise SettingsError(f"{name} needs a value.")
        return super().parse_args(ctx, own + others + last or ["--help"])


def through_tunnel(
    choice: "TunnelChoice",
    make_client: Callable[["Tunnel"], contextlib.AbstractAsyncContextManager[Client]],
    work: Callable[[Client], Awaitable[T]],
) -> T:
    """Borrow a running tunnel or open one with no listener, and do `work` with a client on it."""
    from tunnelkit.api.tunnel import Tunnel
    from tunnelkit.runtime import loops
    from tunnelkit.service.link import linked
    from tunnelkit_cli.terminal import prompter

    async def main() -> T:
        async with linked(choice, prompter()) as found, make_client(Tunnel(found)) as client:
            return await work(client)

    with output.failed_connections_unlogged():
        return loops.run(main())


def read_bytes(path: str) -> bytes:
    """A file, or stdin for `-`."""
    try:
        with contextlib.nullcontext(sys.stdin.buffer) if path == "-" else open(path, "rb") as file:
            data = file.read(MAX_FILE + 1)
    except OSError as error:
        raise SettingsError(f"Cannot read {shown(path)}: {error.strerror}. Nothing was changed.") from None
    if len(data) > MAX_FILE:
        raise SettingsError(f"{shown(path)} is larger than {MAX_FILE >> 20} MiB. Nothing was changed.")
    return data


def read_text(path: str) -> str:
    data = read_bytes(path)
    try:
        return webencodings.decode(data, "utf-8", "strict")[0]
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise SettingsError(f"Line {line} of {shown(path)} is not UTF-8. Save the file as UTF-8.") from None


@contextlib.contextmanager
def about(path: str) -> Iterator[None]:
    """Name the file that a refusal is about."""
    try:
        yield
    except SettingsError as error:
        raise SettingsError(f"{shown(path)}: {error}") from None


def parse_json(text: str) -> Any:
    """Strict JSON. The errors quote no value, as one may be a secret."""
    import json

    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        seen: dict[str, Any] = {}
        for key, value in pairs:
            if key in seen:
                raise SettingsError(f"The key {shown(key)} is given twice in one object. Keep one.")
            seen[key] = value
        return seen

    try:
        return json.loads(text, object_pairs_hook=unique)
    except RecursionError:
        problem = "it is nested too deeply"
    except ValueError as error:
        problem = str(error)
    raise SettingsError(f"It is not valid JSON: {problem}.")
