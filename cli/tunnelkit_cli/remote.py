"""`tunnelkit remote`."""

import typer

from tunnelkit.errors import SettingsError
from tunnelkit.run.stdio import run_remote
from tunnelkit_cli.help import TakesCommand
from tunnelkit_cli.options import LISTENER_SETTINGS, Flags, Gateway, with_flags
from tunnelkit_cli.terminal import prompter

Parser = TakesCommand


@with_flags(without=LISTENER_SETTINGS)
async def remote(flags: Flags, context: typer.Context, gateway: Gateway) -> int:
    """Run a command on the gateway.

    One argument is read by the remote shell; several reach the command exactly as they are. The exit status is the
    command's; tunnelkit's own failures are 125.

    \b
    Examples:
      tunnelkit remote jumpbox -- ls -l 'my files'
      tunnelkit remote jumpbox -- 'df -h | sort'
      tunnelkit remote jumpbox -A -- git -C app pull
    """
    words = context.obj
    if not words or context.args:
        raise SettingsError("Write the command after --, as in: tunnelkit remote jumpbox -- uptime")
    return await run_remote(flags.request(gateway), words[0] if len(words) == 1 else words, prompter())
