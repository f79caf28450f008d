"""The credentials to try, in sshtunnel's order: `ssh_pkey`, ssh_config's keys, the agent, key folders, the password.

sshtunnel makes a connection for each, which a current sshd penalises. Here they share one, and another is made only
when the server will look at no more keys.
"""

import logging
import os
import re
from collections.abc import Sequence
from pathlib import Path

from tunnelkit import sshtunnel
from tunnelkit.ssh.login.keytext import BadKey
from tunnelkit.sshtunnel.keys import FilePath, Key, KeyObject, agent_keys, folder_keys, given_key

USUAL_CONFIG = "~/.ssh/config"
"""The default of `ssh_config_file`. It stands for the module's SSH_CONFIG_FILE setting."""

_MAY_NAME_A_KEY = re.compile(rb"^\s*(IdentityFile|Include)\b", re.IGNORECASE | re.MULTILINE)
_CREDENTIAL_VARIABLES = ("TUNNELKIT_KEY", "TUNNELKIT_KEY_FILE", "TUNNELKIT_PASSWORD", "TUNNELKIT_PASSWORD_FILE")


class Credentials:
    """The keys that a forwarder's arguments lead to, sorted by where they were found."""

    def __init__(
        self,
        *,
        pkey: object,
        passphrase: str | bytes | None,
        password: str | bytes | None,
        allow_agent: bool,
        folders: Sequence[FilePath] | None,
        config_file: FilePath | None,
        logger: logging.Logger,
    ) -> None:
        """Read the keys. Raises ValueError if there is nothing at all to log in with."""
        self.config = _config_setting(config_file, logger)
        """The value for tunnelkit's `ssh_config` setting."""
        self.passphrase = passphrase or password
        self.allows_agent = allow_agent
        self.problem = ""
        """Why `ssh_pkey` is not among the keys, if it was given and is not."""
        self.given: list[Key | KeyObject] = []
        try:
            self.given += [given_key(pkey, self.passphrase)] if pkey else []
        except BadKey as problem:
            self.problem = f"ssh_pkey {problem}."
            logger.error("%s", self.problem)
        self.in_folders = folder_keys(folders, logger)
        self.were_folders_named = folders is not None
        """Whether `host_pkey_directories` was given, so that its keys are offered whatever ssh_config says."""
        self.keys = [*self.given, *(agent_keys() if allow_agent else ()), *self.in_folders]
        """All the keys, in the order of sshtunnel's `ssh_pkeys`."""
        if not (self.keys or password or (not pkey and _may_be_configured(self.config))):
            remedy = self.problem or "Give ssh_pkey or ssh_password, or add a key to the agent."
            raise ValueError(f"There is no key or password to log in with. {remedy}")


def _config_setting(config_file: FilePath | None, logger: logging.Logger) -> str:
    if config_file == USUAL_CONFIG:
        config_file = os.environ.get("TUNNELKIT_SSH_CONFIG") or sshtunnel.SSH_CONFIG_FILE
    if not config_file or config_file == "none":
        return "none"
    path = os.path.abspath(os.path.expanduser(config_file))
    if os.path.isdir(path) or not os.access(path, os.R_OK):
        level = logging.DEBUG if config_file == USUAL_CONFIG else logging.ERROR  # Many accounts have none.
        logger.log(level, "Going on without the ssh_config file %s, which cannot be read.", path)
        return os.devnull
    return path


def _may_be_configured(config: str) -> bool:
    """Whether ssh_config or a TUNNELKIT_* variable might supply a credential."""
    if any(os.environ.get(name) for name in _CREDENTIAL_VARIABLES):
        return True
    return config != "none" and bool(_MAY_NAME_A_KEY.search(Path(config).read_bytes()))
