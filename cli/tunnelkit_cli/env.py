"""`tunnelkit env`."""

import shlex
import sys

from tunnelkit.errors import TunnelError
from tunnelkit.named.acquire import acquire
from tunnelkit.named.request import Need, Request
from tunnelkit.run.variables import shared, variables
from tunnelkit.runtime import loops
from tunnelkit_cli import output
from tunnelkit_cli.arguments import File, Name
from tunnelkit_cli.help import App

app = App()


@app.command()
def env(name: Name, file: File = None, as_json: output.Json = False) -> None:
    """Print a running tunnel's variables, for eval.

    They are those that `run` sets: TUNNEL_<NAME>_HOST, _PORT and _ADDRESS, and the entry's env table.

    \b
    Example:
      eval "$(tunnelkit env staging)"
    """
    values = loops.run(_variables(name.removeprefix("@"), file))
    if as_json:
        return output.print_json(values)
    lines = "".join(f"export {key}={shlex.quote(value)}\n" for key, value in values.items())
    sys.stdout.buffer.write(lines.encode(errors="surrogateescape"))  # No locale may alter a value.


async def _variables(name: str, file: str | None) -> dict[str, str]:
    async with acquire(Request(f"@{name}", file=file), Need.RUNNING) as tunnel:
        # Addresses hold through an outage, so only a tunnel that is still choosing its ports is waited for.
        if (await tunnel.status()).state == "connecting" and not await tunnel.wait_ready():
            raise TunnelError(f"The tunnel {name} has just ended.")
        return variables(tunnel.plan, shared((await tunnel.status()).forwards))
