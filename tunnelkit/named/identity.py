"""The rule that decides which tunnel a typed name means.

A tunnel belongs to a project (one tunnelkit.toml), or to none, which makes it one of the user's own. The file in force
is the one that `-f` names, or else the tunnelkit.toml that is found from the working folder.

1. If the file in force has an entry of that name, or its project is running a tunnel of that name, the name means
   the project's tunnel.
2. Otherwise it means the user's own.
3. There is one exception, for a command that looks for a running tunnel. If no file is in force and the user's own
   tunnel is not running, but exactly one project runs a tunnel of that name, the name means that tunnel. This is an
   error instead if a folder above the working folder has another project's file.
"""

import contextlib
import logging
import shlex

from tunnelkit.config.document import read_document
from tunnelkit.config.project import files_above, find_file, real_path
from tunnelkit.errors import SettingsError
from tunnelkit.model.names import check_tunnel_name
from tunnelkit.named.state import Identity, StateFiles, is_running, known_identities

log = logging.getLogger(__name__)


def identify(typed: str, file: str | None, *, is_looking: bool = True) -> Identity:
    """Return the identity of the tunnel that a name means, with or without its `@`. `file` is the value of `-f`.

    A command that will start a tunnel under the name passes `is_looking=False`, which turns off rule 3 above. Raises
    SettingsError if the name is invalid, if it could mean several tunnels, or if the file is needed and cannot be read.
    """
    own = Identity(check_tunnel_name(typed.removeprefix("@")))
    if (project := project_in_force(file)) is not None:
        projects = Identity.of(own.name, project)
        return projects if is_running(projects) or own.name in read_document(file).entries else own
    if not is_looking or is_running(own):
        return own
    running = [each for each in known_identities() if each.name == own.name and is_running(each)]
    paths = sorted(filter(None, (StateFiles(each).read().file for each in running)))
    if len(paths) > 1:
        choices = "".join(f"\n  -f {shlex.quote(path)}" for path in paths)
        raise SettingsError(f"Several projects are running a tunnel {own.name}. Say which one you mean:{choices}")
    if not paths:
        return own
    if others := [path for path in files_above() if path != paths[0]]:
        raise SettingsError(
            f"This folder is below one project, whose file is not in force here, and another is running {own.name}. "
            f"Say which one you mean:\n  -f {shlex.quote(others[0])} (above this folder)"
            f"\n  -f {shlex.quote(paths[0])} (running)"
        )
    log.warning("There is no tunnelkit.toml here. Using the running tunnel %s, from %s.", own.name, paths[0])
    return Identity.of(own.name, paths[0])


def project_in_force(file: str | None) -> str | None:
    """Return the real path of the file in force, or None if there is none. Raises SettingsError.

    `file` is the value of `-f`. The file's content is not read.
    """
    return None if find_file(file) is None else real_path(file)


def as_typed(name: str | None, project: str | None) -> str:
    """Return what the user must type in this folder to mean the tunnel: its name, with `-f FILE` if that is needed."""
    with contextlib.suppress(SettingsError):
        if project in (None, project_in_force(None)):
            return f"{name}"
    return f"{name} -f {shlex.quote(project)}" if project else f"{name}"
