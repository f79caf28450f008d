"""What the `consul` and `fleet` commands share: their group's options, and their tunnel."""

import contextlib
from collections.abc import Awaitable, Callable
from typing import Annotated, Any, TypeVar

import typer

from tunnelkit.api.tunnel import Tunnel
from tunnelkit.errors import SettingsError
from tunnelkit.named.acquire import acquire
from tunnelkit.named.request import Need, Request
from tunnelkit.runtime import loops
from tunnelkit_cli import output
from tunnelkit_cli.help import Group
from tunnelkit_cli.terminal import prompter

T = TypeVar("T")
Client = TypeVar("Client")


DryRun = Annotated[bool, typer.Option("--dry-run", help="Print what would change, and change nothing.")]
Timeout = Annotated[str, typer.Option(metavar="TIME", help="How long the server may stay silent.")]


class OptionsAnywhere(Group):
    """A group whose own options may also follow its subcommand, and whose subcommand's --json and --dry-run may
    also come before it."""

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
    request: Request,
    make_client: Callable[[Tunnel], contextlib.AbstractAsyncContextManager[Client]],
    work: Callable[[Client], Awaitable[T]],
) -> T:
    """Borrow a running tunnel or open one with no listener, and do `work` with a client on it."""

    async def main() -> T:
        async with acquire(request, Need.LINK, prompter()) as handle, make_client(Tunnel(handle)) as client:
            return await work(client)

    with output.failed_connections_unlogged():
        return loops.run(main())
