"""The ssh_config resolver: what `ssh -G HOST` would say, for the settings that concern a tunnel.

It follows OpenSSH's rules, and tests compare it with real ssh. docs/ssh-config.md lists the deliberate differences.

`resolve` is the entry point. `syntax` splits text into lines and words. `keywords` gives each line's keyword a parser,
from `values`, `forwards` or `match`. `reader` follows Host, Match and Include, and gathers the lines that apply in a
`host_options.HostOptions`. `canonical` completes the host's name between the two passes over the files. `host_config`
then expands what was gathered, with `tokens` and `shell`, into the resulting `HostConfig`.

Only `system` opens files or runs commands, and only `network` looks up names or interfaces.
"""

from collections.abc import Sequence

from tunnelkit.ssh.ssh_config.algorithms import select_algorithms
from tunnelkit.ssh.ssh_config.forwards import permits_remote_open
from tunnelkit.ssh.ssh_config.host_config import HostConfig, build
from tunnelkit.ssh.ssh_config.network import interface_addresses
from tunnelkit.ssh.ssh_config.reader import Reader
from tunnelkit.ssh.ssh_config.system import read_main_files

__all__ = ["HostConfig", "interface_addresses", "permits_remote_open", "resolve", "select_algorithms"]


def resolve(
    host: str,
    *,
    file: str | None = None,
    options: Sequence[str] = (),
    user: str | None = None,
    port: int | None = None,
    jump: str | None = None,
    command: str | None = None,
    may_be_offline: bool = False,
) -> HostConfig:
    """Return the settings for `host`. Blocks: it reads files, runs `Match exec` commands and may look up names.

    `file`, `options`, `user`, `port` and `jump` are ssh's -F, -o, -l, -p and -J; the last three beat everything.
    `command` is what `Match command` and `Match sessiontype` see: None is no session, as under -N, and an empty
    string is a shell.

    Raises SettingsError, naming the file and line. Raises GatewayError if a name that must be canonicalised is not
    found, unless `may_be_offline` is true: the result then `is_provisional`, and must be resolved again before a dial.
    """
    reader = Reader(host, command)
    reader.read_flags(user=user, port=port, jump=jump, options=options)
    reader.read_files(read_main_files(file), may_be_offline)
    return build(reader.options)
