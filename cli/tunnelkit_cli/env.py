"""`tunnelkit env`."""

import shlex
import sys

from tunnelkit.named.acquire import acquire
from tunnelkit.named.request import Need, Request
from tunnelkit.run.variables import inherited, shared, variables
from tunnelkit_cli import output
from tunnelkit_cli.arguments import File, Name


async def env(name: Name, file: File = None, as_json: output.Json = False) -> None:
    """Print a running tunnel's variables, for eval.

    They are those that `run` sets: TUNNEL_<NAME>_HOST, _PORT and _ADDRESS, and the entry's env table.

    \b
    Example:
      eval "$(tunnelkit env staging)"
    """
    async with acquire(Request("@" + name.removeprefix("@"), file=file), Need.RUNNING) as tunnel:
        forwards = shared((await tunnel.status()).forwards)
        values = variables(tunnel.plan, forwards)
    if as_json:
        return output.print_json(values)
    lines = "".join(f"unset {key}\n" for key in inherited(tunnel.plan, forwards) if key not in values)
    lines += "".join(f"export {key}={shlex.quote(value)}\n" for key, value in values.items())
    sys.stdout.buffer.write(lines.encode(errors="surrogateescape"))  # No locale may alter a value.
