"""`tunnelkit env`."""

import shlex
import sys

from tunnelkit_cli import output
from tunnelkit_cli.help import App
from tunnelkit_cli.manage import Name
from tunnelkit_cli.options import File, Flags

app = App()


@app.command()
def env(name: Name, file: File = None, as_json: output.Json = False) -> None:
    """Print a running tunnel's variables, for eval.

    They are those that `run` sets: TUNNEL_<NAME>_HOST, _PORT and _ADDRESS, and the entry's env table.

    \b
    Example:
      eval "$(tunnelkit env staging)"
    """
    from tunnelkit.runtime import loops

    values = loops.run(_variables(name.removeprefix("@"), file))
    if as_json:
        return output.print_json(values)
    lines = "".join(f"export {key}={shlex.quote(value)}\n" for key, value in values.items())
    sys.stdout.buffer.write(lines.encode(errors="surrogateescape"))  # No locale may alter a value.


async def _variables(name: str, file: str | None) -> dict[str, str]:
    from tunnelkit.control import commands
    from tunnelkit.service import running, variables
    from tunnelkit.service.borrowing import borrow

    running.check_known(name)
    # The addresses hold through an outage, so there is nothing to wait for.
    tunnel = await borrow(name, Flags({}, file).choice(f"@{name}", uses_forwards=True).wanted, waits=False)
    try:
        if tunnel.state == "connecting" and not tunnel.status().ready:  # Its ports may not all be chosen yet.
            await tunnel.call(commands.borrow, None, ())
        status = variables.without_own_proxies(await tunnel.refresh())
        return variables.tunnel_variables(status, variables.entry_table(name, file, tunnel.description))
    finally:
        await tunnel.close()
