"""KnownHostsCommand: the arguments of the program that prints a host's keys. `trust.evidence` runs it."""

import logging
import os
import re
from dataclasses import dataclass

from tunnelkit.ssh.ssh_config.host_options import HostOptions
from tunnelkit.ssh.ssh_config.syntax import split_words
from tunnelkit.ssh.ssh_config.tokens import ALL_TOKENS, substitute

log = logging.getLogger(__name__)

_RUN_TOKENS = "fHIKt"
"""The tokens that change from one run to the next. No other keyword takes them."""


@dataclass(frozen=True)
class KnownHostsCommand:
    """One host's KnownHostsCommand, split into words."""

    words: tuple[str, ...]
    """The program and its arguments, expanded but for the tokens that change from run to run. Each of those is a NUL
    and its letter, because no line, name or variable can yield a NUL."""

    @property
    def depends_on_key(self) -> bool:
        """Whether the arguments differ once the host has shown a key."""
        return any(re.search("\0[fIKt]", word) for word in self.words)

    def arguments(
        self, reason: str, host: str, key_type: str = "", key_base64: str = "", fingerprint: str = ""
    ) -> list[str]:
        """Return the program and its arguments, to be run without a shell.

        `reason` is ORDER, HOSTNAME or ADDRESS, and `host` is the name as it is looked up in known_hosts. For ORDER
        there is no key yet, so the other three are left empty and become NONE, as in ssh.
        """
        tokens = {"I": reason, "H": host, "t": key_type, "K": key_base64, "f": fingerprint}
        return [re.sub("\0(.)", lambda found: tokens[found[1]] or "NONE", word) for word in self.words]


def parse_known_hosts_command(options: HostOptions, text: str) -> KnownHostsCommand | None:
    """Return the command in `text`, or None if ssh would run nothing. Raises Invalid."""
    program, *arguments = split_words(text, comments=False)
    if not os.path.isabs(program):
        # ssh goes on with the files alone. To search PATH would be to accept keys that ssh refuses.
        origin = options.origins["KnownHostsCommand"]
        log.warning("%s: KnownHostsCommand is not run, as in ssh. Give the program's absolute path.", origin)
        return None
    for argument in arguments:
        # An argument of several words may be a script, as in `/bin/sh -c "keys %H"`.
        if len(argument.split()) > 1:
            options.check_names(argument)

    def token(letter: str) -> str:
        return f"\0{letter}" if letter in _RUN_TOKENS else options.token(letter)

    expanded = (substitute(argument, ALL_TOKENS + _RUN_TOKENS, token, variables=True) for argument in arguments)
    return KnownHostsCommand((program, *expanded))  # As in ssh, nothing is expanded in the program's path.
