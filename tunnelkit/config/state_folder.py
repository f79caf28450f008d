"""Where named tunnels keep their files, and the one fact in them that every tunnel must heed, named or not.

named/state.py describes the files, and is the only module that writes them. ssh/journal.py keeps one more file in
the same folder, about dials.
"""

import contextlib
import glob
import json
import os

from tunnelkit.model.account import home

MAX_RECORD = 1024 * 1024


def state_folder() -> str:
    """Return the folder of all named tunnels' files. It may not exist."""
    base = os.environ.get("XDG_STATE_HOME", "")
    if not os.path.isabs(base):
        base = os.path.join(home() or "/nonexistent", ".local", "state")
    return os.path.join(base, "tunnelkit")


def state_anchor() -> str:
    """Return the folder that the state folder lies under: XDG_STATE_HOME if that is absolute, or else the home."""
    base = os.environ.get("XDG_STATE_HOME", "")
    return base if os.path.isabs(base) else home() or "/nonexistent"


def remembered_ports() -> set[int]:
    """Return the ports of every record that can be read. This creates nothing and raises nothing.

    No tunnel takes one of them as a new free port, because whoever has saved that port would reach it instead.
    """
    ports: set[int] = set()
    for path in glob.glob(os.path.join(glob.escape(state_folder()), "*.json")):
        damage = (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError)
        with contextlib.suppress(*damage), open(path, "rb") as file:
            ports.update(json.loads(file.read(MAX_RECORD))["ports"].values())
    return ports
