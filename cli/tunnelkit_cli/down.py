"""`tunnelkit down`."""

import os

from tunnelkit.config.document import entry_names
from tunnelkit.errors import SettingsError, TunnelError
from tunnelkit.named import registry
from tunnelkit.named.identity import project_in_force
from tunnelkit.named.state import of_project
from tunnelkit_cli import output
from tunnelkit_cli.arguments import File
from tunnelkit_cli.close import close_all


async def down(file: File = None, as_json: output.Json = False) -> int:
    """Close the tunnels of this project.

    It needs only the path of the tunnelkit.toml, so it works also if the file is broken, or has lost an entry.
    """
    project = project_in_force(file)
    identities = of_project(project) if project else []
    if project is None or not (identities or os.path.exists(project)):
        raise SettingsError(f"There is no {file or 'tunnelkit.toml'} here. Name it with -f, or use `tunnelkit close`.")
    code = await close_all(identities, as_json, were_named=False)
    try:
        registry.check_none_earlier(entry_names(file))
    except TunnelError as error:  # Nothing says whether that tunnel is this project's, so it is left running.
        output.log.warning("%s", error)
    return code
