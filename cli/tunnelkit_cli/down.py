"""`tunnelkit down`."""

import logging
import os
import shlex

from tunnelkit.config.document import entry_names
from tunnelkit.config.project import real_path
from tunnelkit.errors import SettingsError, TunnelError
from tunnelkit.named import registry
from tunnelkit.named.identity import project_in_force
from tunnelkit.named.state import is_running, of_project
from tunnelkit.runtime.threads import in_thread
from tunnelkit_cli import output
from tunnelkit_cli.arguments import File
from tunnelkit_cli.close import close_all
from tunnelkit_cli.parsing import TakesText

Parser = TakesText


async def down(file: File = None, as_json: output.Json = False) -> int:
    """Close the tunnels of this project.

    It needs only the path of the tunnelkit.toml, so it works also if the file is broken, or has lost an entry.
    """
    project = project_in_force(file)
    identities = of_project(project) if project else []
    output.configure(level=logging.INFO)
    if project is None or not (identities or os.path.exists(project)):
        await _point_to_strays([])
        raise SettingsError(f"There is no {file or 'tunnelkit.toml'} here. Name it with -f, or use `tunnelkit close`.")
    names = entry_names(file)
    if not any(map(is_running, identities)):
        output.log.info("Nothing of %s was running.", project)
        await _point_to_strays(names)
    code = await close_all(identities, as_json, were_named=False)
    try:
        registry.check_none_earlier(names)
    except TunnelError as error:  # Nothing says whether that tunnel is this project's, so it is left running.
        output.log.warning("%s", error)
    return code


async def _point_to_strays(names: list[str]) -> None:
    """Name the running tunnels that the user may have meant: those with one of these names, or whose file is gone."""
    for each in await in_thread(registry.statuses):
        is_gone = each.file is not None and not (os.path.exists(each.file) and real_path(each.file) == each.file)
        if is_gone or each.name in names:
            whose = f"{each.file}{', which is gone,' if is_gone else ''}" if each.file else "your own"
            path = shlex.quote(each.file or os.devnull)  # With an empty file in force, a name is the user's own.
            advice = f"Close it with `tunnelkit close {each.name} -f {path}`."
            output.log.warning("The tunnel %s of %s is still running. %s", each.name, whose, advice)
