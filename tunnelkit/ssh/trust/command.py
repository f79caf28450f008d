"""Running ssh_config's KnownHostsCommand, whose output counts as known_hosts lines."""

import base64
import subprocess
import tempfile

import asyncssh

from tunnelkit.model.secrets import printable, public_environ
from tunnelkit.ssh.ssh_config import KnownHostsCommand
from tunnelkit.ssh.trust import known_hosts

TIMEOUT = 30.0
_MAX_STDERR = 300


class CommandFailed(Exception):
    """Completes the sentence "KnownHostsCommand …"."""


def known_lines(command: KnownHostsCommand, reason: str, name: str, key: asyncssh.SSHKey | None) -> bytes:
    """What the command prints for one name. With no `key`, it is asked as ssh asks before it connects. Blocks."""
    arguments = command.arguments(
        reason=reason if key else "ORDER",
        host=name,
        key_type=key.get_algorithm() if key else "",
        key_base64=base64.b64encode(key.public_data).decode() if key else "",
        fingerprint=key.get_fingerprint() if key else "",
    )
    try:
        with tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as err:  # Files, so that memory is bounded.
            done = subprocess.run(
                arguments, stdin=subprocess.DEVNULL, stdout=out, stderr=err, timeout=TIMEOUT, env=public_environ()
            )
            out.seek(0)
            err.seek(0)
            lines = out.read(known_hosts.MAX_FILE + 1)
            said = printable(err.read(_MAX_STDERR).decode(errors="replace"))
    except subprocess.TimeoutExpired:
        raise CommandFailed(f"did not finish in {TIMEOUT:g} s") from None
    except OSError as error:
        raise CommandFailed(f"cannot be run: {error.strerror}") from None
    if done.returncode:
        raise CommandFailed(f"exited with status {done.returncode}" + (f" and said: {said}" if said else ""))
    if len(lines) > known_hosts.MAX_FILE:
        raise CommandFailed(f"printed more than {known_hosts.MAX_FILE >> 20} MiB")
    return lines
