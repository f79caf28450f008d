"""What `ssh -G HOST` would say, for the settings that concern a tunnel. See docs/ssh-config.md.

`syntax` splits text into lines and words. `keywords`, `values` and `match` give them meaning. `reader` follows Host,
Match and Include, and gathers what applies in `host_options`. `host_config` expands that into the result. Only
`system` opens files or runs commands, and only `network` looks up names or interfaces.
"""

from collections.abc import Sequence

from tunnelkit.model.account import home
from tunnelkit.ssh.ssh_config import network, system
from tunnelkit.ssh.ssh_config.algorithms import select_algorithms
from tunnelkit.ssh.ssh_config.forwards import permits_remote_open
from tunnelkit.ssh.ssh_config.host_config import HostConfig, build
from tunnelkit.ssh.ssh_config.known_hosts_command import KnownHostsCommand
from tunnelkit.ssh.ssh_config.network import interface_addresses
from tunnelkit.ssh.ssh_config.reader import Machine, Reader, Source

__all__ = [
    "HostConfig",
    "KnownHostsCommand",
    "interface_addresses",
    "permits_remote_open",
    "resolve",
    "select_algorithms",
]


def resolve(
    host: str,
    *,
    file: str | None = None,
    options: Sequence[str] = (),
    user: str | None = None,
    port: int | None = None,
    jump: str | None = None,
    command: str | None = None,
) -> HostConfig:
    """The settings for `host`. Blocks: it reads files, runs `Match exec` commands and may look up names.

    `file`, `options`, `user`, `port` and `jump` are ssh's -F, -o, -l, -p and -J; the last three beat everything.
    `command` is what `Match command` and `Match sessiontype` see: None is no session, as under -N, and an empty
    string is a shell.

    Raises SettingsError, naming the file and line, or GatewayError if a name that must be canonicalised is not found.
    """
    machine = Machine(
        include=system.read_included, run=system.run, look_up=network.look_up, local_addresses=network.local_addresses
    )
    reader = Reader(host, machine, command)
    reader.read_flags(user=user, port=port, jump=jump, options=options)
    reader.read_files(_sources(file))
    return build(reader.options)


def _sources(file: str | None) -> list[Source]:
    """The files to read, in order. A file that is given replaces both the user's and the system's."""
    if file is not None:
        return [] if file.lower() == "none" else [Source(file, system.read_given(file))]
    sources = []
    if directory := home():
        path = f"{directory.rstrip('/')}/.ssh/config"
        sources.append(Source(path, system.read_default(path, private=True)))
    data = system.read_default(system.SYSTEM_FILE, private=False)
    sources.append(Source(system.SYSTEM_FILE, data, is_system=True))
    return sources
