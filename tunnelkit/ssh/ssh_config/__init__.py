"""What `ssh -G HOST` would say, for the settings that concern a tunnel. See docs/ssh-config.md.

`syntax` splits text into lines and words. `keywords`, `values` and `match` give them meaning. `reader` follows Host,
Match and Include, and gathers what applies in `host_options`. `host_config` expands that into the result. Only
`system` opens files or runs commands.
"""

from collections.abc import Sequence

from tunnelkit.model.account import home
from tunnelkit.ssh.ssh_config import system
from tunnelkit.ssh.ssh_config.algorithms import select_algorithms
from tunnelkit.ssh.ssh_config.host_config import HostConfig, build
from tunnelkit.ssh.ssh_config.reader import Machine, Reader, Source

__all__ = ["HostConfig", "resolve", "resolve_text", "select_algorithms"]


def resolve(
    host: str,
    *,
    file: str | None = None,
    options: Sequence[str] = (),
    user: str | None = None,
    port: int | None = None,
    jump: str | None = None,
) -> HostConfig:
    """The settings for `host`. Blocks: it reads files and runs `Match exec` commands.

    `file`, `options`, `user`, `port` and `jump` are ssh's -F, -o, -l, -p and -J; the last three beat everything.
    Raises SettingsError, naming the file and line.
    """
    reader = Reader(host, Machine(include=system.read_included, run=system.run))
    reader.read_flags(user=user, port=port, jump=jump, options=options)
    reader.read_files(_sources(file))
    return build(reader.options)


def resolve_text(host: str, data: bytes) -> HostConfig:
    """As `resolve`, for the content of one file and with no side effect: Include finds nothing, Match exec is false."""
    reader = Reader(host, Machine(include=lambda pattern: (), run=lambda command: False))
    reader.read_files([Source("<text>", data)])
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
