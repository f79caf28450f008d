"""The credentials to try, in sshtunnel's order: `ssh_pkey` or ssh_config's key, the agent, key folders, the password.

As in sshtunnel, each gets a connection of its own, so a full agent cannot use up the server's tries.
"""

import contextlib
import logging
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from tunnelkit import sshtunnel
from tunnelkit.sshtunnel.agent import KeyObject, SigningAgent, offered_blob
from tunnelkit.sshtunnel.keys import FilePath, Key, UnusableKey, agent_keys, folder_keys, given_key, public_line

USUAL_CONFIG = "~/.ssh/config"
"""The default of `ssh_config_file`. It stands for the module's SSH_CONFIG_FILE setting."""

# sshtunnel reads none of these keywords from ssh_config, so they are set here, where they win over the file.
_BY_KEY = ("PreferredAuthentications=publickey", "PubkeyAuthentication=yes")
_PASSWORD_METHODS = ("PasswordAuthentication=yes", "KbdInteractiveAuthentication=yes")
_BY_PASSWORD = ("PreferredAuthentications=password,keyboard-interactive", *_PASSWORD_METHODS)

_MAY_NAME_A_KEY = re.compile(rb"^\s*(IdentityFile|Include)\b", re.IGNORECASE | re.MULTILINE)
_CREDENTIAL_VARIABLES = ("TUNNELKIT_KEY", "TUNNELKIT_KEY_FILE", "TUNNELKIT_PASSWORD", "TUNNELKIT_PASSWORD_FILE")


@dataclass(frozen=True)
class Attempt:
    """The settings for one try at logging in."""

    options: tuple[str, ...]
    key: str | bytes | None = field(default=None, repr=False)
    passphrase: str | None = field(default=None, repr=False)
    password: str | None = field(default=None, repr=False)


class Login:
    """What a forwarder's arguments say about logging in. It owns the keys found, and the choice of ssh_config file."""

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
        self.keys: list[Key | KeyObject] = []
        self.problem = ""
        """Why `ssh_pkey` is not among the keys."""
        self._passphrase = passphrase or password
        self._allow_agent = allow_agent
        self._uses_usual_folder = folders is None and sshtunnel.DEFAULT_SSH_DIRECTORY == "~/.ssh"
        self._tries_configured = not pkey and _may_be_configured(self.config)

        if pkey:
            try:
                self.keys.append(given_key(pkey, self._passphrase))
            except UnusableKey as problem:
                self.problem = f"ssh_pkey cannot be used: {problem}."
                logger.error("%s", self.problem)
        if allow_agent:
            self.keys += agent_keys()
        self.keys += folder_keys(folders, logger)
        if not (self.keys or password or self._tries_configured):
            remedy = self.problem or "Give ssh_pkey or ssh_password, or add a key to the agent."
            raise ValueError(f"There is no key or password to log in with. {remedy}")

    def attempts(
        self, keys: Sequence[Key | KeyObject], password: str | bytes | None, owned: contextlib.ExitStack
    ) -> Iterator[Attempt]:
        """Each try in turn, leaving to `owned` whatever must be closed later. Raises OSError."""
        if self._tries_configured and not keys:
            yield self._configured(password)
            return
        if self._tries_configured:
            yield self._configured(None)  # the password has to wait for the keys
        for key in keys:
            yield _with_key(key, owned)
        if password:
            yield Attempt(_BY_PASSWORD, password=_text(password))

    def _configured(self, password: str | bytes | None) -> Attempt:
        """Let tunnelkit find the key, since only it knows what ssh_config says about this host.

        If that names none, it goes on to the agent and the usual files, so the connection is not wasted.
        """
        options = [
            "PreferredAuthentications=publickey,password,keyboard-interactive",
            "PubkeyAuthentication=yes",
            *_PASSWORD_METHODS,
        ]
        if not self._allow_agent:
            options.append("IdentityAgent=none")
        if not self._uses_usual_folder:
            options.append("IdentityFile=none")
        return Attempt(tuple(options), passphrase=_text(self._passphrase), password=_text(password))


def _with_key(key: Key | KeyObject, owned: contextlib.ExitStack) -> Attempt:
    """Given only the public half of a key, tunnelkit has the agent sign with it."""
    if isinstance(key, Key) and key.private is not None:
        return Attempt(_BY_KEY, key.private)
    if isinstance(key, Key):
        return Attempt((*_BY_KEY, "IdentityAgent=SSH_AUTH_SOCK"), public_line(key.public))
    agent = SigningAgent(key)
    owned.callback(agent.close)
    path = agent.path.replace("%", "%%")
    return Attempt((*_BY_KEY, f'IdentityAgent="{path}"'), public_line(offered_blob(key)))


def _config_setting(config_file: FilePath | None, logger: logging.Logger) -> str:
    if config_file == USUAL_CONFIG:
        config_file = os.environ.get("TUNNELKIT_SSH_CONFIG") or sshtunnel.SSH_CONFIG_FILE
    if not config_file or config_file == "none":
        return "none"
    path = os.path.abspath(os.path.expanduser(config_file))
    if os.path.isdir(path) or not os.access(path, os.R_OK):
        level = logging.DEBUG if config_file == USUAL_CONFIG else logging.ERROR  # many accounts have none
        logger.log(level, "Going on without the ssh_config file %s, which cannot be read.", path)
        return "none"
    return path


def _may_be_configured(config: str) -> bool:
    """Whether ssh_config or a TUNNELKIT_* variable might supply a credential."""
    if any(os.environ.get(name) for name in _CREDENTIAL_VARIABLES):
        return True
    return config != "none" and bool(_MAY_NAME_A_KEY.search(Path(config).read_bytes()))


def _text(secret: str | bytes | None) -> str | None:
    return secret.decode(errors="surrogateescape") if isinstance(secret, bytes) else secret
