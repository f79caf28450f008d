"""Listing the hosts that ssh_config names, for the shell's completion. Unlike a lookup, it runs no `Match exec`."""

import contextlib
import os
from collections.abc import Iterator

from tunnelkit.errors import SettingsError
from tunnelkit.model.account import expand_home
from tunnelkit.ssh.ssh_config import system
from tunnelkit.ssh.ssh_config.syntax import MAX_FILES, Invalid, parse_line, split_lines


def host_aliases(given: str | None) -> Iterator[str]:
    """Yield the names without wildcards in the Host lines of the `given` file, or the usual ones, up to any mistake."""
    with contextlib.suppress(SettingsError, Invalid):
        files = system.read_main_files(given)
        for file in files:  # The list grows as Include lines are met.
            folder = os.path.dirname(system.SYSTEM_FILE) if file.is_system else expand_home("~/.ssh")
            for line in filter(None, map(parse_line, split_lines(file.data, file.path))):
                if line.keyword == "host":
                    yield from (word for word in line.words if not set(word) & set("*?!"))
                for pattern in line.words if line.keyword == "include" and len(files) < MAX_FILES else ():
                    files += system.read_included(os.path.join(folder, expand_home(pattern)), file.is_system)
