"""Where OpenSSH keeps its files on this system, and its paths that Windows spells in another way."""

import os
import re
import sys

# On Windows any user could make the folder /etc/ssh, and a ProxyCommand in it would then run as us.
SYSTEM_FOLDER = os.environ.get("PROGRAMDATA", "C:\\ProgramData") + "\\ssh" if sys.platform == "win32" else "/etc/ssh"

DEFAULT_AGENT = "\\\\.\\pipe\\openssh-ssh-agent" if sys.platform == "win32" else None
"""The agent that is asked if SSH_AUTH_SOCK is not set."""


def native(path: str) -> str:
    """Return the null device or a named pipe as this system spells it, and any other path as it is."""
    if sys.platform != "win32":
        return path
    if path.lower() in ("/dev/null", "nul"):
        return os.devnull
    return re.sub(r"^[\\/]+\.[\\/]pipe[\\/]", r"\\\\.\\pipe\\", path)  # ssh_config takes two backslashes for one.
