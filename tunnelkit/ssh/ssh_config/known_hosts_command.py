"""KnownHostsCommand: the arguments of the program that prints a host's keys. `trust.evidence` runs it."""

import logging
import os
from dataclasses import dataclass

from tunnelkit.ssh.ssh_config import keywords
from tunnelkit.ssh.ssh_config.host_options import HostOptions
from tunnelkit.ssh.ssh_config.syntax import Invalid, split_words
from tunnelkit.ssh.ssh_config.tokens import ALL_TOKENS, KEY_TOKENS, substitute, substitute_except

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class KnownHostsCommand:
    """One host's KnownHostsCommand, split into words. All is expanded but the tokens that change from run to run."""

    program: str
    """An absolute path. As in ssh, nothing in it is expanded."""
    templates: tuple[str, ...]
    """The arguments. They still hold %I, %H, %t, %K and %f, and %% for a percent sign."""

    @property
    def depends_on_key(self) -> bool:
        """Whether the arguments differ once the host has shown a key."""
        return self.arguments("ORDER", "") != self.arguments("HOSTNAME", "", "type", "key", "fingerprint")

    def arguments(
        self, reason: str, host: str, key_type: str = "", key_base64: str = "", fingerprint: str = ""
    ) -> list[str]:
        """Return the program and its arguments, to be run without a shell.

        `reason` is ORDER, HOSTNAME or ADDRESS, and `host` is the name as it is looked up in known_hosts. For ORDER
        there is no key yet, so the other three are left empty and become NONE, as in ssh.
        """
        tokens = {
            "I": reason,
            "H": host,
            "t": key_type or "NONE",
            "K": key_base64 or "NONE",
            "f": fingerprint or "NONE",
        }
        expanded = (substitute(text, KEY_TOKENS, tokens.__getitem__, variables=False) for text in self.templates)
        return [self.program, *expanded]


def parse_known_hosts_command(options: HostOptions, text: str) -> KnownHostsCommand | None:
    """Return the command in `text`, or None if ssh would run nothing. Raises Invalid."""
    if text.lower() == "none":
        return None
    words = split_words(text, comments=False)
    if not words:
        raise Invalid("needs a command. Give one, or `none`.")
    program, *arguments = words
    if not os.path.isabs(program):
        # ssh goes on with the files alone. To search PATH would be to accept keys that ssh refuses.
        origin = options.origins()[keywords.KNOWN_HOSTS_COMMAND]
        log.warning("%s: KnownHostsCommand is not run, as in ssh. Give the program's absolute path.", origin)
        return None
    for argument in arguments:
        # An argument of several words may be a script, as in `/bin/sh -c "keys %H"`.
        if len(argument.split()) > 1:
            options.check_names(argument)
    templates = (substitute_except(argument, ALL_TOKENS, options.token, kept=KEY_TOKENS) for argument in arguments)
    return KnownHostsCommand(program, tuple(templates))
