"""What `ssh -G HOST` would say, for the settings that concern a tunnel. See docs/ssh-config.md.

`syntax` splits text into lines and words, `keywords` and `values` give them meaning, `reader` follows Host, Match
and Include, and `host_config` expands what was found. Only `system` opens files or runs commands.
"""

from collections.abc import Sequence

from tunnelkit.config.account import home
from tunnelkit.ssh.ssh_config import system
from tunnelkit.ssh.ssh_config.algorithms import select_algorithms
from tunnelkit.ssh.ssh_config.host_config import HostConfig, build
from tunnelkit.ssh.ssh_config.reader import Reader, Source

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
    reader = Reader(host, include=system.read_included, run=system.run)
    reader.give(user=user, port=port, jump=jump, options=options)
    if file is None:
        sources = [Source(system.SYSTEM_FILE, system.read_default(system.SYSTEM_FILE, private=False), system=True)]
        if directory := home():
            path = f"{directory.rstrip('/')}/.ssh/config"
            sources.insert(0, Source(path, system.read_default(path, private=True)))
    else:
        sources = [] if file.lower() == "none" else [Source(file, system.read_given(file))]
    reader.read(sources)
    return build(reader.found)


def resolve_text(host: str, data: bytes) -> HostConfig:
    """As `resolve`, for the content of one file and with no side effect: Include finds nothing, Match exec is false."""
    reader = Reader(host, include=lambda pattern: (), run=lambda command: False)
    reader.read([Source("<text>", data)])
    return build(reader.found)
